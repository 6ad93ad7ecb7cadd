//! Refusing requests that are malformed or past a limit, before anything is recorded.

use std::collections::BTreeMap;
use std::path::Path;

use crate::api::limits::{COMMAND_BYTES, DATA_BYTES, DEPENDENCIES, KEY_BYTES, LABELS, TITLE_BYTES};
use crate::api::{Code, Data, ItemKind, Launch, OpenItem, Restart, Result, SCROLLBACK_LINES, Session, Text};
use crate::lifecycle::check_name;

fn require(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Code::Invalid.error(otherwise)) }
}

fn within(what: &str, found: usize, limit: usize, unit: &str) -> Result<()> {
    if found <= limit {
        Ok(())
    } else {
        Err(Code::TooLarge.error(format!("{what} has {found} {unit}, and the limit is {limit}")))
    }
}

fn no_nul(what: &str, bytes: &[u8]) -> Result<()> {
    if bytes.contains(&0) { Err(Code::Invalid.error(format!("{what} contains a NUL byte"))) } else { Ok(()) }
}

pub fn title(what: &str, text: &str) -> Result<()> {
    within(what, text.len(), TITLE_BYTES, "bytes")?;
    no_nul(what, text.as_bytes())
}

pub fn key(what: &str, text: &str) -> Result<()> {
    within(what, text.len(), KEY_BYTES, "bytes")?;
    require(!text.is_empty(), &format!("{what} is empty"))?;
    no_nul(what, text.as_bytes())
}

pub fn data(what: &str, data: Option<&Data>) -> Result<()> {
    within(what, data.map_or(0, |data| data.get().len()), DATA_BYTES, "bytes")
}

pub fn identity(name: Option<&str>, labels: &BTreeMap<String, String>) -> Result<()> {
    name.map_or(Ok(()), check_name).map_err(|why| Code::Invalid.error(why))?;
    within("the run", labels.len(), LABELS, "labels")?;
    labels.iter().try_for_each(|(name, value)| {
        key("a label's key", name)?;
        require(!name.contains('='), &format!("the label's key {name:?} contains ="))?;
        title("a label's value", value)
    })
}

pub fn item(item: &OpenItem) -> Result<()> {
    item.title.iter().try_for_each(|text| title("the title", text))?;
    item.key.iter().try_for_each(|text| key("the key", text))?;
    item.session.iter().try_for_each(|text| key("the session", text))?;
    let is_approval = item.kind == ItemKind::Approval;
    require(!is_approval || item.child.is_none(), "an approval cannot be bound to a child run")?;
    require(is_approval || !item.mirrored, "only an approval can be mirrored")?;
    data("the data", item.data.as_ref())
}

pub fn session(session: &Session) -> Result<()> {
    key("the session's agent", &session.agent)?;
    key("the session's id", &session.id)?;
    // It goes on the agent's command line.
    require(!session.id.starts_with('-'), "the session's id begins with -")?;
    session.directory.iter().chain(&session.transcript).try_for_each(|path| {
        within("a path of the session", path.as_bytes().len(), libc::PATH_MAX as usize, "bytes")?;
        no_nul("a path of the session", path.as_bytes())?;
        require(Path::new(&path.0).is_absolute(), "a path of the session is not absolute")
    })
}

fn command(launch: &Launch) -> Result<()> {
    let arguments = launch.command.iter().chain(&launch.env_entries).chain(&launch.unset_env).chain(&launch.cwd);
    let variables = launch.env.iter().map(|(name, value)| name.len() + value.as_bytes().len() + 2);
    let size = arguments.map(|text| text.as_bytes().len() + 1).chain(variables).sum();
    within("the command with its environment", size, COMMAND_BYTES, "bytes")?;
    require(
        launch.command.first().is_some_and(|program| !program.as_bytes().is_empty()),
        "the command is empty; name a program",
    )?;
    launch.command.iter().try_for_each(|argument| no_nul("an argument of the command", argument.as_bytes()))?;
    if let Some(cwd) = &launch.cwd {
        no_nul("cwd", cwd.as_bytes())?;
        require(Path::new(&cwd.0).is_absolute(), &format!("cwd must be an absolute path, and {:?} is not", cwd.0))?;
    }
    Ok(())
}

/// No message here quotes a value, which may be a secret.
fn environment(launch: &Launch) -> Result<()> {
    for (name, value) in &launch.env {
        no_nul("a name in env", name.as_bytes())?;
        if name.is_empty() || name.contains('=') {
            return Err(Code::Invalid.error(format!("the name {name:?} in env is empty or contains =")));
        }
        no_nul(&format!("the value of {name:?} in env"), value.as_bytes())?;
    }
    for entry in launch.env_entries.iter().map(Text::as_bytes) {
        no_nul("one of env_entries", entry)?;
        require(entry.contains(&b'='), "one of env_entries is not NAME=VALUE")?;
    }
    launch.unset_env.iter().try_for_each(|name| no_nul("a name in unset_env", name.as_bytes()))
}

