//! The addresses that the node's pods have now, and the changes that are not on the disk yet. Pure.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
};

use berth_proto::{
    attachment::{Attachment, Key},
    history::{Entry, Identity, Window},
};
use ipnet::IpNet;
use jiff::Timestamp;

/// A Pod is seen shortly before its ADD, so its owner need not be kept for long.
const OWNERS_KEPT: usize = 1024;

/// One address or prefix of one attachment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub prefix: IpNet,
    pub identity: Identity,
    pub from: Timestamp,
    pub until: Option<Timestamp>,
    pub began_earlier: bool,
    pub ended_later: bool,
}

impl Assignment {
    pub fn entry(&self, address: IpAddr) -> Entry {
        let Self { identity, from, until, began_earlier, ended_later, .. } = self.clone();
        Entry { identity, address, from, until, began_by: None, began_earlier, ended_later, translation: None }
    }

    fn window(&self) -> Window {
        Window { from: self.from, until: self.until.unwrap_or(Timestamp::MAX) }
    }
}

#[derive(Default)]
pub struct Assignments {
    node: String,
    open: BTreeMap<Key, Vec<Assignment>>,
    /// Those of `open` that have changed.
    changed: BTreeSet<Key>,
    /// Those that have ended, until they are saved.
    ended: Vec<Assignment>,
    /// Those that have ended, until the flow log has read all that their pods began.
    recent: Vec<Assignment>,
    /// By the pod's UID, oldest first.
    owners: VecDeque<(String, String)>,
}

impl Assignments {
    pub fn new(node: String) -> Self {
        Self { node, ..Self::default() }
    }

    /// Returns the assignments that are new. `began_earlier` is for an attachment that the agent found at its start.
    pub fn attach(&mut self, attachment: &Attachment, from: Timestamp, began_earlier: bool) -> &[Assignment] {
        let Attachment { key, addresses, claimed, sandbox, .. } = attachment;
        if self.open.contains_key(key) {
            return &[];
        }
        let uid = sandbox.pod.as_ref().map(|pod| pod.uid.clone()).filter(|uid| !uid.is_empty());
        let identity = Identity {
            pod: sandbox.pod.as_ref().map(ToString::to_string),
            owner: self.owners.iter().find(|(known, _)| Some(known) == uid.as_ref()).map(|(_, owner)| owner.clone()),
            uid,
            container_id: Some(key.container_id.clone()),
            node: Some(self.node.clone()),
        };
        let prefix =
            |address: &IpAddr| claimed.iter().copied().find(|it| it.contains(address)).unwrap_or((*address).into());
        let assign = |prefix| Assignment {
            prefix,
            identity: identity.clone(),
            from,
            until: None,
            began_earlier,
            ended_later: false,
        };
        self.changed.insert(key.clone());
        self.open.entry(key.clone()).or_insert(addresses.iter().map(prefix).map(assign).collect())
    }

    /// Returns the assignments that this ends.
    pub fn detach(&mut self, key: &Key, at: Timestamp) -> &[Assignment] {
        self.changed.remove(key);
        let earlier = self.ended.len();
        // The clock may have been set back.
        let end = |it: Assignment| Assignment { until: Some(at.max(it.from)), ..it };
        self.ended.extend(self.open.remove(key).into_iter().flatten().map(end));
        self.recent.extend_from_slice(&self.ended[earlier..]);
        &self.ended[earlier..]
    }

    pub fn see_owner(&mut self, uid: String, owner: String) {
        for (key, all) in &mut self.open {
            let own = all.iter_mut().map(|it| &mut it.identity).filter(|it| it.uid.as_ref() == Some(&uid));
            for identity in own.filter(|it| it.owner.as_ref() != Some(&owner)) {
                identity.owner = Some(owner.clone());
                self.changed.insert(key.clone());
            }
        }
        self.owners.retain(|(known, _)| *known != uid);
        if self.owners.len() == OWNERS_KEPT {
            self.owners.pop_front();
        }
        self.owners.push_back((uid, owner));
    }

    /// Continues the assignments that the disk shows as open, and ends the others at `last_recorded`.
    pub fn resume(&mut self, saved: Vec<Assignment>, last_recorded: Timestamp) {
        for old in saved {
            let is_same = |it: &&mut Assignment| {
                (it.prefix, &it.identity.container_id) == (old.prefix, &old.identity.container_id)
                    && (it.began_earlier || it.from == old.from)
            };
            match self.open.values_mut().flatten().chain(&mut self.ended).find(is_same) {
                Some(same) => {
                    (same.from, same.began_earlier) = (old.from, old.began_earlier);
                    // An attachment that was recovered from the kernel has no UID.
                    same.identity.uid = same.identity.uid.take().or(old.identity.uid);
                    same.identity.owner = same.identity.owner.take().or(old.identity.owner);
                }
                None => {
                    self.ended.push(Assignment { until: Some(last_recorded.max(old.from)), ended_later: true, ..old });
                }
            }
        }
        self.changed = self.open.keys().cloned().collect();
    }

    /// The one pod that had the address during `window`. None if none did, or several.
    pub fn holder(&self, address: IpAddr, window: Window) -> Option<&Identity> {
        let all = self.open.values().flatten().chain(&self.recent);
        let mut holders = all.filter(|it| it.prefix.contains(&address) && it.window().overlaps(window));
        holders.next().filter(|_| holders.next().is_none()).map(|it| &it.identity)
    }

    /// [`Self::holder`] will not be asked about an earlier time.
    pub fn forget_before(&mut self, time: Timestamp) {
        self.recent.retain(|it| it.until >= Some(time));
    }

    pub fn unsaved(&self) -> impl Iterator<Item = &Assignment> {
        self.ended.iter().chain(self.changed.iter().filter_map(|key| self.open.get(key)).flatten())
    }

    pub fn forget_unsaved(&mut self) {
        (self.ended, self.changed) = Default::default();
    }
}
