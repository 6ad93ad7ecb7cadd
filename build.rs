//! Chooses SQLite's options, and where the functions of an exit lie in the binary.

#[path = "layout/link.rs"]
mod link;

use std::env;
use std::path::Path;

const VARIABLE: &str = "LIBSQLITE3_FLAGS";
const CONFIG: &str = include_str!(".cargo/config.toml");
/// What libsqlite3-sys defines by itself, less what [`CONFIG`] takes away. `tests/install` compares the results.
const DEFAULTS: &str = "-DSQLITE_CORE -DSQLITE_THREADSAFE=1 -DSQLITE_DEFAULT_FOREIGN_KEYS=1 -DSQLITE_USE_URI \
    -DSQLITE_SOUNDEX -DSQLITE_ENABLE_API_ARMOR -DSQLITE_ENABLE_COLUMN_METADATA -DSQLITE_ENABLE_DBSTAT_VTAB \
    -DSQLITE_ENABLE_LOAD_EXTENSION=1 -DHAVE_USLEEP=1 -DHAVE_ISNAN -DHAVE_LOCALTIME_R";

fn main() {
    build_sqlite();
    link::gather("vigil", include_str!("layout/exit.txt"));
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
