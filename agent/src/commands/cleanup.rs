//! `berth cleanup`.

use std::{
    fmt, fs,
    io::{self, Write},
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_ctl::{location::Location, table::harmless, terminal::confirm};
use berth_dataplane::{
    cleanup::{Cleaner, Thing},
    process,
};
use berth_node::{
    cni_install::{Installer, USUAL_CONF_DIR},
    history,
};
use berth_proto::tombstones::{Tombstone, Tombstones};

const SYSCTLS: &str = "Sysctls stay as they are until a reboot, since others may rely on them: forwarding, accept_ra, \
    proxy_ndp and proxy_delay, and be_liberal, ignore_invalid_rst and timeout_unacknowledged under \
    net.netfilter.nf_conntrack_tcp_.";

#[derive(Debug, clap::Args)]
#[command(after_help = "Stop the agent first. Pods that berth networks lose their network.
In a cluster, use `berth uninstall --node`, which runs this and also frees the node's blocks.

Examples:
  berth cleanup --dry-run
  berth cleanup --yes --cni-conf-dir /var/lib/rancher/k3s/agent/etc/cni/net.d")]
pub struct Args {
    /// Do not ask for confirmation.
    #[arg(short, long)]
    yes: bool,
    /// Show what would be removed, and remove nothing.
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    /// Where the agent installed the plugin.
    #[arg(long, env = "BERTH_CNI_BIN_DIR", value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where the agent installed the CNI network configuration (the conflist).
    #[arg(long, env = "BERTH_CNI_CONF_DIR", value_name = "DIR", default_value = USUAL_CONF_DIR)]
    cni_conf_dir: PathBuf,
    #[command(flatten)]
    location: Location,
}

enum Removal {
    Kernel(Box<Thing>),
    File(PathBuf),
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "berth cleanup must run as root");
    let Location { socket, state_dir, bpffs } = &args.location;
    // Held to the end, so that no agent starts meanwhile.
    let _claim = if args.dry_run { None } else { claim_node(socket)? };
    let mut cleaner = Cleaner::new(bpffs)?;

    // The runtime stops calling berth before anything else goes.
    let installer = Installer::new(Some(args.cni_bin_dir.clone()), Some(args.cni_conf_dir.clone()), socket.clone());
    let mut found = files(installer.installed());
    found.extend(cleaner.survey().into_iter().map(|thing| thing.map(|it| Removal::Kernel(it.into()))));
    let tombstones = Tombstones::beside(socket);
    found.extend(files(files_in(state_dir, is_stores)));
    let history_folder = history::folder(state_dir);
    found.extend(files(files_in(&history_folder, history::is_own_file)));
    found.extend(files(files_in(tombstones.folder(), is_tombstone)));
    let has_socket = fs::symlink_metadata(socket).is_ok_and(|file| file.file_type().is_socket());
    found.extend(has_socket.then(|| Ok(Removal::File(socket.clone()))));

    let mut failures = Vec::new();
    let steps: Vec<Removal> = found.into_iter().filter_map(|step| step.map_err(|it| failures.push(it)).ok()).collect();
    let mut out = io::stdout();
    if !steps.is_empty() {
        writeln!(out, "berth made these on this node:")?;
        steps.iter().try_for_each(|step| writeln!(out, "  {}", harmless(&step.to_string())))?;
        writeln!(out, "{SYSCTLS}")?;
    } else if failures.is_empty() {
        writeln!(out, "Nothing of berth's is on this node.")?;
    }
    if !args.dry_run {
        if !steps.is_empty() {
            let pods = steps
                .iter()
                .filter(|step| matches!(step, Removal::Kernel(thing) if matches!(**thing, Thing::Veth(..))))
                .count();
            confirm(args.yes, &format!("Remove them? Pods that would lose their network: {pods}."))?;
        }
        for step in &steps {
            let outcome = match step {
                Removal::Kernel(thing) => cleaner.remove(thing),
                Removal::File(path) => fs::remove_file(path).map_err(Into::into),
            };
            failures.extend(outcome.with_context(|| format!("cannot remove {step}")).err());
        }
        // The plugin may have left more since they were listed.
        files_in(tombstones.folder(), is_tombstone).into_iter().flatten().for_each(|late| _ = fs::remove_file(late));
        let run_dir = socket.parent().filter(|folder| folder.ends_with("berth"));
        for folder in [tombstones.folder(), &history_folder, state_dir].into_iter().chain(run_dir) {
            // It stays if it holds someone else's files, or is a mount point.
            _ = fs::remove_dir(folder);
        }
    }
    failures.iter().for_each(|error| eprintln!("{}", harmless(&format!("{error:#}"))));
    ensure!(failures.is_empty(), "the cleanup is not complete; fix the errors above, and run it again");
    if !args.dry_run && !steps.is_empty() {
        writeln!(out, "Removed.")?;
    }
    Ok(())
}

fn claim_node(socket: &Path) -> Result<Option<UnixListener>> {
    let way_out = "the agent would restore everything, so stop it first, or run `berth uninstall` for a whole cluster";
    ensure!(UnixStream::connect(socket).is_err(), "an agent is listening on {}; {way_out}", socket.display());
    process::claim_node().with_context(|| format!("cannot clean up while an agent runs; {way_out}"))
}

/// The store, SQLite's files beside it, and damaged stores that were set aside.
fn is_stores(name: &str) -> bool {
    name.strip_prefix("state.db")
        .is_some_and(|rest| ["", "-wal", "-shm", "-journal"].contains(&rest) || rest.starts_with(".damaged-"))
}

fn is_tombstone(name: &str) -> bool {
    Tombstone::parse(name).is_some()
}

fn files_in(folder: &Path, is_ours: impl Fn(&str) -> bool) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    let ours = entries.flatten().filter(|entry| entry.file_name().to_str().is_some_and(&is_ours));
    let mut paths: Vec<_> = ours.map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

fn files(paths: Result<Vec<PathBuf>>) -> Vec<Result<Removal>> {
    match paths {
        Ok(paths) => paths.into_iter().map(|path| Ok(Removal::File(path))).collect(),
        Err(error) => vec![Err(error)],
    }
}

impl fmt::Display for Removal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(thing) => thing.fmt(formatter),
            Self::File(path) => write!(formatter, "the file {}", path.display()),
        }
    }
}
