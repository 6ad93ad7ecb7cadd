//! The settings in `config.toml`, and manifests.

mod document;
pub mod manifest;
pub mod notify;

use std::collections::BTreeMap;

use serde::Deserialize;
use strum::{Display, EnumString};

use self::document::Document;
use crate::api::{Code, Limits, Result, SCROLLBACK_LINES, Size, Span};
use crate::home::Home;

/// Everything that can be set. A missing file or key means the default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// `VIGIL_DURABILITY` overrides it.
    pub durability: Durability,
    pub defaults: Defaults,
    /// What all agents may use together.
    #[serde(with = "Total")]
    pub total: Limits,
    pub capacity: Capacity,
    pub retention: Retention,
    pub access: Access,
    #[serde(rename = "notify", deserialize_with = "notify::one_or_more")]
    written_rules: Vec<notify::Written>,
    #[serde(skip)]
    pub notify: Vec<notify::Rule>,
}

/// What a commit survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Durability {
    /// A power cut: it is synced before anyone is told.
    #[default]
    Power,
    /// Only the death of the daemon.
    Process,
}

/// What a launch gets where it does not say. The limits apply to top-level runs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub memory: Option<Size>,
    pub cpus: Option<f64>,
    pub pids: Option<u32>,
    pub grace: Option<Span>,
    pub log_max: Option<Size>,
    pub scrollback: Option<u32>,
}

/// Reads [`Limits`] strictly: in a file, an unknown key is a mistake and not a later version's.
#[derive(Deserialize)]
#[serde(remote = "Limits", deny_unknown_fields)]
struct Total {
    memory: Option<Size>,
    cpus: Option<f64>,
    pids: Option<u32>,
}

/// Caps on live runs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    pub runs: Option<u32>,
    /// By `KEY=VALUE`, or by `KEY` for a cap on each of its values.
    pub labels: BTreeMap<String, u32>,
}

/// How much history is kept.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Option<Span>,
    pub max_runs: Option<u32>,
    pub max_events: Option<u32>,
}

/// Who may connect, besides the daemon's own user and root.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub users: Vec<String>,
    pub groups: Vec<String>,
}

impl Config {
    /// Reads the home's settings and the variables that override them.
    pub fn load(home: &Home) -> Result<Self> {
        let mut config = Document::read(&home.config())?.as_ref().map_or(Ok(Self::default()), Self::parse)?;
        if let Some(given) = std::env::var_os("VIGIL_DURABILITY").filter(|given| !given.is_empty()) {
            let bad = || Code::Invalid.error(format!("VIGIL_DURABILITY is {given:?}; use power or process"));
            config.durability = given.to_str().and_then(|given| given.parse().ok()).ok_or_else(bad)?;
        }
        Ok(config)
    }

    fn parse(document: &Document) -> Result<Self> {
        let mut config: Self = document.parse()?;
        config.notify = notify::rules(&config.written_rules, document)?;
        let Defaults { memory, cpus, pids, .. } = config.defaults;
        for (table, limits) in [("defaults", Limits { memory, cpus, pids }), ("total", config.total)] {
            check_limits(limits).map_err(|(key, why)| document.refuse(&[table, key], why))?;
        }
        if config.defaults.scrollback > Some(SCROLLBACK_LINES) {
            let why = format!("it can be at most {SCROLLBACK_LINES} lines");
            return Err(document.refuse(&["defaults", "scrollback"], &why));
        }
        Ok(config)
    }
}

