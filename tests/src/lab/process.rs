//! Finding and running programs.

use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};
use std::{env, io, thread};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// One of berth's binaries, from `$BERTH_BIN_DIR` or else `target/dist`.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let dist = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/dist");
    let path = env::var_os("BERTH_BIN_DIR").map_or_else(dist, PathBuf::from).join(name);
    match path.canonicalize() {
        Ok(path) => path,
        Err(error) => panic!("{}: {error}; run `cargo xtask dist` or set BERTH_BIN_DIR", path.display()),
    }
}

/// A binary of the last release, or its `berth.yaml`.
#[track_caller]
pub fn released(name: &str) -> PathBuf {
    Path::new(&env::var_os("BERTH_RELEASED_DIR").expect("BERTH_RELEASED_DIR is set, as `cargo xtask test` does"))
        .join(name)
}

/// Runs commands to their end.
pub trait Run {
    /// Feeds the command `input` and returns what came of it, be it a failure.
    fn attempt(&mut self, input: &[u8]) -> Output;

    /// Feeds the command `input` and returns its standard output. Panics if it fails.
    fn feed(&mut self, input: &str) -> String;

    /// Returns the command's standard output. Panics if it fails.
    #[track_caller]
    fn run(&mut self) -> String {
        self.feed("")
    }
}

impl Run for Command {
    #[track_caller]
    fn attempt(&mut self, input: &[u8]) -> Output {
        start_with_input(self, input).wait_with_output().expect("a child can be waited for")
    }

    #[track_caller]
    fn feed(&mut self, input: &str) -> String {
        let output = self.attempt(input.as_bytes());
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{self:?} failed ({}): {errors}", output.status);
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

/// Starts `command` with piped output and `input` as the whole of its standard input.
#[track_caller]
pub(super) fn start_with_input(command: &mut Command, input: &[u8]) -> Child {
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let fits_the_pipe = input.len() <= libc::PIPE_BUF;
    let input = input.to_vec();
    let mut write = move || match stdin.write_all(&input) {
        // A program may refuse its input before the end.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => panic!("cannot write to a child: {error}"),
        _ => {}
    };
    if fits_the_pipe {
        write();
    } else {
        thread::spawn(write);
    }
    child
}

/// Starts a long-running program that the kernel ends if this process is killed.
#[track_caller]
pub fn spawn_tied(mut command: Command) -> Child {
    type Request = (Command, Sender<io::Result<Child>>);
    // The signal follows the parent thread, so one that never ends starts them all.
    static PARENT: LazyLock<Sender<Request>> = LazyLock::new(|| {
        let (requests, queue) = channel::<Request>();
        thread::spawn(move || queue.into_iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn()))));
        requests
    });
    // SAFETY: the hook makes one async-signal-safe system call.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    let shown = format!("{command:?}");
    let (reply, answer) = channel();
    PARENT.send((command, reply)).expect("the parent thread never ends");
    match answer.recv().expect("the parent thread answers") {
        Ok(child) => child,
        Err(error) => panic!("cannot start {shown}: {error}"),
    }
}
