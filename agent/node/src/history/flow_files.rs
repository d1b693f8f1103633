//! The flow log on the disk: files of fixed-size records, which are only appended to and deleted whole.
//!
//! An index on ports would write a page for each connection. Reading every record is fast enough without one.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use berth_dataplane::conntrack::translated::Connection;
use berth_proto::history::{Endpoint, Window};
use jiff::{SignedDuration, Timestamp};
use strum::FromRepr;

use super::from_micros;

/// Names the format too, so that no release reads records of another.
const PREFIX: &str = "flows-1-";
/// The log is trimmed in this many steps.
const FILES: u32 = 16;
const SIZE: usize = 72;
// Where the fields lie. An endpoint is an IPv6 or IPv4-mapped address and a port. Numbers are big-endian.
const KIND: usize = 0;
const PROTOCOL: usize = 1;
const TRANSLATED: usize = 2;
const SOURCE: usize = 20;
const DESTINATION: usize = 38;
const ID: usize = 56;
const TIME: usize = 60;
const LAG: usize = 68;

/// Zero is none, since a power cut can leave zeros in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum Kind {
    Started = 1,
    Ended,
    /// It was in conntrack's table.
    Listed,
    /// The same, for one that may send no event at its end.
    ListedSilent,
    /// A silent one has left the table, between two looks at it.
    Vanished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: Kind,
    pub connection: Connection,
    /// Events are read in batches, so one happened at some time within this.
    pub when: Window,
}

type Bytes = [u8; SIZE];

fn field<const N: usize>(bytes: &Bytes, at: usize) -> [u8; N] {
    bytes[at..].first_chunk().copied().unwrap_or([0; N])
}

