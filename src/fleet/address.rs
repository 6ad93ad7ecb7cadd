//! `nomad://HOST[:PORT]`.

use std::fmt;
use std::str::FromStr;

use http::uri::Authority;

use super::nomad::Nomad;
use crate::client::variable;

const PORT: u16 = 4646;
/// With any of these, Nomad is spoken to over TLS.
const TLS_VARIABLES: [&str; 5] =
    ["NOMAD_CACERT", "NOMAD_CAPATH", "NOMAD_CLIENT_CERT", "NOMAD_TLS_SERVER_NAME", "NOMAD_SKIP_VERIFY"];

/// One of a cluster's agents. None is the one that `nomad` itself would use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Address(Option<Authority>);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("{text:?} is not an address; write nomad://HOST[:PORT], or nomad:// to use NOMAD_ADDR");
        let rest = text.strip_prefix(Self::SCHEME).ok_or_else(bad)?.trim_end_matches('/');
        let is_plain = |found: &Authority| !found.host().is_empty() && (found.host() == rest || found.port().is_some());
        let authority = || rest.parse().ok().filter(|found| is_plain(found) && !rest.contains('@')).ok_or_else(bad);
        (!rest.is_empty()).then(authority).transpose().map(Self)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", Self::SCHEME, self.0.as_ref().map_or("", Authority::as_str))
    }
}

impl Address {
    pub const SCHEME: &str = "nomad://";

    pub(super) fn nomad(&self) -> Nomad {
        let is_https = variable("NOMAD_ADDR").is_some_and(|address| address.as_encoded_bytes().starts_with(b"https:"));
        let scheme =
            if is_https || TLS_VARIABLES.into_iter().any(|name| variable(name).is_some()) { "https" } else { "http" };
        let url = self.0.as_ref().map(|at| format!("{scheme}://{}:{}", at.host(), at.port_u16().unwrap_or(PORT)));
        Nomad { program: "nomad".into(), variables: url.into_iter().map(|url| ("NOMAD_ADDR", url.into())).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port_and_nothing_else() {
        for text in ["nomad://", "nomad://build", "nomad://10.0.0.1:4646", "nomad://[::1]:1"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        for text in ["nomad://http://a", "nomad://a/b", "nomad://u@a:1", "nomad://a:x", "nomad://:1", "nomad://a b"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
