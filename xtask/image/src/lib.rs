//! Writes container images as OCI archives, with no container engine. Equal inputs give equal bytes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

enum Entry {
    Folder,
    File { content: Vec<u8>, mode: u32 },
    Link(PathBuf),
}

/// An image of one layer.
pub struct Image {
    name: String,
    entrypoint: Vec<String>,
    entries: BTreeMap<PathBuf, Entry>,
}

impl Image {
    /// An empty image. `name` includes the tag.
    pub fn new(name: &str, entrypoint: &[&str]) -> Self {
        let entrypoint = entrypoint.iter().map(|word| word.to_string()).collect();
        Self { name: name.into(), entrypoint, entries: BTreeMap::new() }
    }

    fn add(&mut self, path: impl AsRef<Path>, entry: Entry) -> &mut Self {
        let path = path.as_ref().strip_prefix("/").unwrap_or(path.as_ref());
        for parent in path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            self.entries.entry(parent.into()).or_insert(Entry::Folder);
        }
        self.entries.insert(path.into(), entry);
        self
    }

    pub fn folder(&mut self, path: &str) -> &mut Self {
        self.add(path, Entry::Folder)
    }

    pub fn link(&mut self, path: &str, target: &str) -> &mut Self {
        self.add(path, Entry::Link(target.into()))
    }

    pub fn file(&mut self, path: &str, content: impl Into<Vec<u8>>) -> &mut Self {
        self.add(path, Entry::File { content: content.into(), mode: 0o644 })
    }

    /// Copies the program `source` to `path`, and its shared libraries to the paths that they have here.
    pub fn program(&mut self, path: &str, source: &Path) -> Result<&mut Self> {
        let libraries = libraries(source)?;
        let copies = libraries.iter().map(|library| (library.as_path(), library.as_path()));
        for (path, source) in copies.chain([(Path::new(path), source)]) {
            let content = fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
            self.add(path, Entry::File { content, mode: 0o755 });
        }
        Ok(self)
    }

    pub fn write(&self, archive: &Path) -> Result<()> {
        let mut layer = Builder::new(Vec::new());
        for (path, entry) in &self.entries {
            append(&mut layer, path, entry)?;
        }
        let mut layout = Self::new(&self.name, &[]);
        let layer = layout.blob("layer.v1.tar", layer.into_inner()?)?;
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": {"Env": ["PATH=/usr/sbin:/usr/bin"], "Entrypoint": self.entrypoint},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        });
        let config = layout.blob("config.v1+json", config.to_string().into())?;
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]});
        let mut manifest = layout.blob("manifest.v1+json", manifest.to_string().into())?;
        manifest["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": self.name});
        layout.file("index.json", json!({"schemaVersion": 2, "manifests": [manifest]}).to_string());
        layout.file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);

        let file = File::create(archive).with_context(|| format!("cannot create {}", archive.display()))?;
        let mut outer = Builder::new(file);
        for (path, entry) in &layout.entries {
            append(&mut outer, path, entry)?;
        }
        Ok(outer.finish()?)
    }

    /// Stores `content` under its digest and returns its descriptor.
    fn blob(&mut self, kind: &str, content: Vec<u8>) -> Result<Value> {
        let (digest, size) = (sha256(&content)?, content.len());
        self.file(&format!("blobs/sha256/{digest}"), content);
        let kind = format!("application/vnd.oci.image.{kind}");
        Ok(json!({"mediaType": kind, "digest": format!("sha256:{digest}"), "size": size}))
    }
}

/// The tests are built without optimisation, where the sha2 crate takes half a minute over a control plane's images.
fn sha256(content: &[u8]) -> Result<String> {
    let child = Command::new("sha256sum").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot run sha256sum; install coreutils")?;
    child.stdin.take().context("sha256sum has no input")?.write_all(content)?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "sha256sum failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).chars().take(64).collect())
}

fn append(archive: &mut Builder<impl Write>, path: &Path, entry: &Entry) -> Result<()> {
    let (kind, mode, content) = match entry {
        Entry::Folder => (EntryType::Directory, 0o755, &[][..]),
        Entry::File { content, mode } => (EntryType::Regular, *mode, &content[..]),
        Entry::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
    };
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(content.len() as u64);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    match entry {
        Entry::Link(target) => archive.append_link(&mut header, path, target)?,
        _ => archive.append_data(&mut header, path, content)?,
    }
    Ok(())
}

/// The loader and shared libraries of a program: none for a static one.
pub fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // ldd fails on a static program, and then lists nothing.
    let output = Command::new("ldd").arg(program).env_remove("LD_LIBRARY_PATH").output().context("cannot run ldd")?;
    let listing = String::from_utf8_lossy(&output.stdout);
    if let Some(line) = listing.lines().find(|line| line.contains("not found")) {
        bail!("{} lacks a library: {}", program.display(), line.trim());
    }
    Ok(listing.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect())
}

#[cfg(test)]
mod tests {
    use sha2::{Digest, Sha256};

    use super::*;

    #[test]
    fn an_archive_is_reproducible_and_names_each_blob_by_its_digest() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (first, second) = (folder.path().join("first"), folder.path().join("second"));
        Image::new("a:1", &["/a"]).file("/etc/a", "a").link("/a", "etc/a").write(&first)?;
        Image::new("a:1", &["/a"]).link("/a", "etc/a").file("/etc/a", "a").write(&second)?;
        assert_eq!(fs::read(&first)?, fs::read(&second)?);

        tar::Archive::new(File::open(first)?).unpack(folder.path())?;
        let blobs: Vec<_> = fs::read_dir(folder.path().join("blobs/sha256"))?.collect::<Result<_, _>>()?;
        assert_eq!(blobs.len(), 3, "a layer, a config and a manifest");
        for blob in blobs {
            assert_eq!(blob.file_name(), *format!("{:x}", Sha256::digest(fs::read(blob.path())?)));
        }
        Ok(())
    }
}
