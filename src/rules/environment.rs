//! The environment that a launch asks for.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::api::{Launch, Text};

/// The whole environment as `NAME=VALUE`: the launch's variables, laid over `base`.
pub fn of(launch: &Launch, base: &BTreeMap<OsString, OsString>) -> Vec<Text> {
    let mut env: BTreeMap<&OsStr, &OsStr> = BTreeMap::new();
    env.extend(base.iter().filter(|_| !launch.clear_env).map(|(name, value)| (&**name, &**value)));
    env.extend(launch.env_entries.iter().filter_map(|entry| {
        let mut parts = entry.as_bytes().splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        parts.next().zip(parts.next())
    }));
    env.extend(launch.env.iter().map(|(name, value)| (OsStr::new(name), &*value.0)));
    if launch.tty {
        env.entry(OsStr::new("TERM")).or_insert(OsStr::new("xterm-256color"));
    }
    for name in &launch.unset_env {
        env.remove(&*name.0);
    }
    env.into_iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=').into()).collect()
}
