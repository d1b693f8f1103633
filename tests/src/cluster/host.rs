//! A lab node made into a machine of its own, which daemons may treat as theirs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::cgroup::{self, Cgroup};
use crate::lab::{Family, Node, spawn_tied, wait_some};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The kubelet exits unless it can give these settings these values. Hosts see plain files in their place.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Its own mount, process, host name, IPC and cgroup namespaces. `/run`, `/opt`, `/var/lib`, `/var/log`
/// and changes to `/etc` are private, and the machine's sysctls are read-only.
///
/// Drop its daemons first: a process namespace cannot end before they have been waited for.
pub struct Host {
    /// `unshare`, whose death kills the host's process 1 and so everything on the host.
    keeper: Child,
    init: u32,
    cgroup: Cgroup,
    node: Node,
}

impl Host {
    pub fn boot(name: &str, node: Node) -> Self {
        let cgroup = Cgroup::new(&node.dir.file_name().unwrap_or_default().to_string_lossy());
        let mut command = node.command("unshare");
        command.args(["--mount-proc", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child"]);
        // With SIGCHLD ignored, the kernel reaps the orphans that process 1 inherits.
        command.args(["env", "--ignore-signal=CHLD", "sleep", "infinity"]).stdin(Stdio::null());
        cgroup.join(&mut command);
        let keeper = spawn_tied(command);
        let init = wait_some("the host's first process", || {
            processes().find(|pid| {
                let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
                stat.contains("(sleep)") && stat.split(' ').nth(3) == Some(&keeper.id().to_string())
            })
        });
        let mut host = Self { keeper, init, cgroup, node };
        host.cgroup.make_room_for_pods();
        let (hierarchies, unified) = (cgroup::hierarchies(), cgroup::unified());
        host.inside(|| {
            mount_kernel_file_systems(&hierarchies, unified);
            mount_private_folders(&host.dir);
            identify(name, &host.node);
            // The kubelet needs shared mounts. These are new peer groups, so nothing reaches the machine.
            attach("", "/", "", MsFlags::MS_REC | MsFlags::MS_SHARED, "");
        });
        host
    }

    /// Runs `work` on a thread that sees the host's files, and whose children are the host's.
    /// That thread can start no other.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespaces = ["net", "uts", "ipc", "cgroup", "pid", "mnt"]
            .map(|kind| File::open(format!("/proc/{}/ns/{kind}", self.init)).expect("the host is up"));
        let enter = || {
            unshare(CloneFlags::CLONE_FS).expect("a thread can have its own root");
            namespaces.iter().for_each(|file| setns(file, CloneFlags::empty()).expect("root can enter a namespace"));
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A command with none of the caller's environment, to be started [`inside`](Self::inside) the host.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", PATH).env("HOME", "/run").stdin(Stdio::null());
        self.cgroup.join(&mut command);
        command
    }

    /// Starts a program with `arguments` split at white space. It logs to a file in the node's folder.
    pub fn daemon(&self, program: impl AsRef<Path>, arguments: &str) -> Daemon {
        let log = self.dir.join(program.as_ref().file_name().unwrap_or_default()).with_extension("log");
        let open = || File::options().create(true).append(true).open(&log).expect("the log is writable");
        let mut command = self.program(program.as_ref());
        command.args(arguments.split_whitespace()).stdout(open()).stderr(open());
        let log_start = fs::metadata(&log).map_or(0, |it| it.len() as usize);
        match self.inside(|| command.spawn()) {
            Ok(child) => Daemon { child, log, log_start },
            Err(error) => panic!("cannot start {}: {error}", program.as_ref().display()),
        }
    }

    /// Gives the host a `/lib/modules` if the machine has none. The runtime would make it on the machine's disk.
    pub(super) fn provide_modules_folder(&self) {
        if !Path::new("/lib/modules").exists() {
            let upper = self.dir.join("lib");
            fs::create_dir_all(upper.join("modules")).expect("the node's folder is writable");
            self.inside(|| overlay(Path::new("/lib"), &upper));
        }
    }

    /// Where the machine finds a path of the host.
    pub fn file(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    /// Replaces a file of the host atomically, making its folder if need be.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let (file, draft) = (self.file(path), self.file(&format!("{path}.draft")));
        fs::create_dir_all(file.parent().expect("a file is in a folder"))
            .and_then(|()| fs::write(&draft, content))
            .and_then(|()| fs::rename(&draft, &file))
            .unwrap_or_else(|error| panic!("cannot write the host's {path}: {error}"));
    }
}

impl Deref for Host {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
        self.cgroup.thaw();
    }
}

/// A program on a host. Dropping it kills it, and prints the end of its log if the test is failing.
pub struct Daemon {
    child: Child,
    log: PathBuf,
    /// Earlier daemons of the same program wrote what comes before this offset.
    log_start: usize,
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What has been logged since it started.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).expect("the log is readable")[self.log_start..]).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id().cast_signed()), signal).expect("a child can be signalled");
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if thread::panicking() {
            print_tail(&self.log, 10);
        }
    }
}

