//! Turning a Nomad task into a launch, or refusing it. It does no I/O.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};
use vigil::api::{Code, Launch, Result, Size, Text};
use vigil::fleet::job;

use crate::messages::{self, TaskConfig};
use crate::settings;

/// The first six are the driver's. The others are fields of a launch.
pub const SCHEMA: &[(&str, &str)] = &[
    ("token", "string"),
    ("memory_limit", "bool"),
    ("label", "list(string)"),
    ("gateway", "bool"),
    ("launch", "string"),
    ("stored_environment", "bool"),
    ("command", "list(string)"),
    ("name", "string"),
    ("cwd", "string"),
    ("tty", "bool"),
    ("interactive", "bool"),
    ("scrollback", "number"),
    ("timeout", "string"),
    ("idle_timeout", "string"),
    ("heartbeat", "string"),
    ("leftovers", "string"),
    ("cpus", "number"),
    ("pids", "number"),
    ("log_max", "string"),
    ("isolate_signals", "bool"),
    ("restart", "string"),
    ("backoff", "string"),
    ("max_backoff", "string"),
    ("max_restarts", "number"),
    ("healthy_after", "string"),
];
const OWN_ATTRIBUTES: usize = 6;
const TOKEN_MAX: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Own {
    token: Option<String>,
    memory_limit: Option<bool>,
    label: Vec<String>,
    gateway: bool,
    launch: Option<String>,
    stored_environment: bool,
}

/// A launch, and what must happen before it.
#[derive(Debug, PartialEq)]
pub struct Plan {
    pub launch: Launch,
    pub token: Option<String>,
    pub stored_environment: bool,
}

impl TaskConfig {
    /// Names the task for as long as its allocation lasts. Its id changes at each start.
    pub fn key(&self) -> String {
        format!("{}/{}", self.allocation, self.name)
    }

    /// The task's variables, without those that it has only because Nomad was started with them.
    pub fn own_variables(&self, inherited: &BTreeMap<String, String>) -> BTreeMap<String, Text> {
        let own = self.env.iter().filter(|(name, value)| inherited.get(*name) != Some(value));
        own.map(|(name, value)| (name.clone(), value.as_str().into())).collect()
    }

    fn refuse_what_cannot_be_honoured(&self) -> Result<()> {
        let linux = self.resources.as_ref().and_then(|resources| resources.linux.as_ref());
        let asked = [
            ("`user`: agents run as vigil's own user", !self.user.is_empty()),
            ("`resources.cores`: use `cpus` in the config block", linux.is_some_and(|linux| !linux.cores.is_empty())),
            ("a `volume_mount`: agents see the node's own files", !self.mounts.is_empty()),
            ("a `device`: agents see the node's own devices", !self.devices.is_empty()),
            ("`dns`: agents use the node's resolver", self.dns.is_some()),
            ("a network mode but `host`", self.network.as_ref().is_some_and(|it| it.mode != messages::HOST_NETWORK)),
        ];
        match asked.into_iter().find(|(_, asked)| *asked) {
            Some((what, _)) => Err(Code::Unsupported.error(format!("the vigil driver cannot honour {what}"))),
            None => Ok(()),
        }
    }

    /// None for a gateway, which launches nothing.
    pub fn plan(&self, inherited: &BTreeMap<String, String>) -> Result<Option<Plan>> {
        self.refuse_what_cannot_be_honoured()?;
        let is_own = |(name, _): &(String, Value)| SCHEMA[..OWN_ATTRIBUTES].iter().any(|(own, _)| own == name);
        let (own, fields): (Map<_, _>, Map<_, _>) = settings::attributes(&self.msgpack)?.into_iter().partition(is_own);
        let own: Own = settings::typed(own)?;
        let mut launch = match (&own.launch, own.gateway, fields.keys().next()) {
            (None, true, None) => return Ok(None),
            (Some(packed), false, None) => job::unpack(packed)?,
            (None, false, _) => self.written_by_hand(&own, fields, inherited)?,
            _ => return Err(Code::Invalid.error("`gateway` and `launch` each stand for a whole task; give no more")),
        };
        launch.labels.insert(job::TASK_LABEL.to_owned(), self.key());
        launch.no_parent = true;
        own.token.as_deref().map(check_token).transpose()?;
        Ok(Some(Plan { launch, token: own.token, stored_environment: own.stored_environment }))
    }