fn mapped(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Record {
    fn encode(&self) -> Bytes {
        let (Connection { id, protocol, source, translated, destination }, mut bytes) = (self.connection, [0; SIZE]);
        let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
        for (at, end) in [(TRANSLATED, translated), (SOURCE, source), (DESTINATION, destination)] {
            put(at, &mapped(end.ip()));
            put(at + 16, &end.port().to_be_bytes());
        }
        let lag = self.when.until.duration_since(self.when.from).as_micros().max(0).cast_unsigned().div_ceil(1000);
        put(KIND, &[self.kind as u8]);
        put(PROTOCOL, &[protocol]);
        put(ID, &id.to_be_bytes());
        put(TIME, &self.when.until.as_microsecond().to_be_bytes());
        put(LAG, &u32::try_from(lag).unwrap_or(u32::MAX).to_be_bytes());
        bytes
    }

    fn decode(bytes: &Bytes) -> Option<Self> {
        let [translated, source, destination] = [TRANSLATED, SOURCE, DESTINATION].map(|at| {
            let address = Ipv6Addr::from(field::<16>(bytes, at)).to_canonical();
            SocketAddr::new(address, u16::from_be_bytes(field(bytes, at + 16)))
        });
        let (id, protocol) = (u32::from_be_bytes(field(bytes, ID)), bytes[PROTOCOL]);
        let until = from_micros(i64::from_be_bytes(field(bytes, TIME)));
        let from = until.checked_sub(SignedDuration::from_millis(u32::from_be_bytes(field(bytes, LAG)).into())).ok()?;
        let connection = Connection { id, protocol, source, translated, destination };
        Some(Self { kind: Kind::from_repr(bytes[KIND])?, connection, when: Window { from, until } })
    }
}

/// When the file of this name was begun, if it is one of the log's.
pub fn start_of(name: &str) -> Option<Timestamp> {
    Timestamp::from_microsecond(name.strip_prefix(PREFIX)?.parse().ok()?).ok()
}

/// Oldest first.
fn list(folder: &Path) -> io::Result<Vec<(Timestamp, PathBuf)>> {
    let named = |entry: fs::DirEntry| Some((start_of(entry.file_name().to_str()?)?, entry.path()));
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(named).collect();
    files.sort();
    Ok(files)
}

/// Deletes the oldest files until `is_enough` accepts the size of the rest, and the time of the oldest one's last write.
/// Returns when that one was begun.
pub fn trim(folder: &Path, is_enough: impl Fn(u64, Timestamp) -> bool) -> io::Result<Option<Timestamp>> {
    let files = list(folder)?.into_iter().map(|(start, path)| Ok((path.metadata()?, start, path)));
    let files = files.collect::<io::Result<Vec<_>>>()?;
    let mut bytes = files.iter().map(|(file, ..)| file.len()).sum();
    for (file, start, path) in files {
        if is_enough(bytes, file.modified()?.try_into().unwrap_or(Timestamp::MIN)) {
            return Ok(Some(start));
        }
        fs::remove_file(path)?;
        bytes -= file.len();
    }
    Ok(None)
}

/// The files as they were at one moment, whatever the agent deletes later.
pub struct Reader {
    files: Vec<File>,
    /// No record is missing from then on. None without files.
    pub oldest: Option<Timestamp>,
}

impl Reader {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut reader = Self { files: Vec::new(), oldest: None };
        for (start, path) in list(folder)?.into_iter().rev() {
            match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                file => reader.files.insert(0, file?),
            }
            reader.oldest = Some(start);
        }
        Ok(reader)
    }

    /// Visits the records that were translated to `about`. Returns whether any has its address, with whichever port.
    pub fn scan(self, about: Endpoint, mut visit: impl FnMut(Record)) -> io::Result<bool> {
        const CHUNK: usize = 2048 * SIZE;
        let (address, port) = (mapped(about.address), about.port.map(u16::to_be_bytes));
        let (mut buffer, mut has_address) = (Vec::with_capacity(CHUNK), false);
        for file in self.files {
            while (&file).take(CHUNK as u64).read_to_end(&mut buffer)? > 0 {
                for bytes in buffer.as_chunks().0.iter().filter(|bytes| field(bytes, TRANSLATED) == address) {
                    has_address = true;
                    if port.is_none_or(|port| field(bytes, TRANSLATED + 16) == port) {
                        Record::decode(bytes).into_iter().for_each(&mut visit);
                    }
                }
                // The rest of a record that is being written would be read as the start of one.
                let is_at_end = buffer.len() < CHUNK;
                buffer.clear();
                if is_at_end {
                    break;
                }
            }
        }
        Ok(has_address)
    }
}

/// After an error its file may end in half a record, so it must be replaced by a new one.
pub struct Writer {
    file: File,
    path: PathBuf,
    start: Timestamp,
    bytes: u64,
    is_synced: bool,
}

impl Writer {
    pub fn create(folder: &Path, start: Timestamp) -> io::Result<Self> {
        // The names must keep their order if the clock is set back.
        let after_last = list(folder)?.last().map_or(0, |(last, _)| last.as_microsecond() + 1);
        let path = folder.join(format!("{PREFIX}{}", start.as_microsecond().max(after_last)));
        let file = File::create_new(&path)?;
        File::open(folder)?.sync_all()?;
        Ok(Self { file, path, start, bytes: 0, is_synced: true })
    }

    /// Returns how many bytes that was.
    pub fn append(&mut self, records: &[Record]) -> io::Result<u64> {
        let bytes: Vec<Bytes> = records.iter().map(Record::encode).collect();
        self.file.write_all(bytes.as_flattened())?;
        let written = size_of_val(&*bytes) as u64;
        (self.bytes, self.is_synced) = (self.bytes + written, self.is_synced && written == 0);
        Ok(written)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        // Fails if somebody has deleted it.
        self.path.metadata()?;
        if std::mem::replace(&mut self.is_synced, true) { Ok(()) } else { self.file.sync_data() }
    }

    /// Whether it has its share of a log with these limits.
    pub fn is_full(&self, max_bytes: u64, max_age: Duration, now: Timestamp) -> bool {
        self.bytes >= max_bytes / u64::from(FILES) || now.duration_since(self.start).unsigned_abs() >= max_age / FILES
    }
}
