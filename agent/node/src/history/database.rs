//! The SQLite file of assignments and periods. It is apart from the store, so that neither can hold up or damage the other.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use berth_proto::history::Records;
use ipnet::IpNet;
use jiff::Timestamp;
use rusqlite::{Connection, ErrorCode, OpenFlags, Params};

use super::{Period, assignments::Assignment, from_micros};

pub const FILE: &str = "addresses.db";
/// Kept in SQLite's `user_version`. It rises only for a change that an older reader would misread.
const FORMAT: u32 = 1;
/// Times are in microseconds since 1970. `horizon` is the latest end of an assignment that was deleted.
const SCHEMA: &str = "
    CREATE TABLE assignments (
        prefix TEXT NOT NULL, began INTEGER NOT NULL, ended INTEGER, began_earlier INTEGER NOT NULL,
        ended_later INTEGER NOT NULL, identity TEXT NOT NULL, PRIMARY KEY (prefix, began)
    ) WITHOUT ROWID;
    CREATE INDEX by_end ON assignments (ended);
    CREATE TABLE periods (
        records TEXT NOT NULL, began INTEGER NOT NULL, ended INTEGER NOT NULL, polled INTEGER NOT NULL,
        listed INTEGER NOT NULL, PRIMARY KEY (records, began)
    ) WITHOUT ROWID;
    CREATE TABLE node (name TEXT NOT NULL, horizon INTEGER NOT NULL);
    INSERT INTO node VALUES ('', 0);";

pub struct Database {
    connection: Connection,
    path: PathBuf,
}

pub fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

/// Keeps the file as `addresses.db.damaged`, in place of any earlier one.
pub fn move_aside(folder: &Path) -> Result<()> {
    ["-wal", "-shm"].into_iter().for_each(|suffix| _ = fs::remove_file(folder.join(format!("{FILE}{suffix}"))));
    Ok(fs::rename(folder.join(FILE), folder.join(format!("{FILE}.damaged")))?)
}

impl Database {
    /// Also returns whether it is new.
    pub fn open(folder: &Path, node: &str) -> Result<(Self, bool)> {
        let path = folder.join(FILE);
        let connection = Connection::open(&path)?;
        let is_new = format_of(&connection)? == 0;
        // A power cut may take the last changes, but it takes the end of their period with them.
        connection.execute_batch(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -64;
             PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 524288;",
        )?;
        if is_new {
            connection.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT;"))?;
        }
        connection.execute("UPDATE node SET name = ?", [node])?;
        Ok((Self { connection, path }, is_new))
    }

    /// All that is read from it shows one moment. None if nothing has been recorded.
    pub fn open_to_read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.try_exists()? {
            return Ok(None);
        }
        let connection = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.execute_batch("BEGIN")?;
        Ok((format_of(&connection)? > 0).then_some(Self { connection, path }))
    }

    /// Whether somebody has deleted the file.
    pub fn has_gone(&self) -> bool {
        !self.path.exists()
    }

    pub fn save<'a>(
        &mut self,
        assignments: impl Iterator<Item = &'a Assignment>,
        periods: impl Iterator<Item = (Records, Period)>,
    ) -> Result<()> {
        let transaction = self.connection.transaction()?;
        for it in assignments {
            let (from, until) = (it.from.as_microsecond(), it.until.map(Timestamp::as_microsecond));
            let row = (
                it.prefix.to_string(),
                from,
                until,
                it.began_earlier,
                it.ended_later,
                serde_json::to_string(&it.identity)?,
            );
            transaction.prepare_cached("REPLACE INTO assignments VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
        }
        for (records, Period { from, until, polled, listed }) in periods {
            let [from, until, polled, listed] = [from, until, polled, listed].map(Timestamp::as_microsecond);
            let row = (<&str>::from(records), from, until, polled, listed);
            transaction.prepare_cached("REPLACE INTO periods VALUES (?, ?, ?, ?, ?)")?.execute(row)?;
        }
        Ok(transaction.commit()?)
    }

    /// Deletes what ended before `oldest`, and then the oldest assignments until the file has at most `max_bytes`.
    pub fn trim(&mut self, oldest: Timestamp, max_bytes: u64) -> Result<()> {
        const SIZE: &str = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        const EXPIRED: &str = "SELECT max(ended) FROM assignments WHERE ended < ?";
        const FIRST: &str =
            "SELECT max(ended) FROM (SELECT ended FROM assignments WHERE ended NOTNULL ORDER BY 1 LIMIT 500)";
        self.connection.execute("DELETE FROM periods WHERE ended < ?", [oldest.as_microsecond()])?;
        if let Some(horizon) = self.number(EXPIRED, [oldest.as_microsecond()])? {
            self.delete_through(horizon)?;
        }
        while self.number(SIZE, [])?.is_some_and(|size| size.cast_unsigned() > max_bytes)
            && let Some(horizon) = self.number(FIRST, [])?
        {
            self.delete_through(horizon)?;
        }
        Ok(())
    }

    fn delete_through(&mut self, horizon: i64) -> Result<()> {
        let transaction = self.connection.transaction()?;
        transaction.execute("DELETE FROM assignments WHERE ended <= ?", [horizon])?;
        transaction.execute("UPDATE node SET horizon = max(horizon, ?)", [horizon])?;
        Ok(transaction.commit()?)
    }

    fn number(&self, select: &str, values: impl Params) -> Result<Option<i64>> {
        Ok(self.connection.prepare_cached(select)?.query_row(values, |row| row.get(0))?)
    }

    /// The node's name, and the time up to which assignments have been deleted.
    pub fn node(&self) -> Result<(String, Timestamp)> {
        Ok(self
            .connection
            .query_row("SELECT name, horizon FROM node", [], |row| Ok((row.get(0)?, from_micros(row.get(1)?))))?)
    }

    /// Oldest first.
    pub fn periods(&self, records: Records) -> Result<Vec<Period>> {
        let mut select =
            self.connection.prepare("SELECT began, ended, polled, listed FROM periods WHERE records = ? ORDER BY 1")?;
        let rows = select.query_map([<&str>::from(records)], |row| {
            let time = |column| row.get(column).map(from_micros);
            Ok(Period { from: time(0)?, until: time(1)?, polled: time(2)?, listed: time(3)? })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub fn still_open(&self) -> Result<Vec<Assignment>> {
        self.select("ended ISNULL", [])
    }

    /// Those of the address, and of each prefix that has it.
    pub fn assignments_of(&self, address: IpAddr) -> Result<Vec<Assignment>> {
        let prefixes = std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
        let each = prefixes.map(|prefix| self.select("prefix = ?", [prefix.to_string()]));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    fn select(&self, condition: &str, values: impl Params) -> Result<Vec<Assignment>> {
        let columns = "prefix, began, ended, began_earlier, ended_later, identity";
        let mut select =
            self.connection.prepare_cached(&format!("SELECT {columns} FROM assignments WHERE {condition}"))?;
        let rows = select.query_and_then(values, |row| {
            Ok(Assignment {
                prefix: row.get_ref(0)?.as_str()?.parse()?,
                from: from_micros(row.get(1)?),
                until: row.get::<_, Option<i64>>(2)?.map(from_micros),
                began_earlier: row.get(3)?,
                ended_later: row.get(4)?,
                identity: serde_json::from_str(row.get_ref(5)?.as_str()?)?,
            })
        })?;
        rows.collect()
    }
}

fn format_of(connection: &Connection) -> Result<u32> {
    let format = connection.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    ensure!(format <= FORMAT, "{FILE} has format {format}, and this release reads up to format {FORMAT}");
    Ok(format)
}
