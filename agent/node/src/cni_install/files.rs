//! Reads and writes in folders that other programs use too. A runtime never sees half a file of berth's.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result};

pub const DRAFT: &str = ".berth-draft";
pub const MAX_CONFIG_BYTES: usize = 1 << 20;
const MAX_LINKS: usize = 8;

/// Changes whenever the file is written or replaced.
pub type Identity = [i64; 4];

pub fn identity(path: &Path) -> Option<Identity> {
    fs::metadata(path).ok().map(|file| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
}

/// Stops one byte after the limit, and does not wait on a pipe.
pub fn read_config(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, Vec::new());
    file.take(MAX_CONFIG_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Whether the runtime will find this plugin. The agent's container sees only the folder, so a link that leads
/// out of it counts: k3s links every plugin to one program elsewhere.
pub fn has_plugin(folder: &Path, name: &str) -> bool {
    let mut path = folder.join(name);
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) if folder.join(&target).parent() == Some(folder) => path = folder.join(target),
            Ok(_) => return true,
            Err(_) => return path.is_file(),
        }
    }
    false
}

pub fn holds_program(path: &Path, bytes: &[u8]) -> bool {
    let is_usable = |file: fs::Metadata| file.size() == bytes.len() as u64 && file.mode() & 0o700 == 0o700;
    fs::metadata(path).is_ok_and(is_usable) && fs::read(path).is_ok_and(|present| present == bytes)
}

/// Replaces the file that `seen` identifies. Returns false, and leaves it, if another program has written it since.
pub fn replace(path: &Path, seen: Option<Identity>, bytes: &[u8], mode: u32) -> Result<bool> {
    let write = || -> io::Result<bool> {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let draft = folder.join(DRAFT);
        _ = fs::remove_file(&draft);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        // A program that is open for writing cannot be run.
        drop(file);
        // Writers share no lock, so look again after the slow part.
        if identity(path) != seen {
            return fs::remove_file(&draft).map(|()| false);
        }
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all().map(|()| true)
    };
    write().with_context(|| format!("cannot install {}", path.display()))
}
