//! A manifest: the agents that `vigil apply` keeps in line.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::check_limits;
use super::document::Document;
use crate::api::limits::{DEPENDENCIES, REQUEST_BYTES};
use crate::api::{
    Apply, Code, ENTRY_LABEL, Error, Launch, Leftovers, Limits, MANIFEST_AGENTS, QueueChanges, Restart, Result, Size,
    Span, Text,
};
use crate::lifecycle::check_name;

/// Tells each replica which one it is, from 1.
const REPLICA_VARIABLE: &str = "VIGIL_REPLICA";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a manifest")]
struct Manifest {
    name: Option<String>,
    #[serde(default)]
    defaults: Entry,
    agents: Option<BTreeMap<String, Entry>>,
    #[serde(default)]
    queues: BTreeMap<String, QueueChanges>,
}

/// `[agents.NAME]`, or `[defaults]` for what those leave out.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of settings, such as [agents.NAME]")]
struct Entry {
    command: Option<Command>,
    replicas: Option<u32>,
    cwd: Option<PathBuf>,
    env: BTreeMap<String, Word>,
    pass_env: BTreeSet<String>,
    labels: BTreeMap<String, Word>,
    interactive: Option<bool>,
    tty: Option<bool>,
    scrollback: Option<u32>,
    grace: Option<Span>,
    timeout: Option<Span>,
    idle_timeout: Option<Span>,
    activity_timeout: Option<Span>,
    hibernate_after: Option<Span>,
    heartbeat: Option<Span>,
    leftovers: Option<Leftovers>,
    memory: Option<Size>,
    cpus: Option<f64>,
    pids: Option<u32>,
    log_max: Option<Size>,
    lossless: Option<bool>,
    isolate_signals: Option<bool>,
    restart: Option<Restart>,
    backoff: Option<Span>,
    max_backoff: Option<Span>,
    max_restarts: Option<u32>,
    healthy_after: Option<Span>,
    queue: Option<String>,
    after: Option<Names>,
    priority: Option<i32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a shell string, or an array of strings")]
pub(super) enum Command {
    Shell(String),
    Arguments(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an agent's name, or an array of them")]
enum Names {
    One(String),
    Several(Vec<String>),
}

/// A value that is used as text. A fraction is not taken, since 3.10 would become 3.1.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected text; put quotes around the value, or around a key that has a dot")]
pub(super) enum Word {
    Text(String),
    Whole(i64),
    Truth(bool),
}

impl Word {
    pub(super) fn text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Whole(number) => number.to_string(),
            Self::Truth(truth) => truth.to_string(),
        }
    }
}

/// Reads the manifest at `path`. For another machine, nothing comes from this one's directories or `PATH`.
pub fn load(path: &Path, remote: bool) -> Result<Apply> {
    let missing = || Code::NotFound.error(format!("there is no manifest {}", path.display()));
    let document = Document::read(path)?.ok_or_else(missing)?;
    let dir = Path::new(".").join(path).parent().and_then(|dir| dir.canonicalize().ok()).ok_or_else(missing)?;
    let identity = dir.join(path.file_name().unwrap_or_default()).display().to_string();
    read(&document, identity, Some(&*dir).filter(|_| !remote))
}

fn read(document: &Document, identity: String, dir: Option<&Path>) -> Result<Apply> {
    let manifest: Manifest = document.parse()?;
    let (mut agents, mut names, mut bytes) = (Vec::new(), BTreeSet::new(), 0_usize);
    // With --prune, a file that was emptied by accident would end every agent.
    let empty =
        || document.refuse(&["agents"], "there are none; add an [agents.NAME], or a bare [agents] to mean none");
    for (name, own) in manifest.agents.as_ref().ok_or_else(empty)? {
        let agent = Agent { document, dir, name, own, defaults: &manifest.defaults };
        let replicas = own.replicas.or(manifest.defaults.replicas);
        if agents.len() + replicas.unwrap_or(1) as usize > MANIFEST_AGENTS {
            let why = format!("a manifest can declare {MANIFEST_AGENTS} agents, replicas included");
            return Err(Error { code: Code::TooLarge, ..agent.refuse("replicas", own.replicas.is_some(), why) });
        }
        if replicas == Some(0) {
            let why = "it must be at least 1; to end them all, delete the entry and apply with --prune";
            return Err(agent.refuse("replicas", own.replicas.is_some(), why));
        }
        // Replicas and defaults multiply a small file, so the request is measured before the copies are made.
        let launch = Launch { after: agent.dependencies(&manifest)?, ..agent.launch()? };
        let each = serde_json::to_vec(&launch).map_or(0, |json| json.len());
        bytes = bytes.saturating_add(each.saturating_mul(replicas.unwrap_or(1) as usize));
        if bytes > REQUEST_BYTES {
            let why = format!(
                "with their replicas and defaults, the agents pass the limit of {}M; split the manifest, or keep large values in files",
                REQUEST_BYTES >> 20
            );
            return Err(Error { code: Code::TooLarge, ..document.refuse(&["agents", name], why) });
        }
        for launch in replicate(launch, name, replicas) {
            let full = launch.name.clone().unwrap_or_default();
            check_name(&full).map_err(|why| document.refuse(&["agents", name], why))?;
            if let Some(taken) = names.replace(full) {
                return Err(document.refuse(&["agents", name], format!("a replica is called {taken} too")));
            }
            agents.push(launch);
        }
    }
    Ok(Apply { manifest: manifest.name.unwrap_or(identity), agents, queues: manifest.queues, ..Apply::default() })
}

/// Replicas are numbered even when there is one, so that changing their number leaves the others alone.
fn replicate(launch: Launch, name: &str, replicas: Option<u32>) -> Vec<Launch> {
    let Some(replicas) = replicas else {
        return vec![Launch { name: Some(name.to_owned()), ..launch }];
    };
    let replica = |number: u32| {
        let mut replica = Launch { name: Some(format!("{name}-{number}")), ..launch.clone() };
        replica.env.insert(REPLICA_VARIABLE.to_owned(), number.to_string().into());
        replica
    };
    (1..=replicas).map(replica).collect()
}

/// One entry, with what it needs to become a launch.
struct Agent<'a> {
    document: &'a Document,
    /// The file's directory. None for another machine.
    dir: Option<&'a Path>,
    name: &'a str,
    own: &'a Entry,
    defaults: &'a Entry,
}

