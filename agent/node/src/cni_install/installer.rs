//! Writes the plugin and the conflist wherever they differ from what they should be.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_proto::notice::Notice;

use super::{
    conflist::{Conflist, without_bom},
    files::{DRAFT, Identity, MAX_CONFIG_BYTES, has_plugin, holds_program, identity, read_config, replace},
    names::{CONFLIST, PLUGIN},
    others,
};

/// Where a conflist goes that no runtime can load. Runtimes ignore this name.
const REJECTED: &str = "04-berth.conflist.rejected";
/// How long an invalid conflist must stay unchanged before berth stops waiting for its writer to finish.
const WRITER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Installer {
    bin_dir: Option<PathBuf>,
    conf_dir: Option<PathBuf>,
    socket: PathBuf,
    /// The installed plugin's identity when it was last compared.
    verified: Option<Identity>,
    /// What takes the place of a conflist that stays invalid.
    last_valid: Option<Conflist>,
    invalid: Option<Invalid>,
}

/// A conflist that no runtime can load, perhaps because another program is still writing it.
struct Invalid {
    identity: Option<Identity>,
    since: Instant,
    notice: Notice,
}

fn parse(bytes: &[u8]) -> Result<Conflist, String> {
    if bytes.len() > MAX_CONFIG_BYTES { Err("it is over the limit of 1 MiB".into()) } else { Conflist::parse(bytes) }
}

impl Installer {
    pub fn new(bin_dir: Option<PathBuf>, conf_dir: Option<PathBuf>, socket: PathBuf) -> Self {
        Self { bin_dir, conf_dir, socket, verified: None, last_valid: None, invalid: None }
    }

    /// Returns the files that it had to write. The plugin goes first, as the configuration calls for it.
    pub fn ensure(&mut self) -> Result<Vec<PathBuf>> {
        let mut written = Vec::new();
        if let Some(path) = self.bin_dir.as_ref().map(|folder| folder.join(PLUGIN)) {
            written.extend(self.ensure_plugin(&path)?.then_some(path));
        }
        if let Some(path) = self.conf_dir.as_ref().map(|folder| folder.join(CONFLIST)) {
            written.extend(self.ensure_conflist(&path)?.then_some(path));
        }
        Ok(written)
    }

    fn ensure_plugin(&mut self, path: &Path) -> Result<bool> {
        let seen = identity(path);
        if seen.is_some() && seen == self.verified {
            return Ok(false);
        }
        let source = std::env::current_exe()?.with_file_name(PLUGIN);
        let bytes = fs::read(&source).with_context(|| format!("cannot read the plugin {}", source.display()))?;
        if holds_program(path, &bytes) {
            self.verified = seen;
            return Ok(false);
        }
        let is_written = replace(path, seen, &bytes, 0o755)?;
        self.verified = identity(path).filter(|_| is_written);
        Ok(is_written)
    }

