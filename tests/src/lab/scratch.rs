//! Unique names, temporary folders, and the removal of what killed runs left behind.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, process};

use nix::mount::{MntFlags, umount2};

const PREFIX: &str = "berth-lab-";
pub(super) const NETNS_DIR: &str = "/run/netns";

/// A name that no other live process uses.
pub(super) fn unique_name() -> String {
    static SWEEP: Once = Once::new();
    static NEXT: AtomicU32 = AtomicU32::new(0);
    SWEEP.call_once(|| {
        abandoned(Path::new(NETNS_DIR)).for_each(|path| remove_netns(&path));
        abandoned(&env::temp_dir()).for_each(|path| remove_folder(&path));
    });
    format!("{PREFIX}{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Entries named by a process that has gone, or by an earlier one that had this one's id.
pub(crate) fn abandoned(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let owner: u32 = name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()?;
        (owner == process::id() || !Path::new(&format!("/proc/{owner}")).exists()).then(|| entry.path())
    })
}

// Removal ignores errors: it runs during panics, races other sweeps, and is tried again by the next run.
pub(super) fn remove_netns(path: &Path) {
    let _ = umount2(path, MntFlags::MNT_DETACH);
    let _ = fs::remove_file(path);
}

fn remove_folder(path: &Path) {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    let points = mounts.lines().rev().filter_map(|line| line.split(' ').nth(1));
    for point in points.filter(|point| Path::new(point).starts_with(path)) {
        let _ = umount2(point, MntFlags::MNT_DETACH);
    }
    let _ = fs::remove_dir_all(path);
}

/// A temporary folder. Dropping it also unmounts whatever is mounted inside.
pub struct Scratch(PathBuf);

impl Scratch {
    #[expect(clippy::new_without_default, reason = "it changes the file system")]
    pub fn new() -> Self {
        let path = env::temp_dir().join(unique_name());
        fs::create_dir(&path).expect("the temporary folder is writable");
        Self(path)
    }
}

impl Deref for Scratch {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_folder(&self.0);
    }
}
