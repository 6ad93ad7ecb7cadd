//! What the keeper does for each request.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use super::Keeper;
use super::peers::{Call, PeerId, Peers};
use super::process::Process;
use super::room::Margin;
use super::run::Run;
use super::saved::Follower;
use super::terminal::Capture;
use crate::api::{Descriptor, Text};
use crate::crash::crash_point;
use crate::lifecycle::RunId;
use crate::protocol::channel::Frame;
use crate::protocol::keeper::{Descriptors, Notice, PROTOCOL, Phase, Program, Reply, Request, Streams, Welcome};

impl Keeper {
    /// Handles all that a connection has sent.
    pub(super) fn serve(&mut self, peer: PeerId) {
        self.peers.flush(peer);
        // A daemon can say `Hello` and be gone within one call.
        let before = (self.peers.daemon, self.peers.has_daemon());
        while let Some(frame) = self.peers.receive(peer) {
            self.handle(peer, frame);
        }
        if before != (self.peers.daemon, self.peers.has_daemon()) {
            self.revival.review(&mut self.peers);
        }
    }

    fn handle(&mut self, peer: PeerId, Frame { message, bytes, mut fds }: Frame<Request>) {
        let call = |call| Call { peer, call };
        match message {
            Request::StartDaemon { env } => {
                self.catch_up(peer);
                self.revival.request(peer, env, fds.pop(), &mut self.peers);
            }
            Request::Hello { protocol: _, env } => self.hello(peer, env, fds.pop()),
            Request::Ready => self.revival.ready(&mut self.peers),
            Request::Goodbye => self.revival.goodbye(),
            Request::Launch { run, program, streams, descriptors } => {
                self.launch(run, &program, &streams, descriptors.into_iter().zip(fds).collect());
            }
            Request::Hold { run, pid, streams, descriptors } => {
                self.hold(run, pid, &streams, descriptors.into_iter().zip(fds).collect());
            }
            Request::Release { run } => self.release(run),
            Request::Sync { call: number, run } => {
                self.call_run(run, call(number), |run, call, peers| run.sync(Some(call), peers));
            }
            Request::Await { call: number, run, stream, offset } => {
                self.call_run(run, call(number), |run, call, peers| {
                    run.follow(Follower { call, stream, offset }, peers)
                });
            }
            Request::Taken { run, stream, offset } => self.with_run(run, |run, peers| run.taken(stream, offset, peers)),
            Request::CloseOutput { run, stream } => self.with_run(run, |run, peers| run.close_output(stream, peers)),
            Request::Input { call: number, run, offset, close } => {
                self.call_run(run, call(number), |run, call, peers| run.write(call, bytes, offset, close, peers));
            }
            Request::Claim { call: number, run } => {
                self.call_run(run, call(number), |run, call, peers| peers.reply(call, Reply::Progress(run.promised())));
            }
            Request::Send { call: number, run } => {
                self.call_run(run, call(number), |run, call, peers| run.send(call, bytes, peers));
            }
            Request::AwaitReader { call: number, run, within } => {
                self.call_run(run, call(number), |run, call, peers| run.await_reader(call, within, peers));
            }
            Request::Attach { run, size, read_only, history } => {
                let socket = fds.pop().filter(|socket| !Margin::Viewer.excludes(socket));
                if let Some((run, socket)) = self.runs.get_mut(&run).zip(socket) {
                    run.attach(socket, size, read_only, history, &mut self.peers);
                }
            }
            Request::Capture { call: number, run, formatted, history } => {
                self.call_run(run, call(number), |run, call, peers| {
                    run.capture(Capture { call, formatted, history }, peers)
                });
            }
            Request::Upgrade { call: number } => self.begin_upgrade(call(number), fds.pop()),
            Request::Exit => self.exit(),
            Request::Unknown(message) => self.refuse_unknown(peer, &message),
        }
    }

    fn call_run(&mut self, id: RunId, call: Call, act: impl FnOnce(&mut Run, Call, &mut Peers)) {
        if !self.runs.contains_key(&id) {
            self.peers.reply(call, Reply::NotHeld);
        }
        self.with_run(id, |run, peers| act(run, call, peers));
    }

