//! The durable form of the ledger. New fields need a default, as stores outlive releases.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::attachment::{Attachment, Key};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Whether a block gives out addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Usage {
    #[default]
    Open,
    /// It counts for no capacity, and serves only a pod that would otherwise go without.
    Draining,
    /// It is no longer this node's.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub enum Record {
    Attachment(Box<Attachment>),
    /// `order` rises with each block that the node gets. The cursors count from the start of each band.
    Block {
        cidr: IpNet,
        order: u64,
        cursors: [u64; 2],
        #[serde(default)]
        pooled: bool,
        #[serde(default)]
        usage: Usage,
    },
    /// `order` rises with each release.
    Released {
        address: IpAddr,
        order: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordId {
    Attachment(Key),
    Block(IpNet),
    Released(IpAddr),
}

impl Record {
    pub fn id(&self) -> RecordId {
        match self {
            Self::Attachment(attachment) => RecordId::Attachment(attachment.key.clone()),
            Self::Block { cidr, .. } => RecordId::Block(*cidr),
            Self::Released { address, .. } => RecordId::Released(*address),
        }
    }
}

/// Records to write, or to delete where None. Later changes replace earlier ones.
#[derive(Debug, Default)]
pub struct Journal(pub BTreeMap<RecordId, Option<Record>>);

impl Journal {
    pub fn put(&mut self, record: Record) {
        self.0.insert(record.id(), Some(record));
    }

    pub fn delete(&mut self, id: RecordId) {
        self.0.insert(id, None);
    }
}
