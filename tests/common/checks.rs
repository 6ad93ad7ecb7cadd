//! Steps and assertions that tests of several topics share.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Fields, Job, Process, Run, Vigil, cgroup, until};

/// Calls `act` with 0 to `count`, on threads that all begin at once.
pub fn race<T: Send>(count: usize, act: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let line = Barrier::new(count);
    let runner = |index| {
        line.wait();
        act(index)
    };
    thread::scope(|scope| {
        let runners: Vec<_> = (0..count).map(|index| scope.spawn(move || runner(index))).collect();
        runners.into_iter().map(|runner| runner.join().unwrap()).collect()
    })
}

/// Asserts that each event's `seq` is one more than the last.
#[track_caller]
pub fn assert_gapless(events: &[Value]) {
    assert!(!events.is_empty());
    for pair in events.windows(2) {
        assert_eq!(pair[0].number("seq") + 1, pair[1].number("seq"), "{} is followed by {}", pair[0], pair[1]);
    }
}

/// The time from one timestamp field to another, which must not be earlier.
#[track_caller]
pub fn between(from: (&Value, &str), to: (&Value, &str)) -> Duration {
    to.0.time(to.1).duration_since(from.0.time(from.1)).try_into().expect("time ran backwards")
}

/// How long an ended run lasted.
#[track_caller]
pub fn lasted(run: &Value) -> Duration {
    between((run, "started_at"), (run, "ended_at"))
}

impl Vigil {
    /// A sleeping process that vigil did not launch.
    pub fn bystander(&self) -> Job {
        self.program("sleep").arg("3600").job()
    }

    /// Records `process` as a run called `name`.
    #[track_caller]
    pub fn track(&self, process: &Process, name: &str) -> Value {
        self.json(&["track", "--pid", &process.pid.to_string(), "--name", name])
    }

    /// A detached run that ignores TERM by the time this returns.
    #[track_caller]
    pub fn stubborn(&self, options: &[&str]) -> Value {
        let ready = self.gate();
        let run = self.detach(options, &format!("trap '' TERM; {}; exec sleep 3600", ready.say("ready")));
        ready.hear();
        run
    }

    /// Opens an item in `run`.
    #[track_caller]
    pub fn open_item(&self, run: &str, body: Value) -> Value {
        self.post(&format!("/v1/runs/{run}/items"), body).expect(201)
    }

    /// The item as it is now.
    #[track_caller]
    pub fn item(&self, item: &Value) -> Value {
        self.get(&format!("/v1/items/{}", item.id())).expect(200)
    }

    /// The state that each of these items is in now.
    #[track_caller]
    pub fn item_states(&self, items: &[&Value]) -> Vec<String> {
        items.iter().map(|item| self.item(item).text("state").to_owned()).collect()
    }

    /// Lets `span` pass on the daemon's own clock, by waiting for another run's time-out. Afterwards
    /// every deadline that was due sooner has been acted on.
    #[track_caller]
    pub fn let_pass(&self, span: &str) {
        let clock = self.launch(json!({"command": ["sleep", "3600"], "timeout": span}));
        self.await_event("run.stopped", clock.id());
        self.request("DELETE", &format!("/v1/runs/{}", clock.id())).send().expect(200);
    }

    /// Waits until no run's cgroup is left.
    #[track_caller]
    pub fn await_no_run_cgroups(&self) {
        until("every run's cgroup to be removed", || cgroup::children(self.root.join("agents")).is_empty());
    }
}
