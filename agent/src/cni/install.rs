//! Puts the plugin and its network configuration on the host. A runtime never sees half a file.

use std::{
    fs::{self, File, OpenOptions},
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

/// Where runtimes look for network configurations unless they are told otherwise.
pub const USUAL_CONF_DIR: &str = "/etc/cni/net.d";
const PLUGIN: &str = "berth-cni";
/// Ahead of the usual plugins' files and behind Multus's: runtimes use the first by name.
const CONFLIST: &str = "04-berth.conflist";
const DRAFT: &str = ".berth-draft";

/// Whether a runtime takes a file of this name for a network configuration.
pub fn is_config(name: &str) -> bool {
    [".conf", ".conflist", ".json"].iter().any(|ending| name.ends_with(ending))
}

pub struct Installer {
    bin_dir: Option<PathBuf>,
    conf_dir: Option<PathBuf>,
    socket: PathBuf,
    /// The installed plugin's identity when it was last compared.
    verified: Option<[i64; 4]>,
}

impl Installer {
    pub fn new(bin_dir: Option<PathBuf>, conf_dir: Option<PathBuf>, socket: PathBuf) -> Self {
        Self { bin_dir, conf_dir, socket, verified: None }
    }

    /// Returns the files that it had to write. The plugin goes first, as the configuration calls for it.
    pub fn ensure(&mut self) -> Result<Vec<PathBuf>> {
        let mut written = Vec::new();
        if let Some(path) = self.bin_dir.as_ref().map(|folder| folder.join(PLUGIN))
            && (self.verified.is_none() || self.verified != identity(&path))
        {
            let source = std::env::current_exe()?.with_file_name(PLUGIN);
            let bytes = fs::read(&source).with_context(|| format!("cannot read the plugin {}", source.display()))?;
            written.extend(replace(&path, &bytes, 0o755)?.then(|| path.clone()));
            self.verified = identity(&path);
        }
        if let Some(path) = self.conf_dir.as_ref().map(|folder| folder.join(CONFLIST)) {
            written.extend(replace(&path, self.conflist()?.as_bytes(), 0o644)?.then_some(path));
        }
        Ok(written)
    }

    /// The files that are there now, the configuration first. Fails if they serve an agent with another socket.
    pub fn installed(&self) -> Result<Vec<PathBuf>> {
        let conflist = self.conf_dir.as_ref().map(|folder| folder.join(CONFLIST));
        let content = conflist.iter().find_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
        if let Some((path, socket)) =
            conflist.as_ref().zip(content.as_ref().and_then(|it| it["plugins"][0]["socket"].as_str()))
        {
            ensure!(
                Path::new(socket) == std::path::absolute(&self.socket)?,
                "{} and the plugin stay, because they serve the agent at {socket}; give that as --socket",
                path.display()
            );
        }
        let plugin = self.bin_dir.as_ref().map(|folder| folder.join(PLUGIN));
        let drafts = self.conf_dir.iter().chain(&self.bin_dir).map(|folder| folder.join(DRAFT));
        let mut files: Vec<_> = conflist.into_iter().chain(plugin).chain(drafts).collect();
        files.dedup();
        files.retain(|path| fs::symlink_metadata(path).is_ok());
        Ok(files)
    }

    fn conflist(&self) -> Result<String> {
        let capabilities = json!({"ips": true, "bandwidth": true, "io.kubernetes.cri.pod-annotations": true});
        let mut plugins = vec![
            json!({"type": PLUGIN, "socket": std::path::absolute(&self.socket)?.to_string_lossy(), "capabilities": capabilities}),
        ];
        for (name, capability) in [("portmap", "portMappings"), ("bandwidth", "bandwidth")] {
            if self.bin_dir.as_ref().is_some_and(|folder| folder.join(name).exists()) {
                plugins.push(json!({"type": name, "capabilities": {capability: true}}));
            }
        }
        // containerd 1.6 cannot delete a pod whose configuration says 1.1.0.
        Ok(format!("{:#}\n", json!({"cniVersion": "1.0.0", "name": "berth", "plugins": plugins})))
    }

    /// Another network's configuration that the runtime would choose instead.
    pub fn rival(&self) -> Option<String> {
        let folder = self.conf_dir.as_ref()?;
        let names = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        let first = names.filter(|name| is_config(name)).min().filter(|first| first.as_str() < CONFLIST)?;
        Some(format!(
            "the runtime uses {first} in {} before {CONFLIST}; remove it unless it calls berth",
            folder.display()
        ))
    }
}

fn identity(path: &Path) -> Option<[i64; 4]> {
    fs::metadata(path).ok().map(|file| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
}

/// Returns whether the file had to be written.
fn replace(path: &Path, bytes: &[u8], mode: u32) -> Result<bool> {
    let is_usable =
        |file: fs::Metadata| file.size() == bytes.len() as u64 && file.mode() & mode & 0o700 == mode & 0o700;
    if fs::metadata(path).is_ok_and(is_usable) && fs::read(path).is_ok_and(|present| present == bytes) {
        return Ok(false);
    }
    let write = || -> std::io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let draft = folder.join(DRAFT);
        _ = fs::remove_file(&draft);
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        // A program that is open for writing cannot be run.
        drop(file);
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    write().map(|()| true).with_context(|| format!("cannot install {}", path.display()))
}
