//! `vigil completions`.

use clap_complete::Shell;

use super::{Context, Outcome};

/// Print a completion script for a shell
#[derive(Debug, clap::Args)]
#[command(after_help = r#"Examples:
  vigil completions bash > ~/.local/share/bash-completion/completions/vigil
  vigil completions zsh > "${fpath[1]}/_vigil"
  vigil completions fish > ~/.config/fish/completions/vigil.fish"#)]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub async fn run(args: Args, cx: &Context) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public_command(), "vigil", &mut script);
    let script = String::from_utf8_lossy(&script);
    cx.print(&serde_json::json!({ "shell": args.shell.to_string(), "script": script }), || &script)
}

/// The generators would offer the hidden verbs too.
fn public_command() -> clap::Command {
    let whole = super::command();
    let verbs = whole.get_subcommands().filter(|verb| !verb.is_hide_set());
    clap::Command::new("vigil").version(crate::VERSION).args(whole.get_arguments()).subcommands(verbs)
}
