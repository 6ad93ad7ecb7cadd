//! Which events a `[[notify]]` rule is for, and where among the events it takes up.

use crate::api::{Run, labels};
use crate::config::notify::{Occasion, Rule};

/// Why the event `kind` of `run` calls for the rule's command, if it does.
pub fn occasion(rule: &Rule, kind: &str, run: &Run) -> Option<Occasion> {
    let news =
        kind.strip_prefix("run.").filter(|_| run.parent.is_none() && labels::include(&run.labels, &rule.labels))?;
    let is_end = !run.state.is_live() && news == <&str>::from(run.state);
    let gave_up = (is_end || news == "restart_cancelled") && run.restart_gave_up.is_some();
    let named: Option<&str> = if news == "activity" { run.activity.map(Into::into) } else { is_end.then_some(news) };
    let occasions = [gave_up.then_some(Occasion::GaveUp), named.and_then(|name| name.parse().ok())];
    occasions.into_iter().flatten().find(|occasion| rule.on.contains(occasion))
}

/// A name for each rule that does not depend on its place in the file. A rule that is changed is a new one: with the
/// old one's place among the events, it would go through the history that the old one had passed over.
pub fn keys(rules: &[Rule]) -> Vec<String> {
    let sum = |Rule { on, labels, command, .. }: &Rule| {
        let on: Vec<_> = on.iter().map(Occasion::to_string).collect();
        crc32fast::hash(&serde_json::to_vec(&(on, labels, command)).unwrap_or_default())
    };
    let sums: Vec<_> = rules.iter().map(sum).collect();
    let key =
        |(index, sum): (usize, &u32)| format!("{sum:08x}-{}", sums[..index].iter().filter(|&same| same == sum).count());
    sums.iter().enumerate().map(key).collect()
}
