//! The order in which launches that name each other in `after` are made.

use std::collections::HashMap;

use crate::api::{Code, Launch, Result};
use crate::rules::manifest::name_of;

/// The indexes of `launches`, each after those of its dependencies, and otherwise as they are given.
pub fn in_order(launches: &[Launch]) -> Result<Vec<usize>> {
    let indexes: HashMap<_, _> = launches.iter().enumerate().map(|(index, launch)| (name_of(launch), index)).collect();
    let (mut order, mut placed, mut entered) = (Vec::new(), vec![false; launches.len()], vec![false; launches.len()]);
    for first in 0..launches.len() {
        // The chain that is being followed, each link with the dependencies that it has left.
        let mut path = vec![(first, launches[first].after.iter())];
        while let Some((index, after)) = path.last_mut() {
            entered[*index] = true;
            match after.find_map(|name| indexes.get(name.as_str()).copied().filter(|next| !placed[*next])) {
                Some(next) if entered[next] => {
                    let cycle = path.iter().map(|(index, _)| *index).skip_while(|index| *index != next).chain([next]);
                    let names: Vec<_> = cycle.map(|index| name_of(&launches[index])).collect();
                    return Err(
                        Code::Invalid.error(format!("the dependencies form a cycle: {}", names.join(" after ")))
                    );
                }
                Some(next) => path.push((next, launches[next].after.iter())),
                None => {
                    order.extend((!std::mem::replace(&mut placed[*index], true)).then_some(*index));
                    path.pop();
                }
            }
        }
    }
    Ok(order)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(agents: &[(&str, &[&str])]) -> Result<Vec<usize>> {
        let launch = |(name, after): &(&str, &[&str])| Launch {
            name: Some(name.to_string()),
            after: after.iter().map(ToString::to_string).collect(),
            ..Launch::default()
        };
        in_order(&agents.iter().map(launch).collect::<Vec<_>>())
    }

    #[test]
    fn dependencies_come_first_and_a_cycle_is_named() {
        assert_eq!(order(&[("a", &["c", "elsewhere"]), ("b", &[]), ("c", &["d"]), ("d", &[])]), Ok(vec![3, 2, 0, 1]));
        let cycle = order(&[("a", &["b"]), ("b", &["c"]), ("c", &["b"])]).unwrap_err();
        assert_eq!(cycle.message, "the dependencies form a cycle: b after c after b");
        assert!(order(&[("a", &["a"])]).is_err());
    }
}
