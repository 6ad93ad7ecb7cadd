//! Runs one shell string as a subagent.

fn main() -> std::process::ExitCode {
    vigil::cli::shell_main()
}