    fn ensure_conflist(&mut self, path: &Path) -> Result<bool> {
        let (mut seen, invalid) = (identity(path), self.invalid.take());
        // Whoever adds credentials to the file may have narrowed its mode.
        let mode = fs::metadata(path).map_or(0o644, |file| file.mode() & 0o666 | 0o600);
        let bytes = match read_config(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => None,
            outcome => Some(outcome.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let (start, valid_bytes) = match bytes.as_deref().map(parse) {
            None => (Conflist::default(), None),
            Some(Ok(present)) => (present, bytes),
            Some(Err(why)) => {
                let since = invalid.filter(|it| it.identity == seen).map_or_else(Instant::now, |it| it.since);
                if since.elapsed() < WRITER_TIMEOUT {
                    let (path, seconds) = (path.display(), WRITER_TIMEOUT.as_secs());
                    let cause = format!("the runtime cannot load {path}: {why}");
                    let notice =
                        Notice::with_cure(cause, format!("correct it, or berth replaces it after {seconds} s"));
                    self.invalid = Some(Invalid { identity: seen, since, notice: notice.clone() });
                    ensure!(self.last_valid.is_some(), notice);
                    return Ok(false);
                }
                set_aside(path)?;
                seen = identity(path);
                (self.last_valid.clone().unwrap_or_default(), None)
            }
        };
        let socket = std::path::absolute(&self.socket)?;
        let wanted = start.clone().repaired(&socket.to_string_lossy(), |name| self.has_plugin(name));
        let content = match &valid_bytes {
            Some(bytes) if wanted == start => without_bom(bytes).to_vec(),
            _ => wanted.to_bytes(),
        };
        self.last_valid = Some(wanted);
        Ok(Some(&content) != valid_bytes.as_ref() && replace(path, seen, &content, mode)?)
    }

    fn has_plugin(&self, name: &str) -> Option<bool> {
        self.bin_dir.as_ref().map(|folder| has_plugin(folder, name))
    }

    /// The files that are there now, the configuration first. Fails if they serve an agent with another socket.
    pub fn installed(&self) -> Result<Vec<PathBuf>> {
        let in_conf_dir = |name| self.conf_dir.as_ref().map(|folder| folder.join(name));
        let conflist = in_conf_dir(CONFLIST);
        let content = conflist.iter().find_map(|path| parse(&read_config(path).ok()?).ok());
        if let Some((path, socket)) = conflist.as_ref().zip(content.as_ref().and_then(Conflist::socket)) {
            ensure!(
                Path::new(socket) == std::path::absolute(&self.socket)?,
                "{} and the plugin stay, because they serve the agent at {socket}; to remove them, give that path as \
                 --socket",
                path.display()
            );
        }
        let plugin = self.bin_dir.as_ref().map(|folder| folder.join(PLUGIN));
        let drafts = self.conf_dir.iter().chain(&self.bin_dir).map(|folder| folder.join(DRAFT));
        let mut files: Vec<_> = conflist.into_iter().chain(in_conf_dir(REJECTED)).chain(plugin).chain(drafts).collect();
        files.dedup();
        files.retain(|path| fs::symlink_metadata(path).is_ok());
        Ok(files)
    }

    /// Another network's configuration that the runtime would choose instead.
    pub fn other_network(&self) -> Option<Notice> {
        others::preferred(self.conf_dir.as_ref()?)
    }

    /// What an administrator should know of berth's conflist after [`Installer::ensure`].
    pub fn notices(&self) -> Vec<Notice> {
        let invalid = self.invalid.as_ref().map(|it| it.notice.clone());
        invalid.into_iter().chain(self.rejected()).chain(self.missing_plugins()).collect()
    }

    fn rejected(&self) -> Option<Notice> {
        let path = self.conf_dir.as_ref()?.join(REJECTED);
        let why = parse(&read_config(&path).ok()?).err().unwrap_or_else(|| "it was unfinished".into());
        Some(Notice::with_cure(
            format!("berth replaced a conflist that the runtime could not load ({why})"),
            format!("copy what you need from {} to {CONFLIST}, then delete the rejected file", path.display()),
        ))
    }

    fn missing_plugins(&self) -> Vec<Notice> {
        let (Some(folder), Some(list)) = (&self.bin_dir, &self.last_valid) else { return Vec::new() };
        let notice = |name| {
            let effect = match (list.chains(name), name) {
                (true, _) => {
                    format!("new pods fail unless the runtime finds that plugin elsewhere, because {CONFLIST} calls it")
                }
                (false, "portmap") => "pods' hostPorts do not work".into(),
                (false, _) => return None,
            };
            let cause = format!("{} has no {name}, so {effect}", folder.display());
            Some(Notice::with_cure(cause, "install the standard CNI plugins there"))
        };
        ["portmap", "bandwidth"].into_iter().filter(|name| !has_plugin(folder, name)).filter_map(notice).collect()
    }
}

/// Links rather than moves, so that the runtime never falls back to another plugin's file.
/// A writer that still has the file open finishes the copy.
fn set_aside(path: &Path) -> Result<()> {
    let aside = path.with_file_name(REJECTED);
    _ = fs::remove_file(&aside);
    fs::hard_link(path, &aside)
        .with_context(|| format!("cannot keep the invalid {} as {REJECTED}; correct or delete it", path.display()))
}
