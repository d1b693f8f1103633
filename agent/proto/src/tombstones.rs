//! Deletions that found no agent. The plugin writes them beside the socket, and the agent obeys them.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::attachment::{Attachment, Key};

/// All that it says is in its name, `CONTAINER+IFNAME+ATTEMPT`, so it appears whole and needs no disk block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tombstone {
    pub key: Key,
    /// Empty for a DEL. An ADD that gave up names itself, so as to undo nothing else.
    pub attempt: String,
}

impl Tombstone {
    /// None unless `name` is that of a tombstone's file.
    pub fn parse(name: &str) -> Option<Self> {
        let (container_id, rest) = name.split_once('+')?;
        let (ifname, attempt) = rest.rsplit_once('+')?;
        let key = Key { container_id: container_id.into(), ifname: ifname.into() };
        Some(Self { key, attempt: attempt.into() })
    }

    pub fn covers(&self, attachment: &Attachment) -> bool {
        self.key == attachment.key && (self.attempt.is_empty() || self.attempt == attachment.sandbox.attempt)
    }
}

pub struct Tombstones(PathBuf);

impl Tombstones {
    pub fn beside(socket: &Path) -> Self {
        Self(socket.with_file_name("tombstones"))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    fn path(&self, Tombstone { key, attempt }: &Tombstone) -> PathBuf {
        self.0.join(format!("{}+{}+{attempt}", key.container_id, key.ifname))
    }

    pub fn leave(&self, tombstone: &Tombstone) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        fs::write(self.path(tombstone), "")
    }

    pub fn list(&self) -> Vec<Tombstone> {
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| Tombstone::parse(entry.file_name().to_str()?))
            .collect()
    }

    pub fn remove(&self, tombstone: &Tombstone) -> io::Result<()> {
        fs::remove_file(self.path(tombstone))
    }
}
