//! The real agent, as a child process in a node's namespace.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::scratch::unique_name;
use super::{Family, Netns, Node, Pod, Status, Traffic, binary, http, spawn_tied, wait_for, wait_some};

/// How to start an agent. Locations travel as `BERTH_*` variables, so a flag overrides them.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    netns: Netns,
    log: PathBuf,
    wrapper: Vec<String>,
    program: Option<PathBuf>,
    blocks: Vec<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
}

impl Launch {
    pub(super) fn new(node: &Node) -> Self {
        let locations = [
            ("BERTH_STATE_DIR", node.state_dir()),
            ("BERTH_SOCKET", node.socket()),
            ("BERTH_MASQ_CONFIG", node.config()),
            ("BERTH_BPFFS", node.bpffs()),
        ];
        Self {
            netns: node.netns.clone(),
            log: node.dir.join(format!("{}.log", unique_name())),
            wrapper: Vec::new(),
            program: None,
            blocks: Family::BOTH.map(|family| node.block(family).to_string()).into(),
            args: Vec::new(),
            env: locations.map(|(key, path)| (key.to_owned(), path.to_string_lossy().into_owned())).into(),
        }
    }

    /// Replaces the node's usual blocks.
    pub fn blocks(mut self, blocks: &[&str]) -> Self {
        self.blocks = blocks.iter().map(ToString::to_string).collect();
        self
    }

    pub fn masquerade_only(self) -> Self {
        self.blocks(&[]).args(["--masquerade-only"])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: ToString>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.to_string()));
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Starts the agent through a program that executes it, such as `setpriv` and its flags.
    pub fn through(mut self, wrapper: &[&str]) -> Self {
        self.wrapper = wrapper.iter().map(ToString::to_string).collect();
        self
    }

    /// Runs another build, such as the [`released`](super::released) one.
    pub fn program(self, berth: PathBuf) -> Self {
        Self { program: Some(berth), ..self }
    }

    /// Tells a standalone agent its own node's addresses, and another node's addresses and blocks.
    pub fn peered(self, own: &Node, peer: &Node) -> Self {
        let [v4, v6] = Family::BOTH;
        let addresses = Family::BOTH.map(|family| format!("--node-address={}", own.ip(family)));
        self.args(addresses).args([format!(
            "--peer={},{}={},{}",
            peer.ip(v4),
            peer.ip(v6),
            peer.block(v4),
            peer.block(v6)
        )])
    }

    /// The same, for nodes whose tunnel runs over `underlay`. For IPv6 they must have no other address.
    pub fn peered_over(self, underlay: Family, own: &Node, peer: &Node) -> Self {
        let [v4, v6] = Family::BOTH;
        if underlay == v4 {
            return self.peered(own, peer);
        }
        let peer = format!("--peer={}={},{}", peer.ip(v6), peer.block(v4), peer.block(v6));
        self.args([format!("--node-address={}", own.ip(v6)), peer])
    }

    /// Starts the agent and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Agent {
        let mut agent = self.spawn();
        agent.wait_ready();
        agent
    }

    /// Starts the agent without waiting.
    #[track_caller]
    pub fn spawn(self) -> Agent {
        Agent { child: self.child(), launch: self }
    }

    #[track_caller]
    fn child(&self) -> Child {
        let berth = self.program.clone().unwrap_or_else(|| binary("berth"));
        let mut words = self.wrapper.iter().map(Path::new).chain([berth.as_path()]);
        let mut command = self.netns.command(words.next().expect("at least the agent"));
        let log = || File::options().create(true).append(true).open(&self.log).expect("the log is writable");
        command.args(words).arg("agent").args(self.blocks.iter().flat_map(|block| ["--pod-cidr", block]));
        // A developer's own cluster must stay out of reach.
        command.args(&self.args).env_remove("KUBECONFIG").envs(&self.env);
        command.stdin(Stdio::null()).stdout(log()).stderr(log());
        spawn_tied(command)
    }
}

/// A running agent. Dropping it kills it, and prints its log if the test is failing.
pub struct Agent {
    child: Child,
    launch: Launch,
}

impl Agent {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Everything that it has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.launch.log).unwrap_or_default()).into_owned()
    }

    /// The status code and body of a GET on the agent's default HTTP address.
    pub fn get(&self, path: &str) -> io::Result<(u16, String)> {
        http(&self.launch.netns, 9742, "GET", path, None)
    }

    fn try_status(&self) -> io::Result<Status> {
        Ok(Status(serde_json::from_str(&self.get("/status")?.1)?))
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.try_status().expect("the agent serves /status")
    }

    /// Waits for a status that satisfies `wanted`, and returns it.
    #[track_caller]
    pub fn wait_status(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Status {
        wait_some(what, || self.try_status().ok().filter(&wanted))
    }

    /// Waits until one of the node's conditions has this status and reason.
    #[track_caller]
    pub fn wait_condition(&self, kind: &str, status: &str, reason: &str) -> Status {
        self.wait_status(&format!("{kind}={status} ({reason})"), |now| now.condition(kind) == (status, reason))
    }

    /// Waits until the fast path serves the pod, which is shortly after ADD.
    #[track_caller]
    pub fn wait_hooked(&self, pod: &Pod) {
        self.wait_status("the pod to be hooked", |status| status.attachment(pod)["fastPath"] == "Hooked");
    }

    /// Runs `work`, and returns its result with the pod's traffic meanwhile.
    #[track_caller]
    pub fn traffic_during<T>(&self, pod: &Pod, work: impl FnOnce() -> T) -> (T, Traffic) {
        let (before, result) = (self.status(), work());
        (result, Traffic::between(&before, &self.status(), pod))
    }

    /// A figure of `/proc/PID/status` in MiB, such as `VmRSS`.
    #[track_caller]
    pub fn memory_mib(&self, key: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).expect("the agent runs");
        let kib =
            status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse::<f64>().ok());
        kib.expect("the kernel reports that figure") / 1024.0
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        wait_for("the agent to be ready", || {
            if let Some(status) = self.exited() {
                panic!("the agent ended before it was ready: {status}");
            }
            matches!(self.get("/readyz"), Ok((200, _)))
        });
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child can be waited for")
    }

    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        wait_some("the agent to exit", || self.exited())
    }

    /// Sends a signal, unless the agent has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exited().is_none() {
            kill(Pid::from_raw(self.pid().cast_signed()), signal).expect("a child can be signalled");
        }
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait_exit()
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.child.wait().expect("a child can be waited for");
    }

    /// Terminates the agent if it still runs, and starts it as before without waiting.
    #[track_caller]
    pub fn respawn(&mut self) {
        self.terminate();
        self.child = self.launch.child();
    }

    /// Terminates the agent if it still runs, starts it as before and waits until it is ready.
    #[track_caller]
    pub fn restart(&mut self) {
        self.respawn();
        self.wait_ready();
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(80)..].join("\n");
            eprintln!("--- the end of the agent's log in {}\n{tail}", self.launch.netns.name());
        }
    }
}
