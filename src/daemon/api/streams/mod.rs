//! The routes of a run's output, input and terminal. Bytes are read from the log's files; the keeper
//! is only asked how far they go.

mod command;
mod input;
mod logs;
mod nesting;
mod output;
mod plain;
mod source;
mod tail;
mod terminal;

use axum::Extension;
use utoipa_axum::routes;

use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(output::read_output, output::close_output))
        .routes(routes!(command::run_command))
        .routes(routes!(output::mark_taken))
        .routes(routes!(logs::read_logs))
        .routes(routes!(input::write_input))
        .routes(routes!(input::claim))
        .routes(routes!(input::send))
        .routes(routes!(terminal::capture))
        .routes(routes!(terminal::attach))
        .layer(Extension(nesting::Nesting::default()))
        .layer(Extension(source::Waits::default()))
}
