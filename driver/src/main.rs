//! A Nomad task driver that runs each task as an agent of the node's vigil.
//!
//! It stores nothing. Nomad keeps each task's handle and vigil keeps each run, so it can be killed at any time.

mod agent;
mod claims;
mod driver;
mod ends;
mod exec;
mod fingerprint;
mod gateway;
mod grpc;
mod logs;
mod messages;
mod process;
mod prune;
mod settings;
mod stats;
mod task;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, fs, io};

use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;

use crate::driver::Driver;

/// Nomad sets this for its plugins. It is no secret.
const COOKIE: (&str, &str) =
    ("NOMAD_PLUGIN_MAGIC_COOKIE", "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255");

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--version"] => {
            println!("vigil-driver {}", vigil::VERSION);
            Ok(())
        }
        [logs::VERB, socket, run, stdout, stderr] => logs::copy(socket, run, [stdout, stderr]).await,
        _ if env::var_os(COOKIE.0).is_some_and(|cookie| cookie == COOKIE.1) => serve().await,
        _ => Err(io::Error::other("this is a plugin, which Nomad starts; put it into Nomad's plugin_dir")),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("vigil-driver: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a line to Nomad's log.
fn warn(message: impl std::fmt::Display) {
    use io::Write;
    // Once the Nomad that started the driver has died, nobody reads this.
    writeln!(io::stderr(), "[WARN] {message}").ok();
}

async fn serve() -> io::Result<()> {
    // Agents get their caller's score, and Nomad's unit makes Nomad immune to the OOM killer.
    if let Err(error) = fs::write("/proc/self/oom_score_adj", "0") {
        warn(format_args!("agents will have Nomad's OOM score: {error}"));
    }
    // Only the directory's mode keeps others from the socket.
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let dir = tempfile::Builder::new().prefix("vigil-driver").permissions(private).tempdir()?;
    let socket = dir.path().join("socket");
    let (listener, driver) = (UnixListener::bind(&socket)?, Arc::new(Driver::default()));
    println!("1|2|unix|{}|grpc", socket.display());
    tokio::spawn(prune::for_ever(driver.clone()));
    let accept = async {
        loop {
            let (connection, driver) = (listener.accept().await, driver.clone());
            let service = service_fn(move |request| {
                let driver = driver.clone();
                async { Ok::<_, Infallible>(grpc::route(driver, request).await) }
            });
            match connection {
                Ok((connection, _)) => {
                    // Each task has a wait and a stream of statistics open.
                    let mut server = http2::Builder::new(TokioExecutor::new());
                    server.max_concurrent_streams(None);
                    tokio::spawn(server.serve_connection(TokioIo::new(connection), service));
                }
                Err(error) => {
                    warn(format_args!("cannot take Nomad's connection: {error}"));
                    tokio::time::sleep(agent::RETRY).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => Ok(()),
        () = driver.dismissed.notified() => Ok(()),
    }
}
