//! The messages of Nomad's plugin protocol, v0.1.0, with the fields that this driver uses.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::{Duration, Timestamp};

/// Declares messages, with each field as `name: type = prost's attributes`.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = ($($attribute:tt)*)),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, PartialEq, Message)]
        pub struct $name { $(#[prost($($attribute)*)] pub $field: $type),* }
    )*};
}

pub const DRIVER_PLUGIN: i32 = 2;
pub const UNHEALTHY: i32 = 1;
pub const HEALTHY: i32 = 2;
pub const RUNNING: i32 = 1;
pub const EXITED: i32 = 2;
pub const HOST_NETWORK: i32 = 0;
pub const NO_MOUNTS: i32 = 1;
pub const CPU_TICKS: i32 = 2;
pub const CPU_PERCENT: i32 = 5;
pub const MEMORY_PEAK: i32 = 2;
pub const MEMORY_USAGE: i32 = 5;

messages! {
    PluginInfo {
        kind: i32 = (int32, tag = "1"),
        api_versions: Vec<String> = (string, repeated, tag = "2"),
        version: String = (string, tag = "3"),
        name: String = (string, tag = "4"),
    }
    Schema { spec: Option<ObjectSpec> = (message, optional, tag = "1") }
    /// Nomad has one `Spec` with a choice of kinds. The driver uses it in two places, with one kind in each.
    ObjectSpec { object: Option<Object> = (message, optional, tag = "1") }
    Object { attributes: BTreeMap<String, AttrSpec> = (btree_map = "string, message", tag = "1") }
    AttrSpec { attr: Option<Attr> = (message, optional, tag = "3") }
    Attr {
        name: String = (string, tag = "1"),
        kind: String = (string, tag = "2"),
    }
    SetConfig {
        msgpack: Vec<u8> = (bytes = "vec", tag = "1"),
        nomad: Option<NomadConfig> = (message, optional, tag = "2"),
    }
    NomadConfig { driver: Option<NomadDriverConfig> = (message, optional, tag = "1") }
    NomadDriverConfig { topology: Option<Topology> = (message, optional, tag = "3") }
    Topology {
        cores: Vec<Core> = (message, repeated, tag = "3"),
        total_mhz: u64 = (uint64, tag = "4"),
    }
    Core {
        base_mhz: u64 = (uint64, tag = "6"),
        max_mhz: u64 = (uint64, tag = "7"),
        guessed_mhz: u64 = (uint64, tag = "8"),
    }
    CapabilitiesAnswer { capabilities: Option<Capabilities> = (message, optional, tag = "1") }
    Capabilities {
        signals: bool = (bool, tag = "1"),
        exec: bool = (bool, tag = "2"),
        networks: Vec<i32> = (int32, repeated, tag = "4"),
        mounts: i32 = (int32, tag = "6"),
    }
    Fingerprint {
        attributes: BTreeMap<String, Attribute> = (btree_map = "string, message", tag = "1"),
        health: i32 = (int32, tag = "2"),
        description: String = (string, tag = "3"),
    }
    Attribute { text: Option<String> = (string, optional, tag = "3") }

    /// `task` is a [`TaskConfig`]. It is kept as bytes, so that the handle can give it back with every field.
    Start { task: Vec<u8> = (bytes = "vec", tag = "1") }
    Started { handle: Option<Handle> = (message, optional, tag = "3") }
    Recover { handle: Option<Handle> = (message, optional, tag = "2") }
    Handle {
        version: i32 = (int32, tag = "1"),
        task: Vec<u8> = (bytes = "vec", tag = "2"),
        state: i32 = (int32, tag = "3"),
        driver_state: Vec<u8> = (bytes = "vec", tag = "4"),
    }
    TaskConfig {
        id: String = (string, tag = "1"),
        name: String = (string, tag = "2"),
        msgpack: Vec<u8> = (bytes = "vec", tag = "3"),
        env: BTreeMap<String, String> = (btree_map = "string, string", tag = "4"),
        resources: Option<Resources> = (message, optional, tag = "6"),
        mounts: Vec<()> = (message, repeated, tag = "7"),
        devices: Vec<()> = (message, repeated, tag = "8"),
        user: String = (string, tag = "9"),
        allocation_dir: String = (string, tag = "10"),
        stdout: String = (string, tag = "11"),
        stderr: String = (string, tag = "12"),
        allocation: String = (string, tag = "15"),
        network: Option<Network> = (message, optional, tag = "16"),
        dns: Option<()> = (message, optional, tag = "17"),
        job: String = (string, tag = "18"),
        namespace: String = (string, tag = "19"),
        node: String = (string, tag = "20"),
    }
    Network { mode: i32 = (int32, tag = "1") }
    Resources { linux: Option<LinuxResources> = (message, optional, tag = "2") }
    LinuxResources {
        memory_bytes: i64 = (int64, tag = "4"),
        cores: String = (string, tag = "6"),
    }

    AboutTask { id: String = (string, tag = "1") }
    Waited {
        exit: Option<Exit> = (message, optional, tag = "1"),
        error: String = (string, tag = "2"),
    }
    Exit {
        code: i32 = (int32, tag = "1"),
        signal: i32 = (int32, tag = "2"),
        oom: bool = (bool, tag = "3"),
    }
    Stop {
        id: String = (string, tag = "1"),
        grace: Option<Duration> = (message, optional, tag = "2"),
        signal: String = (string, tag = "3"),
    }
    Destroy {
        id: String = (string, tag = "1"),
        force: bool = (bool, tag = "2"),
    }
    Signal {
        id: String = (string, tag = "1"),
        signal: String = (string, tag = "2"),
    }
    Inspected { status: Option<TaskStatus> = (message, optional, tag = "1") }
    TaskStatus {
        id: String = (string, tag = "1"),
        name: String = (string, tag = "2"),
        state: i32 = (int32, tag = "3"),
        started_at: Option<Timestamp> = (message, optional, tag = "4"),
        ended_at: Option<Timestamp> = (message, optional, tag = "5"),
        exit: Option<Exit> = (message, optional, tag = "6"),
    }
    TaskEvent {
        id: String = (string, tag = "1"),
        allocation: String = (string, tag = "2"),
        task: String = (string, tag = "3"),
        time: Option<Timestamp> = (message, optional, tag = "4"),
        message: String = (string, tag = "5"),
        annotations: BTreeMap<String, String> = (btree_map = "string, string", tag = "6"),
    }

    Sample {
        id: String = (string, tag = "1"),
        period: Option<Duration> = (message, optional, tag = "2"),
    }
    Sampled { stats: Option<Stats> = (message, optional, tag = "1") }
    Stats {
        id: String = (string, tag = "1"),
        time: Option<Timestamp> = (message, optional, tag = "2"),
        usage: Option<Usage> = (message, optional, tag = "3"),
    }
    Usage {
        cpu: Option<Cpu> = (message, optional, tag = "1"),
        memory: Option<Memory> = (message, optional, tag = "2"),
    }
    Cpu {
        mhz: f64 = (double, tag = "3"),
        percent: f64 = (double, tag = "6"),
        measured: Vec<i32> = (int32, repeated, tag = "7"),
    }
    Memory {
        peak: u64 = (uint64, tag = "3"),
        measured: Vec<i32> = (int32, repeated, tag = "6"),
        usage: u64 = (uint64, tag = "7"),
    }

    Exec {
        id: String = (string, tag = "1"),
        command: Vec<String> = (string, repeated, tag = "2"),
        timeout: Option<Duration> = (message, optional, tag = "3"),
    }
    Executed {
        stdout: Vec<u8> = (bytes = "vec", tag = "1"),
        stderr: Vec<u8> = (bytes = "vec", tag = "2"),
        exit: Option<Exit> = (message, optional, tag = "3"),
    }
    ExecInput {
        setup: Option<ExecSetup> = (message, optional, tag = "1"),
        size: Option<TerminalSize> = (message, optional, tag = "2"),
        stdin: Option<Chunk> = (message, optional, tag = "3"),
    }
    ExecSetup {
        id: String = (string, tag = "1"),
        command: Vec<String> = (string, repeated, tag = "2"),
        tty: bool = (bool, tag = "3"),
    }
    TerminalSize {
        rows: i32 = (int32, tag = "1"),
        cols: i32 = (int32, tag = "2"),
    }
    Chunk {
        data: Vec<u8> = (bytes = "vec", tag = "1"),
        close: bool = (bool, tag = "2"),
    }
    ExecOutput {
        stdout: Option<Chunk> = (message, optional, tag = "1"),
        stderr: Option<Chunk> = (message, optional, tag = "2"),
        exited: bool = (bool, tag = "3"),
        exit: Option<Exit> = (message, optional, tag = "4"),
    }
}

impl Schema {
    /// A block with these attributes, each of them a name and an HCL type.
    pub fn of(attributes: &[(&str, &str)]) -> Self {
        let spec = |&(name, kind): &(&str, &str)| {
            (name.to_owned(), AttrSpec { attr: Some(Attr { name: name.to_owned(), kind: kind.to_owned() }) })
        };
        Self { spec: Some(ObjectSpec { object: Some(Object { attributes: attributes.iter().map(spec).collect() }) }) }
    }
}

/// None for a duration that is missing, negative or zero.
pub fn duration(given: Option<Duration>) -> Option<std::time::Duration> {
    std::time::Duration::try_from(given?).ok().filter(|duration| !duration.is_zero())
}

pub fn now() -> Option<Timestamp> {
    Some(std::time::SystemTime::now().into())
}
