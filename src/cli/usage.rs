//! Wrong usage, reported as text or as JSON.

use std::env;

use clap::error::ErrorKind;

use super::{Context, help, status, text};
use crate::api::Code;

/// Prints what clap has to say, which may be the help, and gives the exit status.
pub fn report(error: clap::Error) -> u8 {
    // clap repeats a bad argument as it is, so it reads them again, escaped.
    let words = env::args_os().map(|word| word.to_str().map(text::escape).map_or(word, Into::into));
    // The grouped page is made only now, so that no other command pays for it.
    let error = help::grouped(super::command()).try_get_matches_from(words).err().unwrap_or(error);
    let wants_json = env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    if error.use_stderr() && wants_json {
        let rendered = error.render().to_string();
        let message = match rendered.strip_prefix("error: ") {
            Some(reason) if error.kind() != ErrorKind::MissingSubcommand => {
                reason.split("\n\n").next().unwrap_or(reason).split_whitespace().collect::<Vec<_>>().join(" ")
            }
            _ => "a command is missing; see --help".to_owned(),
        };
        let mut cx = Context::default();
        cx.json = true;
        cx.report(&Code::Invalid.error(message));
    } else {
        error.print().ok();
    }
    if error.use_stderr() { status::USAGE } else { status::SUCCESS }
}
