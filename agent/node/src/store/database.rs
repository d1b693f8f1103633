//! The store is one SQLite table of JSON values.
//!
//! Releases add fields and kinds of row freely, as readers skip what they do not know and leave
//! it in place. [`FORMAT`] rises only for a change that an older reader would misread.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use berth_ipam::{Journal, Record, RecordId};
use rusqlite::{Connection, ErrorCode};
use serde::{Serialize, de::DeserializeOwned};

/// Kept in SQLite's `user_version`.
pub const FORMAT: u32 = 1;
const FILE: &str = "state.db";

pub struct Store {
    connection: Connection,
    path: PathBuf,
    must_reopen: bool,
    _lock: File,
}

pub struct Opened {
    pub store: Store,
    pub records: Vec<Record>,
    /// Says what was wrong and where the file went, if it was damaged.
    pub set_aside: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Damaged(String);

impl Store {
    pub fn open(folder: &Path) -> Result<Opened> {
        let cannot = || format!("cannot use the state folder {}", folder.display());
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot)?;
        let lock = File::open(folder).with_context(cannot)?;
        lock.try_lock().map_err(|_| anyhow!("another berth agent is using {}", folder.display()))?;

        let path = folder.join(FILE);
        let mut set_aside = None;
        let (connection, records) = match load(&path) {
            Err(error) if is_damage(&error) => {
                let kept = move_aside(&path).with_context(cannot)?;
                set_aside = Some(format!("the store was damaged ({error}) and is kept as {}", kept.display()));
                load(&path)
            }
            loaded => loaded,
        }
        .with_context(|| format!("cannot open the store {}", path.display()))?;
        // The log may be new, or hold what a crashed agent had not synced. A bad disk shows at the first write.
        _ = lock.sync_all();
        let store = Self { connection, path, must_reopen: false, _lock: lock };
        _ = store.syncer()();
        Ok(Opened { store, records, set_aside })
    }

    /// Writes the journal durably, all or nothing, and then clears it.
    pub fn commit(&mut self, journal: &mut Journal) -> Result<()> {
        if journal.0.is_empty() {
            return Ok(());
        }
        self.write(journal).and_then(|()| self.syncer()())
    }

    /// Makes all that was written before it is called durable. It may run on any thread.
    pub fn syncer(&self) -> impl FnOnce() -> Result<()> + Send + use<> {
        let path = self.path.clone();
        move || {
            let synced = File::open(sibling(&path, "-wal")).and_then(|log| log.sync_data());
            synced.map_err(|error| cannot_write(&path, &error.into()))
        }
    }

    /// As [`Self::commit`], but it outlasts only a crash of the agent until [`Self::syncer`] has run.
    pub fn write(&mut self, journal: &mut Journal) -> Result<()> {
        self.write_with_notes(journal, &[])
    }

    /// The same, with notes as JSON in the same transaction. A note that is stored already costs no write.
    pub(super) fn write_with_notes(&mut self, journal: &mut Journal, notes: &[(&str, String)]) -> Result<()> {
        let notes: Vec<_> = notes.iter().filter(|(name, json)| self.read_note(name).as_ref() != Some(json)).collect();
        if journal.0.is_empty() && notes.is_empty() {
            return Ok(());
        }
        let mut write = || -> Result<()> {
            if self.must_reopen {
                // Closed first, or the new connection would share its read-only mapping.
                self.connection = Connection::open_in_memory()?;
                self.connection = load(&self.path)?.0;
                self.must_reopen = false;
            }
            let transaction = self.connection.transaction()?;
            for (id, record) in &journal.0 {
                let (kind, key) = row_of(id);
                match record {
                    Some(record) => put(&transaction, kind, &key, &serde_json::to_string(record)?)?,
                    None => {
                        let delete = "DELETE FROM records WHERE kind = ? AND key = ?";
                        transaction.prepare_cached(delete)?.execute((kind, &key))?;
                    }
                }
            }
            notes.iter().try_for_each(|(name, json)| put(&transaction, "note", name, json))?;
            Ok(transaction.commit()?)
        };
        if let Err(error) = write() {
            // SQLite opens a file read-only if it must, and would not notice the disk's recovery.
            self.must_reopen |= self.connection.is_readonly("main").unwrap_or(false);
            return Err(cannot_write(&self.path, &error));
        }
        journal.0.clear();
        Ok(())
    }