impl Agent<'_> {
    fn launch(&self) -> Result<Launch> {
        let Self { own, defaults, .. } = self;
        let env = self.environment()?;
        // Whoever applies lends their PATH, in the one field whose changes replace nothing.
        let path = env::var_os("PATH").filter(|_| self.dir.is_some() && !env.contains_key("PATH"));
        let path = path.map(|path| Text(OsString::from_iter(["PATH=".into(), path])));
        let labels = defaults.labels.iter().chain(&own.labels).map(|(key, value)| (key.clone(), value.text()));
        let Limits { memory, cpus, pids } = self.limits()?;
        Ok(Launch {
            command: self.command()?,
            cwd: self.directory()?.map(Text::from),
            env,
            env_entries: path.into_iter().collect(),
            labels: labels.chain([(ENTRY_LABEL.to_owned(), self.name.to_owned())]).collect(),
            interactive: own.interactive.or(defaults.interactive).unwrap_or_default(),
            tty: own.tty.or(defaults.tty).unwrap_or_default(),
            scrollback: own.scrollback.or(defaults.scrollback),
            grace: own.grace.or(defaults.grace),
            timeout: own.timeout.or(defaults.timeout),
            idle_timeout: own.idle_timeout.or(defaults.idle_timeout),
            activity_timeout: own.activity_timeout.or(defaults.activity_timeout),
            hibernate_after: own.hibernate_after.or(defaults.hibernate_after),
            heartbeat: own.heartbeat.or(defaults.heartbeat),
            leftovers: own.leftovers.or(defaults.leftovers).unwrap_or_default(),
            memory,
            cpus,
            pids,
            log_max: own.log_max.or(defaults.log_max),
            lossless: own.lossless.or(defaults.lossless).unwrap_or_default(),
            isolate_signals: own.isolate_signals.or(defaults.isolate_signals).unwrap_or_default(),
            restart: own.restart.or(defaults.restart).unwrap_or_default(),
            backoff: own.backoff.or(defaults.backoff),
            max_backoff: own.max_backoff.or(defaults.max_backoff),
            max_restarts: own.max_restarts.or(defaults.max_restarts),
            healthy_after: own.healthy_after.or(defaults.healthy_after),
            queue: own.queue.clone().or(defaults.queue.clone()),
            priority: own.priority.or(defaults.priority),
            ..Launch::default()
        })
    }

    /// The agents that it comes after. An entry with replicas stands for all of them.
    fn dependencies(&self, manifest: &Manifest) -> Result<Vec<String>> {
        let names = match self.own.after.as_ref().or(self.defaults.after.as_ref()) {
            Some(Names::One(name)) => std::slice::from_ref(name),
            Some(Names::Several(names)) => names,
            None => &[],
        };
        let (is_own, mut after) = (self.own.after.is_some(), BTreeSet::new());
        // The agent that `[defaults]` puts before all others is not after itself.
        for name in names.iter().filter(|name| is_own || *name != self.name) {
            check_name(name).map_err(|why| self.refuse("after", is_own, why))?;
            let entry = manifest.agents.as_ref().and_then(|entries| entries.get(name));
            match entry.and_then(|entry| entry.replicas.or(self.defaults.replicas)) {
                Some(replicas) => after.extend((1..=replicas).take(MANIFEST_AGENTS).map(|n| format!("{name}-{n}"))),
                None => _ = after.insert(name.clone()),
            }
            if after.len() > DEPENDENCIES {
                return Err(self.refuse("after", is_own, format!("an agent can come after {DEPENDENCIES} others")));
            }
        }
        Ok(after.into_iter().collect())
    }

    /// A complaint about `key`, in this entry if it is its `own`, and otherwise in `[defaults]`.
    fn refuse(&self, key: &str, own: bool, why: impl std::fmt::Display) -> Error {
        let table = if own { &["agents", self.name][..] } else { &["defaults"] };
        self.document.refuse(&[table, &[key]].concat(), why)
    }

    fn limits(&self) -> Result<Limits> {
        let Self { own, defaults, .. } = self;
        for (entry, is_own) in [(defaults, false), (own, true)] {
            let limits = Limits { memory: entry.memory, cpus: entry.cpus, pids: entry.pids };
            check_limits(limits).map_err(|(key, why)| self.refuse(key, is_own, why))?;
        }
        let (memory, cpus) = (own.memory.or(defaults.memory), own.cpus.or(defaults.cpus));
        Ok(Limits { memory, cpus, pids: own.pids.or(defaults.pids) })
    }

    fn command(&self) -> Result<Vec<Text>> {
        let words = match self.own.command.as_ref().or(self.defaults.command.as_ref()) {
            Some(Command::Shell(script)) if !script.trim().is_empty() => vec!["/bin/sh", "-c", script],
            Some(Command::Arguments(words)) if !words.is_empty() => words.iter().map(String::as_str).collect(),
            Some(_) => return Err(self.refuse("command", self.own.command.is_some(), "it is empty")),
            None => return Err(self.refuse("command", true, "it is missing; add a line like command = [\"claude\"]")),
        };
        let mut command: Vec<_> = words.iter().copied().map(Text::from).collect();
        if let Some(dir) = self.dir.filter(|_| words[0].contains('/')) {
            command[0] = resolve(dir, Path::new(words[0])).into();
        }
        Ok(command)
    }

    fn directory(&self) -> Result<Option<PathBuf>> {
        match (self.dir, self.own.cwd.as_ref().or(self.defaults.cwd.as_ref())) {
            (Some(dir), cwd) => Ok(Some(cwd.map_or_else(|| dir.to_owned(), |cwd| resolve(dir, cwd)))),
            (None, Some(cwd)) if cwd.is_relative() => {
                Err(self.refuse("cwd", self.own.cwd.is_some(), "with --host it must be an absolute path"))
            }
            (None, cwd) => Ok(cwd.cloned()),
        }
    }

    fn environment(&self) -> Result<BTreeMap<String, Text>> {
        let mut variables = BTreeMap::new();
        for (entry, own) in [(self.defaults, false), (self.own, true)] {
            for name in &entry.pass_env {
                let refuse = |why| self.refuse("pass_env", own, format!("{name} {why}"));
                self.dir.ok_or_else(|| refuse("is not sent to another machine; set it in env, or apply there"))?;
                let value =
                    env::var_os(name).ok_or_else(|| refuse("is not set; export it, or take it off the list"))?;
                variables.insert(name.clone(), value.into());
            }
            for (name, value) in &entry.env {
                if name.is_empty() || name.contains(['=', '\0']) {
                    return Err(self.refuse("env", own, format!("{name:?} cannot be a variable's name")));
                }
                variables.insert(name.clone(), value.text().into());
            }
        }
        Ok(variables)
    }
}