/// The key of a limit that nothing could run under, and why.
fn check_limits(limits: Limits) -> Result<(), (&'static str, &'static str)> {
    if limits.memory == Some(Size(0)) {
        Err(("memory", "it must be more than 0; leave it out for no limit"))
    } else if limits.cpus.is_some_and(|cpus| !(cpus.is_finite() && cpus > 0.0)) {
        Err(("cpus", "it must be a number of cores above 0, such as 0.5; leave it out for no limit"))
    } else if limits.pids == Some(0) {
        Err(("pids", "it must be at least 1; leave it out for no limit"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: impl AsRef<[u8]>) -> Result<Config> {
        Config::parse(&Document::new("config.toml".as_ref(), text.as_ref())?)
    }

    #[test]
    fn a_file_saved_on_windows_reads_as_a_clean_one() {
        let clean = "durability = 'process'\n[total]\nmemory = '4G'\ncpus = 2\n";
        let config = parse(format!("\u{feff}{}", clean.replace('\n', " \r\n"))).unwrap();
        assert_eq!(config.durability, Durability::Process);
        assert_eq!(config.total, Limits { memory: Some(Size(4 << 30)), cpus: Some(2.0), pids: None });
    }

    #[test]
    fn a_notify_rule_reads_the_same_however_it_is_spelt() {
        let rules = |text: &str| parse(text).unwrap().notify;
        let clean = rules("[[notify]]\non = ['crashed']\ncommand = ['/bin/sh', '-c', \"a\\nb\"]\nlabels = ['n=1']");
        assert_eq!((clean.len(), &clean[0].labels[..]), (1, &["n=1".to_owned()][..]));
        for other in [
            "\u{feff}[[notify]] \r\non = 'crashed'\r\ncommand = '''\r\na\r\nb'''\r\nlabels = { n = 1 }\r\n",
            "[notify]\non = ['crashed', 'crashed',]\ncommand = \"a\\nb\"\nlabels = 'n=1'",
            "[[notify]]\non = 'crashed'\ncommand = \"a\\nb\"\ntimeout = '30 s'\n[notify.labels]\nn = '1'",
        ] {
            assert_eq!(rules(other), clean, "{other}");
        }
    }

    #[test]
    fn a_pasted_character_that_breaks_a_line_is_named_and_the_value_is_not() {
        for (text, code) in
            [("durability\u{a0}= 'hidden'", "U+00A0"), ("durability = \u{201c}hidden\u{201d}", "U+201C")]
        {
            let message = parse(text).unwrap_err().message;
            assert!(
                message.contains("durability") && message.contains(code) && !message.contains("hidden"),
                "{message}"
            );
        }
    }

    #[test]
    fn an_error_names_the_line_the_key_and_the_nearest_valid_one() {
        for (text, expected) in [
            (&b"\n[total]\nmemroy = '4G'"[..], "line 3: total.memroy: unknown key `memroy`; did you mean `memory`?"),
            (b"[retension]", "line 1: retension: unknown key `retension`; did you mean `retention`?"),
            (b"durability = 'Power'", "line 1: durability: unknown value `Power`; did you mean `power`?"),
            (b"[defaults]\r\ngrace = 'soon'", "line 2: defaults.grace: \"soon\" is not a duration"),
            (b"[defaults]\n\ncpus = -1", "line 3: defaults.cpus: it must be a number of cores above 0"),
            (b"[total]\npids = 1\npids = 2", "line 3: pids: duplicate key"),
            (b"[total]\nmemory = 4G", "line 2: memory: "),
            (b"[total]\npids = '2'", "line 2: total.pids: invalid type: string \"2\", expected a whole number"),
            (
                b"[[notify]]\non = ['crashd']",
                "line 2: notify[0].on[0]: unknown value `crashd`; did you mean `crashed`?",
            ),
            (b"[[notify]]\non = 'idle'", "line 1: notify[0]: missing field `command`"),
            (
                b"[[notify]]\non = 'idle'\ncommand = 'a'\n[[notify]]\non = []\ncommand = 'a'",
                "line 5: notify.1.on: it is empty",
            ),
            (b"[notify]\non = 'idle'\ncommand = []", "line 1: notify.0.command: it is empty"),
            (b"\n# caf\xe9", "line 2: this is not UTF-8"),
        ] {
            let message = parse(text).unwrap_err().message;
            assert!(message.starts_with(&format!("config.toml, {expected}")), "{message}");
        }
    }
}