pub(super) fn print_tail(log: &Path, count: usize) {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().collect();
    eprintln!("--- the end of {}", log.display());
    lines[lines.len().saturating_sub(count)..].iter().for_each(|line| eprintln!("{line:.400}"));
}

/// The id of every process on the machine.
pub(super) fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

#[track_caller]
fn attach(source: impl AsRef<Path>, target: impl AsRef<Path>, kind: &str, flags: MsFlags, options: &str) {
    let (source, target) = (source.as_ref(), target.as_ref());
    if let Err(error) = mount(Some(source), target, Some(kind), flags, Some(options)) {
        panic!("cannot mount {kind} {} on {}: {error}", source.display(), target.display());
    }
}

#[track_caller]
fn fresh(kind: &str, target: impl AsRef<Path>, options: &str) {
    fs::create_dir_all(&target).expect("a mount point can be made");
    attach(kind, target, kind, MsFlags::empty(), options);
}

#[track_caller]
fn bind(source: impl AsRef<Path>, target: impl AsRef<Path>) {
    attach(source, target, "", MsFlags::MS_BIND, "");
}

#[track_caller]
fn make_read_only(target: &str) {
    attach("", target, "", MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY, "");
}

fn mount_kernel_file_systems(hierarchies: &[cgroup::Hierarchy], unified: bool) {
    // The copies of these mounts would keep other tests' network namespaces alive.
    while umount2("/run/netns", MntFlags::MNT_DETACH).is_ok() {}
    fresh("tmpfs", "/run", "mode=755");

    bind("/proc/sys", "/proc/sys");
    bind("/proc/sys/net", "/proc/sys/net");
    make_read_only("/proc/sys");
    for (index, (key, value)) in KUBELET_SYSCTLS.iter().enumerate() {
        let stand_in = format!("/run/sysctl{index}");
        fs::write(&stand_in, value).expect("/run is writable");
        bind(stand_in, format!("/proc/sys/{key}"));
    }

    // A sysfs shows the links of the namespace that mounted it, and a cgroup mount the groups.
    umount2("/sys", MntFlags::MNT_DETACH).expect("/sys is mounted");
    fresh("sysfs", "/sys", "");
    make_read_only("/sys");
    fresh("bpf", "/sys/fs/bpf", "");
    if !unified {
        fresh("tmpfs", cgroup::ROOT, "mode=755");
    }
    for cgroup::Hierarchy { mount_point, v1_options, .. } in hierarchies {
        let options = v1_options.as_deref().unwrap_or_default();
        fresh(if v1_options.is_some() { "cgroup" } else { "cgroup2" }, mount_point, options);
        // Controllers that share a hierarchy are also looked for under their own names.
        for controller in options.split(',').filter(|_| options.contains(',') && !options.contains('=')) {
            symlink(mount_point, Path::new(cgroup::ROOT).join(controller)).expect("the tmpfs is writable");
        }
    }
}

fn mount_private_folders(scratch: &Path) {
    let private = |name: &str| {
        let folder = scratch.join(name.trim_start_matches('/'));
        fs::create_dir_all(&folder).expect("the node's folder is writable");
        folder
    };
    for folder in ["/opt", "/var/lib", "/var/log"] {
        bind(private(folder), folder);
    }
    overlay(Path::new("/etc"), &scratch.join("etc"));
    // The machine's own network plugins are not the host's.
    fresh("tmpfs", "/etc/cni", "mode=755");
}

/// Keeps changes to `folder` in `upper`.
fn overlay(folder: &Path, upper: &Path) {
    let work = upper.with_extension("work");
    fs::create_dir_all(upper).and_then(|()| fs::create_dir_all(&work)).expect("the node's folder is writable");
    let [lower, upper, work] = [folder, upper, &work].map(Path::display);
    fresh("overlay", folder, &format!("lowerdir={lower},upperdir={upper},workdir={work}"));
}

fn identify(name: &str, node: &Node) {
    nix::unistd::sethostname(name).expect("root can name its own namespace");
    let files = [
        ("/etc/hosts", format!("127.0.0.1 localhost\n{} {name}\n", node.ip(Family::V4))),
        ("/etc/machine-id", format!("{:032x}\n", fastrand::u128(..))),
        ("/etc/resolv.conf", String::new()),
    ];
    for (path, content) in files {
        // It may be a link to a file that the machine shares.
        let _ = fs::remove_file(path);
        fs::write(path, content).expect("/etc is writable");
    }
}
