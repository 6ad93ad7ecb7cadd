//! Chooses where the functions of an exit lie in the binary.

#[path = "../layout/link.rs"]
mod link;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    link::gather("vigil-driver", include_str!("../layout/driver.txt"));
}
