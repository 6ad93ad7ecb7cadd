//! Where an agent works: its directory as people write it, and the git branch that is checked out there.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::text;
use crate::api::Run;

const PATIENCE: Duration = Duration::from_secs(2);

/// The directory of a live run. What is checked out now says nothing about a run that has ended.
pub fn of_live(run: &Run) -> Option<&Path> {
    run.cwd.as_ref().filter(|_| run.state.is_live()).map(AsRef::as_ref)
}

/// `dir`, with `~` for `home`.
pub fn directory(dir: &Path, home: Option<&Path>) -> String {
    let below = home.filter(|home| home.parent().is_some()).and_then(|home| dir.strip_prefix(home).ok());
    let shown = below.map_or_else(|| dir.to_owned(), |below| Path::new("~").iter().chain(below).collect());
    text::escape(&shown.to_string_lossy())
}

/// The last part of `dir`, which is what tells worktrees apart.
pub fn last_part(dir: &Path) -> String {
    text::escape(&dir.file_name().unwrap_or(dir.as_os_str()).to_string_lossy())
}

/// The branches of those of `dirs` that have one. A file system that hangs costs its branches, and not the whole list.
pub fn branches(dirs: BTreeSet<PathBuf>) -> HashMap<PathBuf, String> {
    let ((sender, found), deadline) = (mpsc::channel(), Instant::now() + PATIENCE);
    let read = move || {
        dirs.into_iter()
            .filter_map(|dir| Some((branch(&dir)?, dir)))
            .try_for_each(|(name, dir)| sender.send((dir, name)))
    };
    std::thread::Builder::new().spawn(read).ok();
    std::iter::from_fn(|| found.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()).collect()
}

/// The branch of the work tree that holds `dir`, or the start of a detached head's commit.
///
/// The files are read here. Running git for each agent would be slow, and would obey settings that the agent can write.
pub fn branch(dir: &Path) -> Option<String> {
    let marker = dir.ancestors().map(|above| above.join(".git")).find(|marker| marker.exists())?;
    // In a linked worktree or a submodule it is a file that names the real directory.
    let git_dir = match first_line(&marker) {
        Some(link) => marker.parent()?.join(link.strip_prefix("gitdir: ")?),
        None => marker,
    };
    let head = first_line(&git_dir.join("HEAD"))?;
    let name = match head.strip_prefix("ref: refs/heads/") {
        // A repository with a reftable keeps this placeholder in the file.
        Some(".invalid") => None,
        Some(branch) => Some(branch),
        None => head.get(..7).filter(|_| head.bytes().all(|byte| byte.is_ascii_hexdigit())),
    };
    name.map(text::escape)
}

/// None unless it is a regular file: opening a FIFO would wait for ever.
fn first_line(path: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(Some(path).filter(|path| path.is_file())?).ok()?.take(4096).read_to_end(&mut start).ok()?;
    String::from_utf8_lossy(&start).lines().next().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_branch_is_found_from_below_and_through_a_worktrees_link() {
        let top = tempfile::tempdir().unwrap();
        let write = |path: &str, content: &str| {
            fs::create_dir_all(top.path().join(path).parent().unwrap()).unwrap();
            fs::write(top.path().join(path), content).unwrap();
        };
        write("repo/.git/HEAD", "ref: refs/heads/main\n");
        write("repo/.git/worktrees/fix/HEAD", "ref: refs/heads/fix/\x1b[2J\n");
        write("fix/.git", "gitdir: ../repo/.git/worktrees/fix\r\n");
        write("detached/.git/HEAD", "0123456789abcdef0123456789abcdef01234567\n");
        write("reftable/.git/HEAD", "ref: refs/heads/.invalid\n");
        let found = ["repo/src/deep", "fix", "detached", "reftable"].map(|dir| branch(&top.path().join(dir)));
        assert_eq!(
            found.each_ref().map(Option::as_deref),
            [Some("main"), Some(r"fix/\u{1b}[2J"), Some("0123456"), None]
        );
    }

    #[test]
    fn only_the_home_itself_becomes_a_tilde() {
        let shown =
            ["/home/al", "/home/al/src", "/home/alice"].map(|dir| directory(dir.as_ref(), Some("/home/al".as_ref())));
        assert_eq!(shown, ["~", "~/src", "/home/alice"]);
    }
}
