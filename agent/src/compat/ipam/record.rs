use std::{collections::BTreeMap, mem::take, net::IpAddr};

use berth_ipam::{self as today, RecordId, Usage};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::compat::{
    convert::{copy, maybe},
    model::attachment::Attachment,
};

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Record {
    Attachment(Attachment),
    Block {
        cidr: IpNet,
        order: u64,
        cursors: [u64; 2],
        #[serde(default)]
        pooled: bool,
        #[serde(default)]
        usage: Usage,
    },
    Released {
        address: IpAddr,
        order: u64,
    },
}

impl Record {
    pub fn id(&self) -> RecordId {
        today::Record::id(&copy(self))
    }
}

impl From<today::Record> for Record {
    fn from(record: today::Record) -> Self {
        match record {
            today::Record::Attachment(attachment) => Self::Attachment((*attachment).into()),
            today::Record::Block { cidr, order, cursors, pooled, usage } => {
                Self::Block { cidr, order, cursors, pooled, usage }
            }
            today::Record::Released { address, order } => Self::Released { address, order },
        }
    }
}

impl From<Record> for today::Record {
    fn from(record: Record) -> Self {
        match record {
            Record::Attachment(attachment) => Self::Attachment(Box::new(attachment.into())),
            Record::Block { cidr, order, cursors, pooled, usage } => {
                Self::Block { cidr, order, cursors, pooled, usage }
            }
            Record::Released { address, order } => Self::Released { address, order },
        }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default)]
pub struct Journal(pub BTreeMap<RecordId, Option<Record>>);

impl Journal {
    pub fn put(&mut self, record: Record) {
        self.0.insert(record.id(), Some(record));
    }

    pub fn delete(&mut self, id: RecordId) {
        self.0.insert(id, None);
    }

    pub(super) fn absorb(&mut self, journal: today::Journal) {
        self.0.extend(journal.0.into_iter().map(|(id, record)| (id, maybe(record))));
    }

    /// Hands the entries to `work`, and takes back those that it leaves.
    pub(in crate::compat) fn lend<T>(&mut self, work: impl FnOnce(&mut today::Journal) -> T) -> T {
        let mut lent = today::Journal(take(&mut self.0).into_iter().map(|(id, record)| (id, maybe(record))).collect());
        let outcome = work(&mut lent);
        self.absorb(lent);
        outcome
    }
}
