//! `vigil keeper`, which only vigil and its units run.

use std::os::fd::RawFd;
use std::path::PathBuf;

use crate::api::Code;
use crate::home::Home;
use crate::keeper;
use crate::linux::cgroup::root;

/// Hold agents' processes and streams
#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("role").required(true)))]
pub struct Args {
    /// The cgroup directory that vigil owns
    #[arg(long, value_name = "DIR", group = "role")]
    cgroup_root: Option<PathBuf>,
    /// A stub replaces this keeper when it dies
    #[arg(long)]
    supervised: bool,
    /// Take over from the state that the previous binary left in this descriptor
    #[arg(long, value_name = "FD")]
    resume: Option<RawFd>,
    /// Be a unit's main process, and keep a keeper running
    #[arg(long, group = "role")]
    stub: bool,
    /// Only check that the keeper's state on stdin can be read
    #[arg(long, group = "role")]
    check_state: bool,
    /// Only check that this binary could be the home's daemon
    #[arg(long, group = "role")]
    check_daemon: bool,
}

pub fn run(args: Args) -> super::Outcome {
    if args.check_state {
        let passed = keeper::check_state()
            .map_err(|error| Code::Unsupported.error(format!("cannot read the keeper's state: {error}")))?;
        println!("{passed}");
    } else if args.check_daemon {
        println!("{}", crate::daemon::upgrade::check(&Home::find()?)?);
    } else if let Some(cgroup_root) = args.cgroup_root {
        if args.supervised {
            root::nudge(&cgroup_root, root::STUB);
        }
        let options = keeper::Options { home: Home::find()?, cgroup_root, supervised: args.supervised };
        keeper::run(options, args.resume)
            .map_err(|error| Code::Internal.error(format!("the keeper failed: {error}")))?;
    } else {
        crate::start::stub(&Home::find()?)?;
    }
    Ok(0)
}
