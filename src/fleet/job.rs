//! The jobs that vigil gives to Nomad, and the names that the driver knows them by. It does no I/O.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::api::{Code, Launch, Result, Text};

/// The system job with a task on each node, through which that node's vigil is reached.
pub const GATEWAY: &str = "vigil-gateway";
/// Begins the id of an agent's job.
pub const PREFIX: &str = "vigil-agent-";
/// The key, in a job's meta, of the token of its one launch.
pub const TOKEN: &str = "vigil_token";
/// The key, in a job's meta, of its agent's labels as JSON.
pub const LABELS: &str = "vigil_labels";
/// The keys, in a task's event, of its agent's name and its run's id.
pub const AGENT: &str = "vigil_agent";
/// See [`AGENT`].
pub const RUN: &str = "vigil_run";
/// The label that names a run's allocation and task.
pub const TASK_LABEL: &str = "nomad.task";
/// Nomad variables: which task may make a launch, and that launch's environment until it is made.
pub const CLAIMS: &str = "vigil/claims/";
/// See [`CLAIMS`].
pub const ENVIRONMENTS: &str = "vigil/environments/";
/// The most bytes of a launch's variables, as JSON. A Nomad variable holds 64 KiB.
const ENVIRONMENT_BYTES: usize = 60 << 10;

/// The fields of a launch that mean the same on any node.
const PORTABLE: &str = "command name labels cwd unset_env clear_env interactive tty tty_size scrollback grace timeout \
    idle_timeout heartbeat leftovers no_parent memory cpus pids log_max lossless isolate_signals restart backoff \
    max_backoff max_restarts healthy_after";
/// Nomad replaces the allocation of a node that has been silent for this long: ten years, in nanoseconds.
const LOST_AFTER: u64 = 10 * 365 * 86_400 * 1_000_000_000;
const MIB: u64 = 1 << 20;
/// What `--cpus 1` reserves.
const CORE_MHZ: f64 = 1000.0;

/// The id of an agent's job. Nomad's routes would take a `/` for the start of a suffix.
pub fn id_of(name: &str) -> String {
    format!("{PREFIX}{}", name.replace('/', "+"))
}

/// The agent of a job that vigil made.
pub fn name_in(id: &str) -> Option<String> {
    id.strip_prefix(PREFIX).map(|name| name.replace('+', "/"))
}

fn written(launch: &Launch) -> Result<serde_json::Map<String, Value>> {
    let fields = serde_json::to_value(launch).and_then(serde_json::from_value);
    fields.map_err(|error| Code::Invalid.error(format!("cannot write the launch: {error}")))
}

/// Refuses a launch that has a variable, or an option that is about one machine.
pub fn check(launch: &Launch) -> Result<()> {
    match written(launch)?.keys().find(|field| !PORTABLE.split_whitespace().any(|portable| portable == *field)) {
        Some(field) => Err(Code::Unsupported.error(format!("a launch on a fleet cannot have `{field}`; leave it out"))),
        None => Ok(()),
    }
}

/// Nomad reads each string of a task's config as a template, and normalises its Unicode. Base64 gets through both.
fn pack(launch: &Launch) -> Result<String> {
    check(launch)?;
    Ok(STANDARD.encode(Value::Object(written(launch)?).to_string()))
}

/// The launch in a task's config.
pub fn unpack(packed: &str) -> Result<Launch> {
    let bad = |why: &dyn std::fmt::Display| Code::Invalid.error(format!("cannot read `launch`: {why}"));
    let json = STANDARD.decode(packed).map_err(|error| bad(&error))?;
    let launch = serde_json::from_slice(&json).map_err(|error| bad(&error))?;
    check(&launch).map(|()| launch)
}

/// The Nomad variable that carries a launch's environment to its node.
pub fn environment(name: &str, variables: &BTreeMap<String, Text>) -> Result<Value> {
    let packed = json!(variables).to_string();
    if packed.len() > ENVIRONMENT_BYTES {
        let size = packed.len();
        return Err(Code::TooLarge.error(format!("--env has {size} bytes, and a fleet takes {ENVIRONMENT_BYTES}")));
    }
    Ok(json!({ "Items": { "job": id_of(name), "variables": packed } }))
}