    /// A value that the agent can learn again, so one that cannot be read counts as missing.
    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&self.read_note(name)?).ok()
    }

    fn read_note(&self, name: &str) -> Option<String> {
        let select = "SELECT value FROM records WHERE kind = 'note' AND key = ?";
        self.connection.query_row(select, [name], |row| row.get(0)).ok()
    }

    /// Writes one note durably.
    pub fn note<T: Serialize>(&self, name: &str, value: &T) -> Result<()> {
        let written = put(&self.connection, "note", name, &serde_json::to_string(value)?);
        written.map_err(|error| cannot_write(&self.path, &error)).and_then(|()| self.syncer()())
    }
}

fn cannot_write(path: &Path, error: &anyhow::Error) -> anyhow::Error {
    anyhow!("cannot write the store {}: {error}; check that its disk is writable and has room", path.display())
}

fn sibling(path: &Path, suffix: &str) -> PathBuf {
    [path.as_os_str(), suffix.as_ref()].join("".as_ref()).into()
}

fn put(connection: &Connection, kind: &str, key: &str, json: &str) -> Result<()> {
    let replace = "REPLACE INTO records VALUES (?, ?, ?)";
    connection.prepare_cached(replace)?.execute((kind, key, json))?;
    Ok(())
}

fn row_of(id: &RecordId) -> (&'static str, String) {
    match id {
        RecordId::Attachment(key) => ("attachment", key.to_string()),
        RecordId::Block(cidr) => ("block", cidr.to_string()),
        RecordId::Released(address) => ("released", address.to_string()),
    }
}

fn load(path: &Path) -> Result<(Connection, Vec<Record>)> {
    let connection = Connection::open(path)?;
    let format: i64 = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    if format > FORMAT.into() {
        bail!(
            "it has format {format}, and this release reads up to format {FORMAT}; run the release that wrote it, \
             or move the file away and berth will recover the live attachments from the kernel"
        );
    }
    // NORMAL leaves it to `Store::syncer` to sync the log, so that a veth can be built meanwhile.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256;")?;
    // A short log is soon overwritten in place, and such a write syncs faster than one that grows the file.
    connection.execute_batch("PRAGMA wal_autocheckpoint = 256;")?;
    if format <= 0 {
        connection.execute_batch(&format!(
            "BEGIN;
             CREATE TABLE IF NOT EXISTS records (
                 kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (kind, key)
             ) WITHOUT ROWID;
             PRAGMA user_version = {FORMAT};
             COMMIT;"
        ))?;
    }
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        bail!(Damaged(verdict));
    }
    let records = read_records(&connection).map_err(|error| Damaged(error.to_string()))?;
    Ok((connection, records))
}

fn read_records(connection: &Connection) -> Result<Vec<Record>> {
    let mut select =
        connection.prepare("SELECT value FROM records WHERE kind IN ('attachment', 'block', 'released')")?;
    select.query_map([], |row| row.get::<_, String>(0))?.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    error.is::<Damaged>() || matches!(code, Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

fn move_aside(path: &Path) -> Result<PathBuf> {
    let kept = path.with_added_extension(format!("damaged-{}", jiff::Timestamp::now().as_millisecond()));
    // The log goes first: left behind by a crash, it would be replayed into the new store.
    for suffix in ["-wal", "-shm", ""] {
        let [from, to] = [path, &kept].map(|path| sibling(path, suffix));
        if from.exists() {
            fs::rename(from, to)?;
        }
    }
    Ok(kept)
}

#[cfg(test)]
#[path = "tests.rs"]
mod tests;
