//! A control group for each host, which the host sees as its root. Works on cgroup v1 and v2.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use std::thread::sleep;
use std::time::Duration;

use crate::lab::abandoned;

pub const ROOT: &str = "/sys/fs/cgroup";

/// One of the machine's hierarchies.
pub struct Hierarchy {
    /// Where it is mounted, here and on hosts.
    pub mount_point: PathBuf,
    /// The options that mount it again; `None` for v2.
    pub v1_options: Option<String>,
    /// The group below which hosts go.
    parent: PathBuf,
}

/// Whether the machine has cgroup v2 alone.
pub fn unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

pub fn hierarchies() -> Vec<Hierarchy> {
    if unified() {
        // A v2 group with processes, such as the caller's, cannot hand controllers down. The root can.
        return vec![Hierarchy { mount_point: ROOT.into(), v1_options: None, parent: ROOT.into() }];
    }
    let own = fs::read_to_string("/proc/self/cgroup").expect("/proc is mounted");
    let parse = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (folder, v1_options) = match controllers.strip_prefix("name=") {
            _ if controllers.is_empty() => ("unified", None),
            Some(name) => (name, Some(format!("none,{controllers}"))),
            None => (controllers, Some(controllers.to_owned())),
        };
        let mount_point = Path::new(ROOT).join(folder);
        // Below the caller's own group, so that the caller's limits still hold.
        let parent = mount_point.join(group.trim_start_matches('/'));
        parent.exists().then_some(Hierarchy { mount_point, v1_options, parent })
    };
    own.lines().filter_map(parse).collect()
}

/// A host's group in every hierarchy. Dropping it removes them and the groups below.
pub struct Cgroup {
    groups: Vec<PathBuf>,
    /// Where the host's daemons go.
    leaves: Vec<PathBuf>,
}

impl Cgroup {
    /// `name` must be one of the lab's, so that a later run can tell when its owner has gone.
    pub fn new(name: &str) -> Self {
        static SWEEP: Once = Once::new();
        let parents: Vec<_> = hierarchies().into_iter().map(|hierarchy| hierarchy.parent).collect();
        SWEEP.call_once(|| parents.iter().flat_map(|parent| abandoned(parent)).for_each(|group| remove(&group)));
        let groups: Vec<_> = parents.iter().map(|parent| parent.join(name)).collect();
        let cgroup = Self { leaves: groups.clone(), groups };
        for (parent, group) in parents.iter().zip(&cgroup.groups) {
            fs::create_dir(group).unwrap_or_else(|error| panic!("cannot create {}: {error}", group.display()));
            if unified() {
                delegate(parent);
            } else if parent.join("cpuset.cpus").exists() {
                // A v1 cpuset starts empty, and then takes no process.
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    write(&group.join(file), &fs::read_to_string(parent.join(file)).expect("a cpuset can be read"));
                }
            }
        }
        cgroup
    }

    /// On v2, moves the host's first process into a leaf, so that the kubelet's groups get controllers.
    pub fn make_room_for_pods(&mut self) {
        if unified() {
            let (group, leaf) = (&self.groups[0], self.groups[0].join("system"));
            fs::create_dir(&leaf).expect("a group can be made in our own");
            let members = fs::read_to_string(group.join("cgroup.procs")).expect("a group lists its processes");
            members.lines().for_each(|pid| write(&leaf.join("cgroup.procs"), pid));
            delegate(group);
            self.leaves = vec![leaf];
        }
    }

    /// Has the command's process join the groups before it executes.
    pub fn join(&self, command: &mut Command) {
        let open = |leaf: &PathBuf| File::options().write(true).open(leaf.join("cgroup.procs"));
        let files: Vec<_> = self.leaves.iter().map(open).collect::<Result<_, _>>().expect("our groups are writable");
        // SAFETY: the hook only writes to open files, which is async-signal-safe.
        unsafe { command.pre_exec(move || files.iter().try_for_each(|mut file| file.write_all(b"0"))) };
    }

    /// A process that runc had frozen on v1 does not die until it is thawed.
    pub fn thaw(&self) {
        for group in self.groups.iter().flat_map(|group| deepest_first(group)) {
            let _ = File::options().write(true).open(group.join("freezer.state")).map(|mut f| f.write_all(b"THAWED"));
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.groups.iter().for_each(|group| remove(group));
    }
}

fn write(file: &Path, text: &str) {
    fs::write(file, text).unwrap_or_else(|error| panic!("cannot write {text:?} to {}: {error}", file.display()));
}

/// Makes a v2 group's controllers available to the groups below it.
fn delegate(group: &Path) {
    let controllers = fs::read_to_string(group.join("cgroup.controllers")).expect("a v2 group lists its controllers");
    for controller in controllers.split_whitespace() {
        write(&group.join("cgroup.subtree_control"), &format!("+{controller}"));
    }
}

fn deepest_first(group: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(group).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| deepest_first(&child.path())).chain([group.to_owned()]).collect()
}

/// Gives dying processes ten seconds to leave. What is left then is the next run's to sweep.
fn remove(group: &Path) {
    for _ in 0..200 {
        let mut outcomes = deepest_first(group).into_iter().map(fs::remove_dir);
        if !outcomes.any(|outcome| outcome.is_err_and(|error| error.kind() == ErrorKind::ResourceBusy)) {
            return;
        }
        sleep(Duration::from_millis(50));
    }
}