    fn written_by_hand(
        &self,
        own: &Own,
        fields: Map<String, Value>,
        inherited: &BTreeMap<String, String>,
    ) -> Result<Launch> {
        if !fields.contains_key("command") {
            return Err(Code::Invalid.error("the config block needs a command, such as command = [\"make\", \"test\"]"));
        }
        let given: Launch = settings::typed(fields)?;
        let label = |text: &String| match text.split_once('=') {
            Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
            None => Err(Code::Invalid.error(format!("write the label {text:?} as KEY=VALUE"))),
        };
        let bytes = self.resources.as_ref().and_then(|it| u64::try_from(it.linux.as_ref()?.memory_bytes).ok());
        let dir = Path::new(&self.allocation_dir).join(&self.name);
        Ok(Launch {
            name: given.name.clone().or_else(|| Some(self.agent_name())),
            labels: own.label.iter().map(label).collect::<Result<_>>()?,
            cwd: Some(given.cwd.as_ref().map_or_else(|| dir.clone(), |cwd| dir.join(&cwd.0)).into()),
            env: self.own_variables(inherited),
            memory: bytes.filter(|bytes| *bytes > 0 && own.memory_limit != Some(false)).map(Size),
            ..given
        })
    }

    fn agent_name(&self) -> String {
        let plain = self.name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(64);
        let allocation = self.allocation.chars().take(8);
        plain.chain(['-']).chain(allocation).skip_while(|c| *c == '-').collect()
    }
}

/// A token is a part of a Nomad variable's path.
fn check_token(token: &str) -> Result<()> {
    let is_plain =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_~".contains(c));
    if token.len() <= TOKEN_MAX && token.split('/').all(is_plain) {
        return Ok(());
    }
    Err(Code::Invalid.error(format!("the token {token:?} must be 1 to {TOKEN_MAX} of A-Z a-z 0-9 - _ ~ /")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::messages::{LinuxResources, Network, Resources};

    fn task(config: Value) -> TaskConfig {
        TaskConfig {
            name: "fix it".into(),
            allocation: "0123456789".into(),
            allocation_dir: "/data".into(),
            msgpack: rmp_serde::to_vec(&config).unwrap(),
            env: [("HOME".into(), "/root".into()), ("MODE".into(), "fast".into())].into(),
            resources: Some(Resources { linux: Some(LinuxResources { memory_bytes: 1 << 30, cores: String::new() }) }),
            ..TaskConfig::default()
        }
    }

    fn plan(task: &TaskConfig) -> Result<Option<Plan>> {
        task.plan(&[("HOME".into(), "/root".into())].into())
    }

    #[test]
    fn a_task_has_its_own_variables_its_directory_and_nomads_memory_limit() {
        let config = json!({ "command": ["make"], "cpus": 2, "cwd": "local", "tty": null, "label": ["a=b=c"] });
        let launch = plan(&task(config)).unwrap().unwrap().launch;
        assert_eq!(launch.env, [("MODE".into(), "fast".into())].into());
        assert_eq!((launch.memory, launch.cpus), (Some(Size(1 << 30)), Some(2.0)));
        assert_eq!(
            (launch.name.unwrap(), launch.cwd.unwrap()),
            ("fix-it-01234567".into(), "/data/fix it/local".into())
        );
        assert_eq!((&*launch.labels["a"], &*launch.labels[job::TASK_LABEL]), ("b=c", "0123456789/fix it"));
        let unlimited = plan(&task(json!({ "command": ["make"], "memory_limit": false })));
        assert_eq!(unlimited.unwrap().unwrap().launch.memory, None);
    }

    #[test]
    fn what_is_wrong_or_cannot_be_honoured_is_named() {
        let good = task(json!({ "command": ["make"] }));
        let cores = Some(Resources { linux: Some(LinuxResources { memory_bytes: 0, cores: "0".into() }) });
        for (word, task) in [
            ("user", TaskConfig { user: "nobody".into(), ..good.clone() }),
            ("cores", TaskConfig { resources: cores, ..good.clone() }),
            ("volume_mount", TaskConfig { mounts: vec![()], ..good.clone() }),
            ("network", TaskConfig { network: Some(Network { mode: 1 }), ..good }),
            ("command", task(json!({}))),
            ("timeout", task(json!({ "command": ["make"], "timeout": "soon" }))),
            ("token", task(json!({ "command": ["make"], "token": "a/../b" }))),
            ("gateway", task(json!({ "command": ["make"], "gateway": true }))),
        ] {
            let error = plan(&task).unwrap_err();
            assert!(error.message.contains(word), "{error}");
        }
    }
}