/// A group of one task, which Nomad does not replace when its node falls silent.
fn group(name: &str, config: &Value, resources: &Value) -> Value {
    json!({
        "Name": name,
        "EphemeralDisk": { "SizeMB": 10 },
        "Disconnect": { "LostAfter": LOST_AFTER, "Replace": false, "Reconcile": "keep_original" },
        "Tasks": [{
            "Name": name,
            "Driver": "vigil",
            "Config": config,
            "Resources": resources,
            "LogConfig": { "Disabled": true, "MaxFiles": 1, "MaxFileSizeMB": 1 },
        }],
    })
}

/// The job that [`GATEWAY`] names.
pub fn gateway() -> Value {
    let group = group("gateway", &json!({ "gateway": true }), &json!({ "CPU": 1, "MemoryMB": 10 }));
    json!({ "ID": GATEWAY, "Type": "system", "NodePool": "all", "Priority": 100, "TaskGroups": [group] })
}

/// One launch on a fleet.
#[derive(Clone, Debug)]
pub struct Order {
    /// It has a name, and no variables.
    pub launch: Launch,
    /// The name of its agent.
    pub name: String,
    /// Makes it happen at most once.
    pub token: String,
    /// The id and the pool of the only node that it may go to.
    pub node: Option<(String, String)>,
    /// Whether a Nomad variable holds its environment.
    pub has_environment: bool,
}

impl Order {
    /// A batch job that Nomad neither restarts nor moves.
    pub fn job(&self) -> Result<Value> {
        let launch = &self.launch;
        let config =
            json!({ "launch": pack(launch)?, "token": self.token, "stored_environment": self.has_environment });
        let mut resources = json!({});
        if let Some(memory) = launch.memory {
            resources["MemoryMB"] = memory.0.div_ceil(MIB).max(10).into();
        }
        if let Some(cpus) = launch.cpus {
            resources["CPU"] = ((cpus * CORE_MHZ).ceil() as u64).into();
        }
        let mut group = group("agent", &config, &resources);
        group["RestartPolicy"] = json!({ "Attempts": 0, "Mode": "fail" });
        group["ReschedulePolicy"] = json!({ "Attempts": 0, "Unlimited": false });
        // vigil's own default. Nomad's is shorter.
        let grace = launch.grace.map_or(10e9, |grace| grace.0.as_secs_f64() * 1e9);
        group["Tasks"][0]["KillTimeout"] = (grace as i64).max(1).into();
        let equals = |left: String, right: &str| json!({ "LTarget": left, "Operand": "=", "RTarget": right });
        let limits =
            [("memory", launch.memory.is_some()), ("cpu", launch.cpus.is_some()), ("pids", launch.pids.is_some())];
        let enforced = limits.iter().filter(|(_, asked)| *asked);
        let constraints = enforced.map(|(limit, _)| equals(format!("${{attr.driver.vigil.{limit}}}"), "true"));
        let pinned = self.node.iter().map(|(id, _)| equals("${node.unique.id}".into(), id));
        Ok(json!({
            "ID": id_of(&self.name),
            "Type": "batch",
            "NodePool": self.node.as_ref().map(|(_, pool)| pool),
            "Meta": { TOKEN: self.token, LABELS: json!(launch.labels).to_string() },
            "Constraints": constraints.chain(pinned).collect::<Vec<_>>(),
            "TaskGroups": [group],
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(launch: Launch) -> Order {
        Order { launch, name: "web/fixer".into(), token: "t".into(), node: None, has_environment: false }
    }

    #[test]
    fn a_prompt_comes_back_byte_for_byte_and_is_no_template() {
        let command = vec!["claude".into(), "${HOME} $${x} %{if} e\u{301}".into(), vec![0xff, b'\n'].into()];
        let launch = Launch { command, ..Launch::default() };
        let job = order(launch.clone()).job().unwrap();
        let packed = job["TaskGroups"][0]["Tasks"][0]["Config"]["launch"].as_str().unwrap();
        assert!(!packed.contains(['$', '%']));
        assert_eq!(unpack(packed), Ok(launch));
        assert_eq!(name_in(job["ID"].as_str().unwrap()).as_deref(), Some("web/fixer"));
    }

    #[test]
    fn no_job_is_made_with_a_variable_or_an_option_of_one_machine() {
        for (field, launch) in [
            ("env", Launch { env: [("KEY".into(), "secret".into())].into(), ..Launch::default() }),
            ("owner", Launch { owner: Some(1), ..Launch::default() }),
            ("remove", Launch { remove: true, ..Launch::default() }),
        ] {
            let error = order(launch).job().unwrap_err();
            assert!(error.code == Code::Unsupported && error.message.contains(field), "{error}");
        }
    }
}
