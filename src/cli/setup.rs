//! `vigil setup`.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Context, Outcome, output, text};
use crate::adapters::agents::Agent;
use crate::adapters::settings::{self, Document};
use crate::api::{Code, Error, Result, Text};

/// No agent's settings come near this.
const SETTINGS_BYTES: u64 = 4 << 20;

/// Put vigil's hooks into a coding agent's own settings
///
/// vigil then knows whether each of its sessions is working, waiting or idle, and can hibernate and resume them.
/// Everything else in the file stays as it is, and repeating this changes nothing. `vigil doctor` checks the result.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  vigil setup claude --approvals
  vigil setup codex
  vigil setup claude --file .claude/settings.local.json
  vigil setup gemini --remove")]
pub struct Args {
    /// The agent
    agent: Agent,
    /// Let `vigil approval allow`, `deny` and `vigil top` answer its permission prompts
    #[arg(long)]
    approvals: bool,
    /// Take vigil's hooks out again
    #[arg(long, conflicts_with = "approvals")]
    remove: bool,
    /// The settings file, such as a project's [default: the user's own]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    agent: &'static str,
    file: Text,
    changed: bool,
    hooks: usize,
    approvals: bool,
}

pub fn run(Args { agent, approvals, remove, file }: Args, cx: &Context) -> Outcome {
    let habits = agent.habits();
    let file = file.or_else(habits.settings).ok_or_else(|| Code::Invalid.error("HOME is not set; give --file"))?;
    let wanted = if remove { Vec::new() } else { settings::handlers(agent, &settings::program()?, approvals) };
    let mut document = read(agent, &file)?;
    let before = document.text().to_owned();
    let answered = settings::found(&document.value(), agent).iter().any(|found| found.command.approvals);
    settings::merge(&mut document, agent, &wanted).map_err(|why| unusable(&file, why))?;
    let changed = document.text() != before;
    if changed {
        write(&file, document.text()).map_err(|error| {
            let code = if error.kind() == ErrorKind::PermissionDenied { Code::Forbidden } else { Code::Internal };
            code.error(format!("cannot write {}: {error}; it is unchanged", file.display()))
        })?;
    }
    let (product, answers) = (habits.product, approvals && habits.decisions.is_some());
    let place = text::escape(&file.display().to_string());
    let report = Report { agent: agent.into(), file: file.into(), changed, hooks: wanted.len(), approvals: answers };
    let with = if answers { ", and vigil can answer its approvals" } else { "" };
    let status = cx.print(&report, || match (remove, changed) {
        (false, true) => format!("{product} now reports to vigil{with}: {place}"),
        (false, false) => format!("{product} reports to vigil already{with}: {place}"),
        (true, true) => format!("took vigil's hooks out of {place}"),
        (true, false) => format!("{place} has no hooks of vigil's"),
    });
    let notes = [
        (approvals && !answers).then(|| format!("no hook of {product} can answer an approval; use `vigil attach`")),
        (answered && !approvals && !remove)
            .then(|| "vigil no longer answers its approvals; add --approvals for that".into()),
        switched_off(agent, &document).filter(|_| !remove).map(|switch| format!("{switch}, so no hook runs")),
        (changed && !remove && !habits.after_setup.is_empty()).then(|| habits.after_setup.to_owned()),
    ];
    notes.into_iter().flatten().filter(|_| !cx.json).for_each(output::note);
    status
}

/// The setting that turns the agent's hooks off, if there is one.
pub fn switched_off(agent: Agent, document: &Document) -> Option<String> {
    let settings = document.value();
    let is_set = |(pointer, off): &&(&str, bool)| settings.pointer(pointer).is_some_and(|value| value == off);
    let (pointer, off) = agent.habits().hooks_off.iter().find(is_set)?;
    Some(format!("{} is {off} in its settings", pointer[1..].replace('/', ".")))
}

fn unusable(file: &Path, why: impl std::fmt::Display) -> Error {
    Code::Invalid.error(format!("cannot use {}: {why}; correct the file, which vigil has not changed", file.display()))
}

/// A file that does not exist reads as an empty one.
pub fn read(agent: Agent, file: &Path) -> Result<Document> {
    let text = match fs::metadata(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Ok(found) if !found.is_file() => return Err(unusable(file, "it is not a regular file")),
        Ok(found) if found.len() > SETTINGS_BYTES => return Err(unusable(file, "it is over 4 MiB")),
        _ => fs::read_to_string(file).map_err(|error| unusable(file, error))?,
    };
    Document::parse(text, agent.habits().settings_have_comments)
        .map_err(|error| unusable(file, format!("it is not JSON: {error}")))
}

/// Replaces the file in one step, so that an agent never reads half of it. A link stays a link, as into a directory of
/// dotfiles, and the owner and the mode stay too.
fn write(file: &Path, text: &str) -> io::Result<()> {
    let mut target = std::path::absolute(file)?;
    // A loop of links has been refused by the read.
    while let Ok(next) = fs::read_link(&target) {
        target.pop();
        target.push(next);
    }
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let old = fs::metadata(&target).ok();
    if old.is_some() {
        // A rename would go through where the user has made the file read-only.
        fs::File::options().write(true).open(&target)?;
    }
    let draft = target.with_extension(format!("vigil-{:08x}", crate::random::bits() as u32));
    let mut new = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut fill = || {
        if let Some(old) = &old {
            fchown(&new, Some(old.uid()), None)?;
            // A user cannot give a file to a group that they are not in. The group that it has instead gets no rights.
            let kept = if fchown(&new, None, Some(old.gid())).is_ok() { 0o7777 } else { 0o707 };
            new.set_permissions(fs::Permissions::from_mode(old.mode() & kept))?;
        }
        new.write_all(text.as_bytes())?;
        new.sync_all()?;
        fs::rename(&draft, &target)
    };
    fill().inspect_err(|_| drop(fs::remove_file(&draft)))
}