fn figures(launch: &Launch) -> Result<()> {
    require(launch.umask.is_none_or(|umask| umask <= 0o777), "umask is more than 0o777, which is 511")?;
    require(
        launch.open_files.is_none_or(|limit| limit.soft <= limit.hard),
        "the soft limit in open_files is above the hard one",
    )?;
    require(launch.cpus.is_none_or(|cpus| (0.01..=65536.0).contains(&cpus)), "cpus must be between 0.01 and 65536")?;
    require(launch.pids.is_none_or(|pids| (1..=1 << 22).contains(&pids)), "pids must be between 1 and 4194304")?;
    for (field, size) in [("memory", launch.memory), ("log_max", launch.log_max)] {
        require(size.is_none_or(|size| size.0 > 0), &format!("{field} must be more than 0"))?;
    }
    for (field, span) in [
        ("timeout", launch.timeout),
        ("idle_timeout", launch.idle_timeout),
        ("activity_timeout", launch.activity_timeout),
        ("hibernate_after", launch.hibernate_after),
        ("heartbeat", launch.heartbeat),
    ] {
        require(
            span.is_none_or(|span| !span.0.is_zero()),
            &format!("{field} must be more than 0; leave it out for none"),
        )?;
    }
    within("the scrollback", launch.scrollback.unwrap_or(0) as usize, SCROLLBACK_LINES as usize, "lines")?;
    launch
        .tty_size
        .map_or(Ok(()), |size| size.check().map(drop).map_err(|error| error.code.error(format!("tty_size: {error}"))))
}

fn combination(launch: &Launch) -> Result<()> {
    let attended = launch.foreground.is_some() || launch.in_place;
    require(!(launch.parent.is_some() && launch.no_parent), "parent and no_parent contradict each other")?;
    require(!(launch.foreground.is_some() && launch.in_place), "foreground and in_place contradict each other")?;
    require(!attended || launch.restart == Restart::Never, "a restart policy needs a detached run; add -d")?;
    require(
        !launch.acp || launch.foreground.is_some(),
        "acp needs a foreground run, whose client relays the messages",
    )?;
    let is_relayed = launch.foreground.is_some() != launch.keep.is_some() && !launch.in_place;
    require(!launch.wrap || is_relayed, "wrap needs either foreground or keep")?;
    require(
        !launch.wrap || launch.restart == Restart::Never,
        "a wrapped command is restarted by its host; use `run -d`",
    )?;
    if let Some(keep) = launch.keep {
        require(launch.wrap && !launch.tty, "keep is for `vigil wrap`, on a run with no terminal")?;
        require(!keep.0.is_zero(), "a kept agent must be kept for more than 0s")?;
        require(launch.leftovers == crate::api::Leftovers::Stop, "a kept agent cannot keep its leftovers")?;
    }
    require(
        launch.hibernate_after.is_none() || (!attended || launch.tty) && !launch.remove && !launch.wrap,
        "hibernate_after needs a run that vigil can launch again; add -d, and leave out --rm",
    )?;
    if let Some(resume) = &launch.resume {
        session(resume)?;
        crate::adapters::agents::resumed(&launch.command, resume)?;
    }
    let has_streams = launch.tty || launch.interactive || launch.lossless || launch.idle_timeout.is_some();
    require(
        !launch.in_place || !has_streams,
        "an in_place run keeps its caller's streams, so tty, interactive, lossless and idle_timeout do not apply",
    )
}

pub fn queue(name: &str) -> Result<()> {
    check_name(name).map_err(|why| Code::Invalid.error(format!("the queue: {why}")))
}

/// What a launch that waits must be besides.
pub fn task(launch: &Launch) -> Result<()> {
    launch.queue.iter().try_for_each(|name| queue(name))?;
    within("the task", launch.after.len(), DEPENDENCIES, "dependencies")?;
    require(launch.foreground.is_none() && !launch.in_place && !launch.wrap, "a task is detached; add -d")?;
    require(
        launch.parent.is_none() && !launch.background && launch.owner.is_none(),
        "a task outlasts its caller, and its run is a top-level one, so parent, background and owner do not apply",
    )
}

pub fn launch(launch: &Launch) -> Result<()> {
    command(launch)?;
    environment(launch)?;
    identity(launch.name.as_deref(), &launch.labels)?;
    figures(launch)?;
    launch.is_task().then(|| task(launch)).transpose()?;
    combination(launch)
}
