//! Running other programs, and saying so.

use std::env;
use std::ffi::{OsStr, c_int};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};

const RERUN: &str = "XTASK_IS_RERUN";

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Where builds go.
pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// In order, and without what is in a `target` folder.
pub fn files_below(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![root.to_owned()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(&folder).with_context(|| format!("cannot list {}", folder.display()))? {
            match entry?.path() {
                path if !path.is_dir() => files.push(path),
                path if !path.ends_with("target") => folders.push(path),
                _ => {}
            }
        }
    }
    files.sort();
    Ok(files)
}

pub fn say(what: impl Display) {
    eprintln!("==> {what}");
}

/// `cargo`, at the root of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    // Some build scripts watch the variables that `cargo run` set for xtask, and would rebuild
    // whenever a plain `cargo` and this one take turns.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

/// A command that runs as root, through sudo if need be. Add arguments to it, but no variables:
/// sudo drops them, so it gets `variables` and the caller's `BERTH_*` ones by way of `env`.
pub fn as_root(program: impl AsRef<OsStr>, variables: &[(&str, &OsStr)]) -> Command {
    let mut command = Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" });
    if command.get_program() == "sudo" {
        command.arg("env");
    }
    command.arg(format!("PATH={}", root_path()));
    let inherited = env::vars().filter(|(name, _)| name.starts_with("BERTH_") || name == "RUST_BACKTRACE");
    command.args(inherited.map(|(name, value)| format!("{name}={value}")));
    command.args(variables.iter().map(|(name, value)| format!("{name}={}", value.display())));
    command.arg(program);
    command
}

/// `PATH`, with the folders that only root has on it.
pub fn root_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// Whether this process was started by [`rerun_as_root`].
pub fn is_rerun() -> bool {
    env::var_os(RERUN).is_some()
}

/// Runs this command again as root. Installing and building come first, so that root owns nothing in the checkout.
pub fn rerun_as_root(variables: &[(&str, &OsStr)]) -> Result<()> {
    as_root(env::current_exe()?, &[variables, &[(RERUN, "1".as_ref())]].concat()).args(env::args_os().skip(1)).run()
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes Ctrl-C end the running child and fail every later one, so that destructors run.
pub fn outlive_interrupts() -> Result<()> {
    extern "C" fn note(_: c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
    unsafe { signal(Signal::SIGINT, SigHandler::Handler(note)) }?;
    Ok(())
}

/// Ways to run a command that turn its failure into an error that names it.
pub trait Run {
    /// Runs it on the caller's terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).collect();
        let line = words.join(" ".as_ref()).display().to_string();
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        self.stdin(Stdio::inherit()).stderr(Stdio::inherit());
        let output = self.output().with_context(|| format!("cannot start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }
}

/// Finds a program on `PATH`, or in the folders that only root has on it.
pub fn which(program: &str) -> Option<PathBuf> {
    env::split_paths(&root_path()).map(|folder| folder.join(program)).find(|file| file.is_file())
}

/// One field of `rustc -vV`, such as `host` or `release`.
pub fn rustc_info(field: &str) -> Result<String> {
    let info = Command::new("rustc").arg("-vV").read()?;
    let value = info.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` has no {field}"))?.to_owned())
}
