//! `vigil daemon backup`. The copy is made by this process, so the daemon does not wait for it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::daemon::status_unless_hung;
use super::{Context, Outcome, text};
use crate::api::{Code, Result, Text};
use crate::client::Client;
use crate::home::Home;
use crate::store::Store;
use crate::store::backup::{Draft, file_error, with_ending};

/// The home whose files hold what `client` would be told.
pub(super) async fn home_of(client: &Client) -> Result<Home> {
    match client.home() {
        Some(home) => Ok(home.clone()),
        None => Ok(Home::at(client.status().await?.home.0)),
    }
}

pub async fn run(file: &Path, cx: &Context) -> Outcome {
    let client = cx.client()?;
    let home = home_of(&client).await?;
    let database = home.database();
    fs::File::open(&database).map_err(file_error("back up", &database))?;
    let target = target(file, &home)?;
    // A daemon moves its journal into the database before it answers. One that is dead or hung leaves it to be added here.
    status_unless_hung(&client).await;

    let draft = Draft::of(&target)?;
    let copied = Store::read_only(&database).and_then(|store| store.copy_into(&draft));
    let seq = copied.and_then(|()| Store::add_journal(&draft.path, &database));
    let seq = seq.map_err(|error| error.code.error(format!("cannot copy to {}: {error}", target.display())))?;
    let bytes = draft.file.metadata().map_err(file_error("write", &target))?.len();
    draft.publish()?;
    cx.print(&json!({ "file": Text::from(target.clone()), "bytes": bytes, "seq": seq }), || {
        format!("backed up the database to {}, up to event {seq}", text::escape(&target.to_string_lossy()))
    })
}

/// Where the backup goes. It may replace an earlier one, and nothing else.
fn target(file: &Path, home: &Home) -> Result<PathBuf> {
    let refuse = |why: &str| Err(Code::Invalid.error(format!("cannot back up to {}: {why}", file.display())));
    let found = fs::metadata(file).ok();
    let is_special = found.as_ref().is_some_and(|found| !found.is_file());
    if is_special || file == Path::new("-") || file.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return refuse("a backup is a regular file; give it a name, such as vigil-backup.db");
    }
    let in_real_dir = |file: PathBuf| {
        let dir = file.parent().unwrap_or(&file).canonicalize()?;
        Ok(dir.join(file.file_name().unwrap_or_default()))
    };
    let target = file.canonicalize().or_else(|_| std::path::absolute(file).and_then(in_real_dir));
    let target = target.map_err(file_error("write", file))?;
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    let is_own = ["vigil.", "keeper.", "daemon.", "start.", "service.", "config.", "cgroup-root"]
        .iter()
        .any(|own| name.starts_with(own));
    if is_own && target.parent() == home.dir().canonicalize().ok().as_deref() {
        return refuse("vigil keeps that name for its own files; choose another");
    }
    if found.is_some_and(|found| found.len() > 0) && !Store::is_database(&target).map_err(file_error("read", file))? {
        return refuse("it exists and is not a backup; remove it, or choose another name");
    }
    // SQLite keeps this file only while a program has the database open, or after one died with it open.
    if target.ends_with("vigil.db")
        && with_ending(&target, "-shm").exists()
        && target.with_file_name("daemon.lock").exists()
    {
        return refuse("it is the database of another home; choose another name");
    }
    Ok(target)
}
