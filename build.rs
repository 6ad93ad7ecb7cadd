//! Chooses SQLite's options, and where the functions of an exit lie in the binary.

use std::path::Path;
use std::{env, fs};

const VARIABLE: &str = "LIBSQLITE3_FLAGS";
const CONFIG: &str = include_str!(".cargo/config.toml");
/// What libsqlite3-sys defines by itself, less what [`CONFIG`] takes away. `tests/install` compares the results.
const DEFAULTS: &str = "-DSQLITE_CORE -DSQLITE_THREADSAFE=1 -DSQLITE_DEFAULT_FOREIGN_KEYS=1 -DSQLITE_USE_URI \
    -DSQLITE_SOUNDEX -DSQLITE_ENABLE_API_ARMOR -DSQLITE_ENABLE_COLUMN_METADATA -DSQLITE_ENABLE_DBSTAT_VTAB \
    -DSQLITE_ENABLE_LOAD_EXTENSION=1 -DHAVE_USLEEP=1 -DHAVE_ISNAN -DHAVE_LOCALTIME_R";

fn main() {
    build_sqlite();
    gather_exit_functions();
}

/// Gives `cargo install --git` the SQLite of a checkout.
///
/// libsqlite3-sys takes its options from a variable that `.cargo/config.toml` sets, and cargo reads that file only in
/// a checkout. Elsewhere the same source is compiled here with those options, and takes the other copy's place.
fn build_sqlite() {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    // A program that uses vigil as a library keeps the SQLite that it has chosen.
    let is_wanted = env::var_os(VARIABLE).is_none() && option_env!("CARGO_PRIMARY_PACKAGE").is_some();
    let source = env::var_os("DEP_SQLITE3_INCLUDE").map(|dir| Path::new(&dir).join("sqlite3.c"));
    if let Some(source) = source.filter(|source| is_wanted && source.exists()) {
        let options = CONFIG.split("\"\"\"").nth(1).expect("the options are the file's one long string");
        let options = DEFAULTS.split_whitespace().chain(options.split_whitespace()).filter(|word| *word != "\\");
        let mut build = cc::Build::new();
        build.file(source).flags(options).warnings(false).link_lib_modifier("+whole-archive").compile("vigil_sqlite3");
    }
}

/// Links the functions that `layout/record` found side by side, so that an exit touches few pages.
/// A name that is out of date matches nothing, and costs only speed.
fn gather_exit_functions() {
    let is_set = |name| env::var(name).is_ok_and(|value| !value.is_empty());
    // These may choose a linker that cannot read the script, such as mold or gold.
    if is_set("RUSTC_LINKER") || is_set("CARGO_ENCODED_RUSTFLAGS") || env::var("PROFILE").as_deref() != Ok("release") {
        return;
    }
    let rule = |name| format!("*(.text.{name} .text.unlikely.{name})\n");
    let rules: String = include_str!("layout/exit.txt").lines().map(rule).collect();
    let script = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("exit.ld");
    fs::write(&script, format!("SECTIONS {{ .text.exit_path : {{\n{rules}}} }} INSERT BEFORE .text;\n"))
        .expect("the build directory can be written");
    println!("cargo::rustc-link-arg-bin=vigil=-T{}", script.display());
}
