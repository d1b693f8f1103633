//! What a node's kernel holds, and the jobs that the agent's threads do on it. A power cut empties it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::{
    alias,
    attachment::{Attachment, Key},
    tombstones::Tombstone,
    wire::{Attached, Code},
};
use ipnet::IpNet;

use crate::attachments::{
    messages::{CheckOutcome, Probe, VethEvent, VethJob},
    recovery::FoundVeth,
};

/// Four blocks for three nodes, so that they often move.
pub const BLOCK_POOL: &str = "10.2.0.0/28";

pub struct Veth {
    pub index: u32,
    pub attachment: Attachment,
}

#[derive(Default)]
pub struct Kernel {
    pub veths: BTreeMap<Key, Veth>,
    /// The blocks that have routes.
    pub blocks: Vec<IpNet>,
    /// Whether they are in the export table too.
    pub exports_blocks: bool,
    /// The addresses that have conntrack entries from a pod that has gone.
    pub stale: BTreeSet<IpAddr>,
    /// These are files in a tmpfs, and so last as long as the kernel does.
    pub tombstones: Vec<Tombstone>,
    last_index: u32,
}

impl Kernel {
    /// With `fails`, a build is refused when it is half done. Deletions have [`Self::delete`].
    pub fn perform(&mut self, job: VethJob, fails: bool) -> Option<VethEvent> {
        Some(match job {
            VethJob::Probe { key, .. } => {
                let has_veth = self.veths.contains_key(&key);
                let tombstones = self.tombstones.iter().filter(|it| it.key == key).cloned().collect();
                self.tombstones.retain(|it| has_veth || it.key != key);
                VethEvent::Probed(key, Ok(Probe { has_veth, has_interface: Ok(has_veth), tombstones }))
            }
            VethJob::Build { attachment, resume, .. } => {
                let key = attachment.key.clone();
                if !resume {
                    self.create(attachment);
                }
                let built =
                    self.veths.get(&key).filter(|_| !fails).map(|veth| (result_of(&veth.attachment), veth.index));
                VethEvent::Built(key, built.ok_or_else(|| Code::KERNEL.because("refused")))
            }
            VethJob::Check(check) => {
                let in_sync = |veth: &Veth| CheckOutcome::InSync { index: veth.index, repaired: Vec::new() };
                let outcome = self.veths.get(&check.attachment.key).map_or(CheckOutcome::Gone, in_sync);
                VethEvent::Checked(check.attachment.key, outcome)
            }
            VethJob::ListTombstones if self.tombstones.is_empty() => return None,
            VethJob::ListTombstones => VethEvent::Tombstones(self.tombstones.clone()),
            VethJob::RemoveTombstone(tombstone) => {
                self.tombstones.retain(|it| *it != tombstone);
                return None;
            }
            VethJob::Delete(_) => unreachable!("deletions have threads of their own"),
        })
    }

    fn create(&mut self, attachment: Attachment) {
        let stale = attachment.addresses.iter().find(|address| self.stale.contains(address));
        assert_eq!(stale, None, "{attachment} got an address that has its last user's conntrack entries");
        self.last_index += 1;
        let earlier = self.veths.insert(attachment.key.clone(), Veth { index: self.last_index, attachment });
        assert!(earlier.is_none(), "a veth was made twice");
    }

    /// Returns the index that the veth had.
    pub fn delete(&mut self, key: &Key) -> Option<u32> {
        let veth = self.veths.remove(key)?;
        self.stale.extend(veth.attachment.addresses);
        Some(veth.index)
    }

    pub fn list(&self) -> Vec<FoundVeth> {
        let found = |Veth { attachment, .. }: &Veth| FoundVeth {
            name: attachment.key.host_interface(),
            alias: alias::encode(attachment),
            mtu: attachment.mtu,
            is_running: true,
        };
        self.veths.values().map(found).collect()
    }
}

fn result_of(Attachment { key, addresses, mtu, .. }: &Attachment) -> Attached {
    let (host_mac, pod_mac, gateways) = Default::default();
    Attached {
        addresses: addresses.clone(),
        host_interface: key.host_interface(),
        host_mac,
        pod_mac,
        mtu: *mtu,
        gateways,
    }
}
