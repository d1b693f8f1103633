use std::{collections::BTreeMap, mem::take, net::IpAddr};

use berth_ipam::{self as today, Block, RecordId, Usage};
use berth_proto::{attachment::Key, net::Family, wire::Failure};
use ipnet::IpNet;

use super::record::{Journal, Record};
use crate::compat::{
    convert::{copy, each, maybe, values},
    model::{attachment::Attachment, blocks::Pods},
};

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default)]
pub struct Ledger {
    today: today::Ledger,
    /// Copies in the old shape, since callers borrow them.
    attachments: BTreeMap<Key, Attachment>,
    pub journal: Journal,
}

impl Ledger {
    pub fn restore(records: &[Record]) -> Self {
        let mut today = today::Ledger::restore(&each(records.to_vec()));
        let mut journal = Journal::default();
        journal.absorb(take(&mut today.journal));
        let attachments = today.attachments().map(|it| (it.key.clone(), copy(it))).collect();
        Self { today, attachments, journal }
    }

    /// Every change to an attachment shows in the journal, which so keeps the copies up to date.
    pub(super) fn change<T>(&mut self, change: impl FnOnce(&mut today::Ledger) -> T) -> T {
        let outcome = change(&mut self.today);
        let journal = take(&mut self.today.journal);
        for id in journal.0.keys() {
            let RecordId::Attachment(key) = id else { continue };
            self.attachments.remove(key);
            self.attachments.extend(self.today.get(key).map(|it| (key.clone(), copy(it))));
        }
        self.journal.absorb(journal);
        outcome
    }

    forward! {
        &self
        fn blocks() -> &[Block];
        fn holder(address: IpAddr) -> Option<&Key>;
        fn taken() -> impl Iterator<Item = IpAddr>;
        fn is_foreign(address: IpAddr) -> bool;
        fn free(family: Family) -> u128;
        fn is_empty(block: &Block) -> bool;
        fn pick(requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure>;
        fn pick_without(forgone: Option<Family>, requested: &[IpAddr]) -> Result<Vec<IpAddr>, Failure>;
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.attachments.values()
    }

    pub fn get(&self, key: &Key) -> Option<&Attachment> {
        self.attachments.get(key)
    }

    pub fn stranded(&self, attachment: &Attachment) -> Option<IpAddr> {
        self.today.stranded(&copy(attachment))
    }

    pub fn set_blocks(&mut self, cidrs: &[IpNet]) -> Vec<IpNet> {
        self.change(|today| today.set_blocks(cidrs))
    }

    pub fn add_pooled(&mut self, cidr: IpNet) -> bool {
        self.change(|today| today.add_pooled(cidr))
    }

    pub fn remove_block(&mut self, cidr: IpNet) {
        self.change(|today| today.remove_block(cidr));
    }

    pub fn set_usage(&mut self, cidr: IpNet, usage: Usage) {
        self.change(|today| today.set_usage(cidr, usage));
    }

    pub fn set_foreign(&mut self, foreign: BTreeMap<IpAddr, String>) -> Vec<IpAddr> {
        self.change(|today| today.set_foreign(foreign))
    }

    pub fn attach(&mut self, attachment: Attachment) -> Result<(), Failure> {
        self.change(|today| today.attach(attachment.into()))
    }

    pub fn detach(&mut self, key: &Key) -> Option<Attachment> {
        maybe(self.change(|today| today.detach(key)))
    }

    pub fn recover(&mut self, live: Vec<Attachment>) -> Vec<(Attachment, Failure)> {
        let refused = self.change(|today| today.recover(each(live)));
        refused.into_iter().map(|(attachment, failure)| (attachment.into(), failure)).collect()
    }
}

old_struct! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    Load = today::Load { requested: u64, backed: u64, owed: u64 }
}

impl Load {
    pub fn of(pods: &Pods, ledger: &Ledger) -> Self {
        today::Load::of(&values(pods.clone()), &ledger.today).into()
    }

    pub fn capacity(&self, free: u128) -> u64 {
        today::Load::from(*self).capacity(free)
    }
}
