//! The `plugin` block of a Nomad client's configuration.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use vigil::api::{Code, Result, Span};
use vigil::client::Client;
use vigil::fleet::nomad::Nomad;

use crate::messages::{SetConfig, Topology};

pub const SCHEMA: &[(&str, &str)] = &[
    ("socket", "string"),
    ("address", "string"),
    ("token_file", "string"),
    ("ca_file", "string"),
    ("cert_file", "string"),
    ("key_file", "string"),
    ("tls_server_name", "string"),
    ("prune_every", "string"),
];
/// That of vigil's system service.
const SOCKET: &str = "/run/vigil/vigil.sock";
const PRUNE_EVERY: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Settings {
    socket: Option<PathBuf>,
    address: Option<String>,
    token_file: Option<PathBuf>,
    ca_file: Option<String>,
    cert_file: Option<String>,
    key_file: Option<String>,
    tls_server_name: Option<String>,
    prune_every: Option<Span>,
    /// The path of the Nomad that started the driver.
    #[serde(skip)]
    program: Option<PathBuf>,
    /// What Nomad takes one busy core to be worth.
    #[serde(skip)]
    pub core_mhz: Option<f64>,
}

/// The attributes that are set in a block.
pub fn attributes(msgpack: &[u8]) -> Result<Map<String, Value>> {
    let all: Option<Map<String, Value>> = if msgpack.is_empty() { Ok(None) } else { rmp_serde::from_slice(msgpack) }
        .map_err(|error| Code::Invalid.error(format!("cannot read the config block: {error}")))?;
    Ok(all.into_iter().flatten().filter(|(_, value)| !value.is_null()).collect())
}

/// Reads attributes into a type, and names the one that is wrong.
pub fn typed<T: DeserializeOwned>(attributes: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(attributes))
        .map_err(|error| Code::Invalid.error(format!("in the config block, {error}")))
}

fn core_mhz(topology: &Topology) -> Option<f64> {
    let speed =
        |core: &crate::messages::Core| [core.max_mhz, core.base_mhz, core.guessed_mhz].into_iter().find(|it| *it > 0);
    let total = if topology.total_mhz > 0 { topology.total_mhz } else { topology.cores.iter().filter_map(speed).sum() };
    (total > 0 && !topology.cores.is_empty()).then(|| total as f64 / topology.cores.len() as f64)
}

impl Settings {
    pub fn read(given: &SetConfig) -> Result<Self> {
        let topology = given.nomad.as_ref().and_then(|nomad| nomad.driver.as_ref()?.topology.as_ref());
        let program = fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok();
        let program = program.filter(|program| program.ends_with("nomad"));
        let settings = Self { program, core_mhz: topology.and_then(core_mhz), ..typed(attributes(&given.msgpack)?)? };
        if settings.prune_every() < Duration::from_secs(1) {
            return Err(Code::Invalid.error("prune_every must be 1s or more"));
        }
        settings.nomad().map(|_| settings)
    }

    pub fn socket(&self) -> &Path {
        self.socket.as_deref().unwrap_or(SOCKET.as_ref())
    }

    pub fn vigil(&self) -> Client {
        Client::at_socket(self.socket())
    }

    pub fn prune_every(&self) -> Duration {
        self.prune_every.map_or(PRUNE_EVERY, |period| period.0)
    }

    /// The token is read anew each time, so it can be replaced without a restart.
    pub fn nomad(&self) -> Result<Nomad> {
        let read = |file: &PathBuf| {
            let token = fs::read_to_string(file).map(|text| text.trim_start_matches('\u{feff}').trim().to_owned());
            token.map_err(|error| Code::Invalid.error(format!("cannot read token_file {}: {error}", file.display())))
        };
        let secure = self.ca_file.is_some() && env::var_os("NOMAD_ADDR").is_none();
        let variables = [
            ("NOMAD_ADDR", self.address.clone().or_else(|| secure.then(|| "https://127.0.0.1:4646".to_owned()))),
            ("NOMAD_TOKEN", self.token_file.as_ref().map(read).transpose()?),
            ("NOMAD_CACERT", self.ca_file.clone()),
            ("NOMAD_CLIENT_CERT", self.cert_file.clone()),
            ("NOMAD_CLIENT_KEY", self.key_file.clone()),
            ("NOMAD_TLS_SERVER_NAME", self.tls_server_name.clone()),
        ];
        let variables = variables.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect();
        Ok(Nomad { program: self.program.clone().map_or_else(|| "nomad".into(), Into::into), variables })
    }
}
