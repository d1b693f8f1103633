//! Who had an address, and which pod a translated connection came from.
//!
//! One thread writes the folder, and nothing waits for it. `berth history` reads the files itself, so it also works
//! while the agent is away. Beside the records lie the *periods* in which they are complete. Any other time is a gap.

mod assignments;
mod database;
mod events;
mod flow_files;
mod flow_log;
mod flows;
mod lines;
mod query;
mod recorder;
#[cfg(test)]
mod tests;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use berth_proto::history::Window;
use jiff::Timestamp;
pub use query::answer;
pub(crate) use recorder::{Change, Handle, start};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub max_age: Duration,
    /// A quarter is for addresses, and the rest for flows.
    pub max_bytes: u64,
    pub logs_flows: bool,
}

/// A time in which the agent missed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Period {
    from: Timestamp,
    until: Timestamp,
    /// When the connections that send no event at their end were last looked for.
    polled: Timestamp,
    /// When every open connection last got a record.
    listed: Timestamp,
}

impl Period {
    fn at(time: Timestamp) -> Self {
        Self { from: time, until: time, polled: time, listed: time }
    }

    fn window(self) -> Window {
        Window { from: self.from, until: self.until }
    }
}

pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("history")
}

/// Whether a file of this name in the [`folder`] is berth's.
pub fn is_own_file(name: &str) -> bool {
    name.starts_with(database::FILE) || flow_files::start_of(name).is_some()
}

/// The files keep microseconds, so a time must not have more.
fn now() -> Timestamp {
    from_micros(Timestamp::now().as_microsecond())
}

fn from_micros(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}
