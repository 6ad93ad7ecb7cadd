//! What a command finds around it under vigil, set against what it finds without.

#[path = "../common/mod.rs"]
pub mod common;

mod differential;
mod keeper;
mod launch;
mod suspension;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
