//! What an agent pays for a short command of vigil's, from its spawn until it is reaped.

use std::io::{self, Write};
use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter};

use anyhow::{Context, Result, ensure};

use crate::common::{self, Value, json};
use crate::results::Results;
use crate::rig::{self, Rig, Samples};
use crate::supervisors::vigil::Vigil;

/// The variable that tells the agent how many samples to take.
const ROUNDS: &str = "VIGIL_BENCH_ROUNDS";

pub const TRUE: &str = "`true`";
pub const EXEC: &str = "`vigil exec -- true`";

/// `vigil exec` works only inside a run, so the timing is done there.
pub fn measure(rig: &Rig, results: &mut Results) -> Result<()> {
    let site = rig.site("commands")?;
    let vigil = Vigil::start(&site, "power")?;
    let mut run = Vigil::command(&site);
    run.args(["run", "--"]).arg(env::current_exe()?).args(["--inside", "commands"]);
    run.env(ROUNDS, rig.sizes.samples.to_string()).env("VIGIL_TEST_BINARY", common::binary());
    let times: Vec<(String, Samples)> = serde_json::from_str(&rig::output(&mut run)?)?;

    // Both of these succeed even when they reach no daemon.
    let listed = |path: &str| vigil.get(path).as_array().map(Vec::len).context("the answer is not a list");
    ensure!(listed("/v1/items?kind=tool")? * 2 >= rig.sizes.samples, "`vigil hook` did not record every call");
    ensure!(
        listed("/v1/runs?all=true&label=vigil.shell=1")? >= rig.sizes.samples,
        "`vigil-shell` ran commands plainly"
    );
    times.into_iter().for_each(|(name, times)| results.time(format!("commands/{name}"), times));
    Ok(())
}

/// Makes the command for the next sample.
type Line<'a> = Box<dyn FnMut() -> Result<Command> + 'a>;

/// The agent's part: it times the commands, and prints the samples as JSON.
pub fn play() -> Result<()> {
    let (vigil, plain, bash) = (common::binary(), rig::program("true")?, rig::program("bash")?);
    let shell = vigil.with_file_name("vigil-shell");
    let token = rig::output(Command::new(&vigil).args(["identify", &process::id().to_string()]))?;
    let probe = ["probe", &token];
    let mut events = hook_events();
    let mut hook = || {
        let (reader, mut writer) = io::pipe()?;
        writer.write_all(events.next().context("the events ended")?.to_string().as_bytes())?;
        let mut command = Command::new(&vigil);
        command.args(["hook", "claude"]).stdin(reader);
        Ok(command)
    };
    time(hook()?)?;
    let mut lines = [
        (TRUE, line(&plain, &[])),
        ("`bash -c true`", line(&bash, &["-c", "true"])),
        ("`vigil probe`", line(&vigil, &probe)),
        (EXEC, line(&vigil, &["exec", "--", "true"])),
        ("`vigil run -- true`", line(&vigil, &["run", "--no-parent", "--", "true"])),
        ("`vigil-shell -c true`", line(&shell, &["-c", "true"])),
        ("`vigil hook claude`", Box::new(hook)),
    ];
    let samples = rig::interleave(&mut lines, env::var(ROUNDS)?.parse()?, |(_, line)| time(line()?))?;
    let named: Vec<_> = lines.iter().map(|line| line.0).zip(samples).collect();
    Ok(serde_json::to_writer(io::stdout(), &named)?)
}

fn line<'a>(program: &'a Path, arguments: &'a [&str]) -> Line<'a> {
    Box::new(move || {
        let mut command = Command::new(program);
        command.args(arguments);
        Ok(command)
    })
}

/// What Claude Code sends in one turn: the prompt, and then the start and the end of each tool call.
fn hook_events() -> impl Iterator<Item = Value> {
    let prompt = json!({"session_id": "s", "prompt_id": "p", "hook_event_name": "UserPromptSubmit", "prompt": "build"});
    let call = |number: usize| {
        ["PreToolUse", "PostToolUse"].map(|event| {
            json!({
                "session_id": "s", "prompt_id": "p", "hook_event_name": event,
                "tool_name": "Bash", "tool_input": {"command": "true"}, "tool_use_id": format!("toolu_{number}"),
            })
        })
    };
    iter::once(prompt).chain((0..).flat_map(call))
}

fn time(mut command: Command) -> Result<Duration> {
    command.stdout(Stdio::null());
    rig::settle();
    let start = Instant::now();
    let (status, time) = (command.status()?, start.elapsed());
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(time)
}
