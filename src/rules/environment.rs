//! The environment that a launch asks for.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use crate::api::{EnvChanges, Launch, Text};

/// Makes `changes` part of `launch`. A variable that is both set and removed is set.
pub fn change(launch: &mut Launch, EnvChanges { env, unset_env }: &EnvChanges) {
    let is_set = |name: &[u8]| str::from_utf8(name).is_ok_and(|name| env.contains_key(name));
    let is_named = |name: &[u8]| is_set(name) || unset_env.iter().any(|unset| unset.as_bytes() == name);
    // No old value is kept, since it may be a secret.
    launch.env.retain(|name, _| !is_named(name.as_bytes()));
    launch.env_entries.retain(|entry| !entry.as_bytes().split(|byte| *byte == b'=').next().is_some_and(is_named));
    launch.unset_env.retain(|name| !is_named(name.as_bytes()));
    launch.unset_env.extend(unset_env.iter().filter(|name| !is_set(name.as_bytes())).cloned());
    launch.env.extend(env.clone());
}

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
        // The terminal is UTF-8. A launch that brings a whole environment has its caller's locale.
        if !launch.clear_env {
            env.entry(OsStr::new("LANG")).or_insert(OsStr::new("C.UTF-8"));
        }
    }
    if let Some((name, value)) = crate::adapters::agents::variable(launch) {
        env.entry(OsStr::new(name)).or_insert(OsStr::new(value));
    }
    for name in &launch.unset_env {
        env.remove(&*name.0);
    }
    env.into_iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=').into()).collect()
}
