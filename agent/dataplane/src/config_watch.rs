//! Notices changes to the masquerade config's files.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_proto::config_files;
use notify::{
    Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher,
    event::{AccessKind, AccessMode, ModifyKind},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    /// A writer has a file open, so it may be half written.
    Writing,
    Done,
}

pub struct ConfigWatch {
    watcher: RecommendedWatcher,
    path: PathBuf,
    watched: BTreeSet<PathBuf>,
}

impl ConfigWatch {
    pub fn new(path: &Path, tell: impl Fn(Touch) + Send + 'static) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let target = path.canonicalize().unwrap_or_default();
        let names: BTreeSet<OsString> = path.iter().chain(&target).map(Into::into).collect();
        // A ConfigMap volume changes by swapping its `..data` link.
        let matters = move |path: &PathBuf| {
            path.file_name().is_none_or(|name| {
                names.contains(name)
                    || ["ip-masq", "..data"].iter().any(|start| name.to_string_lossy().starts_with(start))
            })
        };
        let handler = move |event: notify::Result<Event>| match event {
            Ok(event) if !event.need_rescan() && !event.paths.iter().any(&matters) => {}
            Ok(Event { kind: EventKind::Access(access), .. }) if access != AccessKind::Close(AccessMode::Write) => {}
            Ok(Event { kind: EventKind::Modify(ModifyKind::Data(_)), .. }) => tell(Touch::Writing),
            _ => tell(Touch::Done),
        };
        // Every open in a watched folder would otherwise wake the agent.
        let config = Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let watcher = RecommendedWatcher::new(handler, config).context("cannot watch files")?;
        Ok(Self { watcher, path, watched: BTreeSet::new() })
    }

    /// Call before each read: folders come and go, and links lead elsewhere.
    pub fn renew(&mut self) {
        let folder = config_files::folder(&self.path);
        let nearest = folder.ancestors().find(|folder| folder.is_dir());
        let target = self.path.canonicalize().ok();
        // The file itself too, since one that is bind-mounted raises no event in its folder.
        let paths =
            [nearest, nearest.and_then(Path::parent), target.as_deref().and_then(Path::parent), target.as_deref()];
        let wanted: BTreeSet<PathBuf> =
            paths.into_iter().flatten().filter_map(|path| path.canonicalize().ok()).collect();
        for stale in self.watched.difference(&wanted) {
            _ = self.watcher.unwatch(stale);
        }
        for path in &wanted {
            if let Err(error) = self.watcher.watch(path, RecursiveMode::NonRecursive) {
                tracing::debug!("cannot watch {}: {error}", path.display());
            }
        }
        self.watched = wanted;
    }
}
