//! The part of the build scripts that chooses where the functions of an exit lie in a binary.

use std::path::Path;
use std::{env, fs};

/// Links the functions that `layout/record` found side by side, and their jump tables, so that an exit touches few pages.
/// A name that is out of date matches nothing, and costs only speed.
pub fn gather(binary: &str, functions: &str) {
    let is_set = |name| env::var(name).is_ok_and(|value| !value.is_empty());
    // These may choose a linker that cannot read the script, such as mold or gold.
    if is_set("RUSTC_LINKER") || is_set("CARGO_ENCODED_RUSTFLAGS") || env::var("PROFILE").as_deref() != Ok("release") {
        return;
    }
    let section = |kind| {
        let rules: String =
            functions.lines().map(|name| format!("*({kind}.{name} {kind}.unlikely.{name})\n")).collect();
        format!("SECTIONS {{ {kind}.exit_path : {{\n{rules}}} }} INSERT BEFORE {kind};\n")
    };
    let script = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("exit.ld");
    fs::write(&script, [".text", ".rodata"].map(section).concat()).expect("the build directory can be written");
    println!("cargo::rustc-link-arg-bin={binary}=-T{}", script.display());
}
