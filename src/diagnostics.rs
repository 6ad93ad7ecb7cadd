//! Where the daemon's and the keeper's own log goes.

use crate::home::Home;

/// Installs the tracing subscriber of a long-lived process.
pub fn init(_home: &Home) {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
}