    /// Handles what earlier connections have sent, so that a dead daemon's requests come before its successor's.
    fn catch_up(&mut self, peer: PeerId) {
        self.peers.older_than(peer).into_iter().for_each(|earlier| self.serve(earlier));
    }

    fn hello(&mut self, peer: PeerId, env: BTreeMap<String, Text>, binary: Option<OwnedFd>) {
        self.catch_up(peer);
        if let Some(previous) = self.peers.daemon.replace(peer).filter(|previous| *previous != peer) {
            self.peers.close(previous);
        }
        self.revival.hello(peer, &self.peers, env, binary);
        crash_point!("keeper.hello.received");
        // All of this is queued at once, so no later notice can overtake it.
        for run in self.runs.values_mut() {
            run.forget_calls();
            run.brief(&mut self.peers);
        }
        crash_point!("keeper.hello.briefed");
        self.peers.tell_daemon(&Notice::Welcome(self.welcome()), Vec::new());
    }

    pub(super) fn welcome(&self) -> Welcome {
        Welcome {
            protocol: PROTOCOL,
            version: crate::VERSION.into(),
            pid: std::process::id(),
            cgroup_root: self.options.cgroup_root.clone().into(),
            supervised: self.options.supervised,
        }
    }

    fn launch(&mut self, id: RunId, program: &Program, streams: &Streams, mut descriptors: Descriptors) {
        if self.runs.contains_key(&id) {
            return;
        }
        crash_point!("keeper.launch.received");
        let crowded = self.make_room(&mut descriptors);
        let process = Process::launch(&self.poller, id, program, &mut descriptors);
        crash_point!("keeper.launch.cloned");
        if let Phase::Failed { failure } = &process.phase {
            descriptors.clear();
            self.peers.tell_daemon(&Notice::Failed { run: id, failure: failure.clone() }, Vec::new());
        }
        self.insert(id, process, streams, descriptors);
        if crowded {
            self.settle_launches(id);
        }
    }

    fn hold(&mut self, id: RunId, pid: Option<u32>, streams: &Streams, mut descriptors: Descriptors) {
        if self.runs.get(&id).is_some_and(|run| run.process.pidfd().is_some() || run.process.pid.is_some()) {
            return;
        }
        crash_point!("keeper.hold.received");
        self.make_room(&mut descriptors);
        let process = Process::hold(&self.poller, id, pid, descriptors.remove(&Descriptor::Pidfd).map(Into::into));
        match self.runs.get_mut(&id) {
            Some(run) if matches!(run.process.phase, Phase::Started) => run.process = process,
            Some(_) => {}
            None => self.insert(id, process, streams, descriptors),
        }
    }

    fn insert(&mut self, id: RunId, process: Process, streams: &Streams, descriptors: Descriptors) {
        let run = Run::new(&self.poller, &self.options.home, &self.log_room, id, process, streams, descriptors);
        self.runs.insert(id, self.pool.boxed(run));
    }

    fn release(&mut self, id: RunId) {
        let poller = self.poller.clone();
        self.with_run(id, |run, peers| run.release(&poller, peers));
    }

    fn exit(&mut self) {
        for id in self.runs.keys().copied().collect::<Vec<_>>() {
            self.release(id);
        }
        // The daemon may be gone by the time that this is read, and must not be taken for one that died.
        self.revival.goodbye();
        self.done = true;
    }

    /// A newer daemon may send a request that this keeper does not know. If that is a call, it still gets a reply.
    fn refuse_unknown(&mut self, peer: PeerId, message: &serde_json::Value) {
        let Some((name, fields)) = message.as_object().and_then(|message| message.iter().next()) else {
            return;
        };
        tracing::warn!(name, "ignored a request that this keeper does not know");
        if let Some(call) = fields["call"].as_u64() {
            let reason = format!("the keeper, version {}, cannot {name}; run `vigil daemon upgrade`", crate::VERSION);
            self.peers.reply(Call { peer, call }, Reply::Refused { reason });
        }
    }
}
