//! A real sshd on loopback, with keys, settings and a port of its own, in front of one vigil.

use std::fs;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use crate::common::*;

const SSHD: &str = "/usr/sbin/sshd";

/// The test accepts each connection and hands it to `sshd -i`, so that it can cut any of them.
#[derive(Default)]
struct Line {
    down: bool,
    sessions: Vec<(TcpStream, Child)>,
}

/// Two machines. Commands of `near` have `VIGIL_HOST` set to `far`, and `near` never gets a daemon.
pub struct Machines {
    pub near: Vigil,
    pub far: Vigil,
    pub url: String,
    line: Arc<Mutex<Line>>,
}

impl Machines {
    pub fn new() -> Self {
        assert!(fs::exists(SSHD).unwrap(), "these tests need {SSHD}; install openssh-server");
        if rustix::process::geteuid().is_root() {
            // Its service would make this directory, without which sshd does not start as root.
            fs::create_dir_all("/run/sshd").unwrap();
        }
        let (far, line) = (Vigil::new(), Arc::<Mutex<Line>>::default());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("ssh://{}", listener.local_addr().unwrap());
        configure(&far);
        let (config, shared) = (far.path("sshd_config"), Arc::downgrade(&line));
        thread::spawn(move || serve(&listener, &config, &shared));
        let ssh = format!("ssh -F {}", quoted(far.path("ssh_config")));
        let near = Vigil::new().with_env("VIGIL_HOST", &url).with_env("VIGIL_SSH", ssh);
        Self { near, far, url, line }
    }

    /// Breaks every connection, and each new one until [`Machines::mend`].
    pub fn cut(&self) {
        let mut line = self.line.lock().unwrap();
        line.down = true;
        for (stream, mut sshd) in line.sessions.drain(..) {
            stream.shutdown(Shutdown::Both).ok();
            sshd.wait().unwrap();
        }
    }

    pub fn mend(&self) {
        self.line.lock().unwrap().down = false;
    }

    /// How many times ssh has connected since the last cut.
    pub fn logins(&self) -> usize {
        self.line.lock().unwrap().sessions.len()
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        self.cut();
    }
}

fn serve(listener: &TcpListener, config: &std::path::Path, line: &Weak<Mutex<Line>>) {
    for stream in listener.incoming().flatten() {
        let Some(line) = line.upgrade() else { return };
        let mut line = line.lock().unwrap();
        if !line.down {
            let end = || OwnedFd::from(stream.try_clone().unwrap());
            let mut sshd = Command::new(SSHD);
            sshd.args(["-i", "-e", "-f"]).arg(config).env_clear().stdin(end()).stdout(end()).stderr(Stdio::null());
            line.sessions.push((stream, sshd.spawn().unwrap()));
        }
    }
}

fn configure(far: &Vigil) {
    for key in ["host_key", "user_key"] {
        far.program("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).finish().ok();
    }
    let (dir, binary) = (far.dir().display(), binary());
    let (home, root, bin) = (far.home.display(), far.root.display(), binary.parent().unwrap().display());
    let server = format!(
        r#"HostKey "{dir}/host_key"
        AuthorizedKeysFile "{dir}/user_key.pub"
        AuthenticationMethods publickey
        StrictModes no
        UsePAM no
        PermitUserRC no
        AcceptEnv *
        SetEnv "HOME={dir}" "PATH={bin}:/usr/bin:/bin" "VIGIL_HOME={home}" "VIGIL_CGROUP_ROOT={root}" SIDE=far
        "#
    );
    let client = format!(
        r#"IdentityFile "{dir}/user_key"
        IdentitiesOnly yes
        UserKnownHostsFile "{dir}/known_hosts"
        HostKeyAlias far
        BatchMode yes
        KexAlgorithms curve25519-sha256
        "#
    );
    let known = format!("far {}", fs::read_to_string(far.path("host_key.pub")).unwrap());
    for (name, text) in [("sshd_config", server), ("ssh_config", client), ("known_hosts", known)] {
        fs::write(far.path(name), text).unwrap();
    }
}
