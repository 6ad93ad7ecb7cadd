//! Named steps at which a test can have the daemon or the keeper die.

/// Marks a step. Without the `crash-points` feature it is nothing at all.
macro_rules! crash_point {
    ($name:literal) => {
        #[cfg(feature = "crash-points")]
        $crate::crash::reach($name);
    };
}
pub(crate) use crash_point;

/// Aborts if the file `crash/<name>` is in the home. Removing it first makes each armed step fire once.
#[cfg(feature = "crash-points")]
pub fn reach(name: &str) {
    let armed = crate::home::Home::find().map(|home| home.dir().join("crash").join(name));
    if armed.is_ok_and(|file| std::fs::remove_file(file).is_ok()) {
        std::process::abort();
    }
}
