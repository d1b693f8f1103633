use std::path::Path;

use anyhow::Result;
use berth_node::store as today;
pub use berth_node::store::FORMAT;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    convert::each,
    ipam::{Journal, Record},
};

#[deprecated = "kept only for older programs"]
pub struct Store {
    today: today::Store,
}

#[deprecated = "kept only for older programs"]
pub struct Opened {
    pub store: Store,
    pub records: Vec<Record>,
    pub set_aside: Option<String>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Opened> {
        let today::Opened { store, records, set_aside } = today::Store::open(folder)?;
        Ok(Opened { store: Self { today: store }, records: each(records), set_aside })
    }

    pub fn commit(&mut self, journal: &mut Journal) -> Result<()> {
        journal.lend(|journal| self.today.commit(journal))
    }

    pub fn write(&mut self, journal: &mut Journal) -> Result<()> {
        journal.lend(|journal| self.today.write(journal))
    }

    forward! { &self fn syncer() -> impl FnOnce() -> Result<()> + Send + use<>; }

    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.today.recall(name)
    }

    pub fn note<T: Serialize + DeserializeOwned + PartialEq>(&self, name: &str, value: &T) -> Result<()> {
        if self.recall::<T>(name).as_ref() == Some(value) { Ok(()) } else { self.today.note(name, value) }
    }
}

pub mod tombstones {
    use std::{io, path::Path};

    use berth_proto::{attachment::Key, tombstones as today};

    use crate::compat::{
        convert::{copy, each, maybe},
        model::attachment::Attachment,
    };

    old_struct! {
        #[derive(Clone, Debug, PartialEq, Eq)]
        Tombstone = today::Tombstone { key: Key, attempt: String }
    }

    impl Tombstone {
        pub fn parse(name: &str) -> Option<Self> {
            maybe(today::Tombstone::parse(name))
        }

        pub fn covers(&self, attachment: &Attachment) -> bool {
            today::Tombstone::covers(&copy(self), &copy(attachment))
        }
    }

    #[deprecated = "kept only for older programs"]
    pub struct Tombstones {
        today: today::Tombstones,
    }

    impl Tombstones {
        pub fn beside(socket: &Path) -> Self {
            Self { today: today::Tombstones::beside(socket) }
        }

        forward! { &self fn folder() -> &Path; }

        pub fn leave(&self, tombstone: &Tombstone) -> io::Result<()> {
            self.today.leave(&copy(tombstone))
        }

        pub fn list(&self) -> Vec<Tombstone> {
            each(self.today.list())
        }

        pub fn remove(&self, tombstone: &Tombstone) -> io::Result<()> {
            self.today.remove(&copy(tombstone))
        }
    }
}