/// `path` as seen from `dir`, where `~` is the user's home.
pub(super) fn resolve(dir: &Path, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| dir.join(path)).components().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str, dir: Option<&str>) -> Result<Vec<Launch>> {
        let document = Document::new("agents.toml".as_ref(), text.as_bytes())?;
        Ok(read(&document, "id".into(), dir.map(Path::new))?.agents)
    }

    const TEAM: &str = "[defaults]\nrestart = 'always'\ngrace = '5s'\nenv = { A = 1, B = 'old' }\n\n\
        [agents.lead]\ncommand = '''\none\ntwo\n'''\n\n\
        [agents.worker]\ncommand = ['./bin/work', './as-is']\nreplicas = 2\ncwd = 'repo'\nrestart = 'never'\nenv.B = true\n";

    #[test]
    fn an_entry_overrides_the_defaults_and_its_paths_are_relative_to_the_file() {
        let agents = parse(TEAM, Some("/srv")).unwrap();
        let names: Vec<_> = agents.iter().map(|agent| agent.name.as_deref().unwrap()).collect();
        assert_eq!(names, ["lead", "worker-1", "worker-2"]);
        assert_eq!((agents[0].restart, &agents[0].cwd), (Restart::Always, &Some("/srv".into())));
        let worker = &agents[2];
        assert_eq!((worker.restart, worker.grace), (Restart::Never, "5s".parse().ok()));
        assert_eq!(worker.cwd, Some("/srv/repo".into()));
        assert_eq!(worker.command, ["/srv/bin/work", "./as-is"].map(Text::from));
        let env = [("A", "1"), ("B", "true"), (REPLICA_VARIABLE, "2")];
        assert_eq!(worker.env, env.map(|(name, value)| (name.into(), value.into())).into());
    }

    #[test]
    fn a_script_saved_with_crlf_and_a_byte_order_mark_is_the_same_script() {
        let agents = parse(&format!("\u{feff}{}", TEAM.replace('\n', "\r\n")), Some("/srv")).unwrap();
        assert_eq!(agents[0].command, ["/bin/sh", "-c", "one\ntwo\n"].map(Text::from));
        assert_eq!(agents, parse(TEAM, Some("/srv")).unwrap());
    }

    #[test]
    fn nothing_of_this_machine_goes_to_another() {
        let agent = &parse("[agents.a]\ncommand = ['./a']", None).unwrap()[0];
        assert_eq!((&agent.command[0], &agent.cwd, agent.env_entries.len()), (&"./a".into(), &None, 0));
        for setting in ["cwd = 'repo'", "pass_env = ['PATH']"] {
            let message = parse(&format!("[agents.a]\ncommand = 'x'\n{setting}"), None).unwrap_err().message;
            assert!(message.starts_with("agents.toml, line 3: agents.a."), "{message}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_the_key() {
        for (rest, expected) in [
            ("replica = 2", "line 3: agents.a.replica: unknown key `replica`; did you mean `replicas`?"),
            ("idle-timeout = '1m'", "line 3: agents.a.idle-timeout: unknown key `idle-timeout`; did you mean `idle_t"),
            ("restart = 'on_failure'", "line 3: agents.a.restart: unknown value `on_failure`; did you mean `on-fail"),
            ("replicas = 99999", "line 3: agents.a.replicas: a manifest can declare 2000 agents"),
            ("replicas = -1", "line 3: agents.a.replicas: invalid value"),
            ("env.PYTHON = 3.10", "line 3: agents.a.env.PYTHON: expected text; put quotes"),
            ("pass_env = ['NO_SUCH_VARIABLE']", "line 3: agents.a.pass_env: NO_SUCH_VARIABLE is not set"),
            ("[defaults]\ncpus = nan", "line 4: defaults.cpus: it must be a number of cores"),
            ("[agents.b]", "line 3: agents.b.command: it is missing"),
            ("[agents.'b c']\ncommand = 'x'", "line 3: agents.b c: a name cannot contain ' '"),
            ("replicas = 1\n[agents.a-1]\ncommand = 'x'", "line 4: agents.a-1: a replica is called a-1 too"),
        ] {
            let message = parse(&format!("[agents.a]\ncommand = 'x'\n{rest}"), Some("/")).unwrap_err().message;
            assert!(message.starts_with(&format!("agents.toml, {expected}")), "{message}");
        }
    }
}
