//! Reads a masquerade config: one file, and the `ip-masq*` files beside it.

use std::{
    ffi::OsStr,
    fs::{self, OpenOptions},
    io::{ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

/// The largest config.
pub const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_FILES: usize = 64;

/// The folder whose entries make up the config at `path`, which may itself be that folder.
pub fn folder(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    if path.is_dir() { path } else { parent.unwrap_or(Path::new(".")) }
}

/// Names and contents, in order of name. None at all means that there is no config.
pub fn read(path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    let mut total = 0;
    for path in members(path)? {
        let Some(bytes) = read_one(&path).with_context(|| format!("cannot read {}", path.display()))? else {
            continue;
        };
        total += bytes.len();
        ensure!(total <= MAX_FILE_BYTES, "{}: the config is over the limit of 8 MiB", path.display());
        files.push((path.display().to_string(), bytes));
    }
    Ok(files)
}

fn members(path: &Path) -> Result<Vec<PathBuf>> {
    // A file of another name was chosen on purpose, and stands alone.
    if !path.is_dir() && !path.file_name().is_some_and(is_part) {
        return Ok(vec![path.into()]);
    }
    let folder = folder(path);
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    let mut paths: Vec<PathBuf> = entries
        .flatten()
        .filter(|entry| is_part(&entry.file_name()) || Some(&*entry.file_name()) == path.file_name())
        .map(|entry| entry.path())
        .filter(|path| !path.is_dir())
        .collect();
    ensure!(paths.len() <= MAX_FILES, "{} holds over {MAX_FILES} ip-masq* files", folder.display());
    paths.sort();
    Ok(paths)
}

/// Leaves out what editors and package managers put beside a file: it would bring old ranges back.
fn is_part(name: &OsStr) -> bool {
    const LEFTOVERS: [&str; 10] =
        ["~", ".bak", ".new", ".old", ".orig", ".swp", ".tmp", ".dpkg-old", ".dpkg-dist", ".rpmsave"];
    let name = name.to_string_lossy();
    name.starts_with("ip-masq") && !LEFTOVERS.iter().any(|ending| name.ends_with(ending))
}

fn read_one(path: &Path) -> Result<Option<Vec<u8>>> {
    // Opening a pipe would otherwise wait for a writer.
    let file = match OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    ensure!(file.metadata()?.is_file(), "it is not a regular file");
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}
