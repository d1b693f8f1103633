//! Throwaway network namespaces.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use super::scratch::{NETNS_DIR, remove_netns, unique_name};
use super::{Mac, Run};

/// A named network namespace with loopback up. It is deleted when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Netns(Arc<Name>);

#[derive(Debug)]
struct Name(String);

impl Name {
    fn path(&self) -> PathBuf {
        Path::new(NETNS_DIR).join(&self.0)
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        remove_netns(&self.path());
    }
}

/// Returns the thread to its namespace, also on a panic.
struct Home(File);

impl Drop for Home {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).expect("a thread can return to its namespace");
    }
}

impl Netns {
    #[expect(clippy::new_without_default, reason = "it changes the machine")]
    pub fn new() -> Self {
        // `ip` races with itself when it first mounts the folder.
        static ADDING: Mutex<()> = Mutex::new(());
        assert!(nix::unistd::geteuid().is_root(), "network namespaces need root; `cargo xtask test` uses sudo");
        let netns = Self(Arc::new(Name(unique_name())));
        {
            let _turn = ADDING.lock().unwrap_or_else(PoisonError::into_inner);
            Command::new("ip").args(["netns", "add", netns.name()]).run();
        }
        netns.ip_batch("link set lo up");
        netns
    }

    pub fn name(&self) -> &str {
        &self.0.0
    }

    pub fn path(&self) -> PathBuf {
        self.0.path()
    }

    /// Deletes the namespace now, as a reboot would. It ends once its sockets and processes have.
    pub fn delete(&self) {
        remove_netns(&self.path());
    }

    #[track_caller]
    fn open(&self) -> File {
        File::open(self.path()).expect("the namespace exists")
    }

    /// Runs `work` on this thread inside the namespace. Sockets, threads and children made there stay there.
    #[track_caller]
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let _home = Home(File::open("/proc/thread-self/ns/net").expect("/proc is mounted"));
        setns(self.open(), CloneFlags::CLONE_NEWNET).expect("root can enter a namespace");
        work()
    }

    /// Runs `work` on a new thread inside the namespace.
    pub fn spawn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
        self.enter(|| thread::spawn(work))
    }

    /// A command that will run inside the namespace. Its `/sys` is still the machine's.
    #[track_caller]
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let netns = self.open();
        let mut command = Command::new(program);
        // SAFETY: the hook makes one async-signal-safe system call.
        unsafe { command.pre_exec(move || Ok(setns(&netns, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs a shell script that must succeed in every line, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.command("sh").args(["-ec", script]).run()
    }

    /// Runs a shell script and says whether it succeeded.
    #[track_caller]
    pub fn succeeds(&self, script: &str) -> bool {
        self.command("sh").args(["-ec", script]).attempt(b"").status.success()
    }

    /// Runs a shell script that prints JSON, such as `ip -j route`.
    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.sh(script)).expect("the command prints JSON")
    }

    /// Runs `ip` commands, one a line, in one process. IPv6 addresses skip DAD, so that they can be bound at once.
    #[track_caller]
    pub fn ip_batch(&self, commands: &str) {
        let is_ipv6 = |line: &str| line.trim_start().starts_with("address add ") && line.contains(':');
        let line = |line| format!("{line}{}\n", if is_ipv6(line) { " nodad" } else { "" });
        self.command("ip").args(["-batch", "-"]).feed(&commands.lines().map(line).collect::<String>());
    }

    /// Runs an nftables script as one transaction, and returns its output.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        self.command("nft").args(["-f", "-"]).feed(&format!("{script}\n"))
    }

    /// The Ethernet address of an interface.
    #[track_caller]
    pub fn mac(&self, interface: &str) -> Mac {
        let link = self.json(&format!("ip -j link show dev {interface}"));
        let bytes =
            link[0]["address"].as_str().unwrap_or_default().split(':').flat_map(|byte| u8::from_str_radix(byte, 16));
        bytes.collect::<Vec<_>>().try_into().expect("an Ethernet interface")
    }

    /// Reads a sysctl by its path under `/proc/sys/net`, such as `ipv4/ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, key: &str) -> String {
        match self.enter(|| fs::read_to_string(format!("/proc/sys/net/{key}"))) {
            Ok(value) => value.trim().to_owned(),
            Err(error) => panic!("cannot read the sysctl net/{key}: {error}"),
        }
    }

    /// Writes a sysctl by its path under `/proc/sys/net`.
    #[track_caller]
    pub fn set_sysctl(&self, key: &str, value: &str) {
        if let Err(error) = self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value)) {
            panic!("cannot set the sysctl net/{key} to {value}: {error}");
        }
    }
}
