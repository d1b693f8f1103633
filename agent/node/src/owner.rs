//! The one owner of the node's state. It takes one message or one task at a time.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    os::fd::OwnedFd,
    sync::{
        Arc,
        mpsc::{Receiver, Sender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use berth_dataplane::{
    conntrack,
    netlink::{Netlink, monitor::Change},
};
use berth_ipam::{Ledger, Usage};
use berth_policy::masquerade::Policy;
use berth_proto::{
    attachment::Key,
    condition::{ALLOCATED, State},
    list,
    reason::Reason,
    status::BlockStatus,
    tombstones::Tombstones,
    wire::{Attached, Failure, Request},
};
use ipnet::IpNet;
use tokio::sync::oneshot;

use crate::{
    Board, Pods,
    agenda::Agenda,
    attach::Waiting,
    blocks::Blocks,
    damper::Damper,
    fast_path,
    holds::Holds,
    mender::RETRY,
    routing::{
        Routing,
        peers::{NodeFacts, View},
    },
    rules,
    store::Store,
};

/// Of each block, in the status.
const RELEASES_SHOWN: usize = 32;
const TICK: Duration = Duration::from_millis(500);
/// A safety net for changes that send no notification.
const AUDIT: Duration = Duration::from_secs(300);
/// Each flush reads the whole conntrack table, so it waits for more DELs unless an ADD needs it.
pub(super) const FLUSH_DELAY: Duration = Duration::from_millis(250);

pub type Answer = Result<Option<Attached>, Failure>;
pub type Reply = oneshot::Sender<Answer>;

pub enum Message {
    /// With the namespace that an ADD passed.
    Request(Request, Option<OwnedFd>, Reply),
    View(View),
    Changes(HashSet<Change>),
    /// Whether the masquerade rules are in force.
    Rules(bool),
    Fence(u64),
    GoodPolicy(Arc<Policy>),
    VethDeleted(Key, Result<()>),
    /// The outcome of making an ADD durable.
    Synced(Key, Result<()>),
    Flushed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    /// Survey the host, then check what depends on it.
    Host,
    /// Compare every route between nodes with the kernel's.
    Routes,
    Attachment(Key),
    /// With the number of the announcement, from one.
    Announce(IpNet, u8),
    /// Grow, shrink and advertise.
    Blocks,
    Flush,
    Tick,
    Audit,
}

pub struct Outboxes {
    pub owner: Sender<Message>,
    pub keeper: rules::Handle,
    pub fast_path: Sender<fast_path::Message>,
    pub runtime: tokio::runtime::Handle,
}

/// Where an attachment's veth was last seen.
#[derive(Default)]
pub(super) struct Live {
    pub index: u32,
    pub damper: Damper,
    /// Whether a program has deleted a neighbour entry since the last look.
    pub entries_were_deleted: bool,
    /// Until then its notifications are mostly of its own making, and one look serves for all.
    pub quiet_until: Option<Instant>,
}

pub struct Owner {
    pub(super) board: Board,
    pub(super) out: Outboxes,
    pub(super) agenda: Agenda<Task>,
    pub(super) host: Netlink,
    pub(super) store: Store,
    pub(super) tombstones: Tombstones,
    pub(super) ledger: Ledger,
    pub(super) routing: Routing,
    pub(super) holds: Holds,
    pub(super) blocks: Blocks,
    pub(super) live: BTreeMap<Key, Live>,
    pub(super) by_index: BTreeMap<u32, Key>,
    /// Attachments whose veth is being deleted. They keep their addresses until it has gone.
    pub(super) removing: BTreeSet<Key>,
    /// Attachments that have gone while their deletion still runs, which could take a new veth of the same name.
    pub(super) lingering: BTreeSet<Key>,
    /// Attachments whose ADD waits for the disk.
    pub(super) syncing: BTreeSet<Key>,
    pub(super) waiting: Vec<Waiting>,
    /// Free addresses that may still have conntrack entries, and those being flushed now.
    pub(super) unflushed: Vec<IpNet>,
    pub(super) flushing: Vec<IpNet>,
    pub(super) has_rules: bool,
    /// Whether the fast path will need a clsact qdisc on new veths.
    pub(super) uses_clsact: bool,
    /// Another plugin's new pod gets its address after its veth, and no notification says so.
    pub(super) resurvey_until: Instant,
    store_failure: Option<String>,
}

impl Owner {
    pub fn open(pods: &Pods, board: Board, out: Outboxes) -> Result<Self> {
        let opened = Store::open(&pods.state_dir)?;
        if let Some(what) = opened.set_aside {
            board.warn(None, Reason::StoreDamaged, &what);
            board.set_notices("store", vec![format!("{what}; live attachments were recovered from the kernel")]);
        }
        Ok(Self {
            routing: Routing::new(pods, board.clone(), out.keeper.clone()),
            board,
            out,
            agenda: Agenda::new(),
            host: Netlink::open().context("cannot open a netlink socket")?.with_protocol(pods.route_protocol),
            store: opened.store,
            tombstones: Tombstones::beside(&pods.socket),
            ledger: Ledger::restore(&opened.records),
            holds: Holds::default(),
            blocks: Blocks::new(pods.growth),
            live: BTreeMap::new(),
            by_index: BTreeMap::new(),
            removing: BTreeSet::new(),
            lingering: BTreeSet::new(),
            syncing: BTreeSet::new(),
            waiting: Vec::new(),
            unflushed: Vec::new(),
            flushing: Vec::new(),
            has_rules: false,
            uses_clsact: false,
            resurvey_until: Instant::now(),
            store_failure: None,
        })
    }

    /// Brings the store and the kernel into agreement. No ADD is served before this ends.
    pub fn start(&mut self, view: Vec<View>) -> Result<()> {
        self.recover().context("cannot read the node's links")?;
        self.adopt().context("cannot take over the last agent's routes")?;
        self.start_holds(!view.is_empty());
        self.start_blocks(!view.is_empty());
        // A crash may have come between a DEL and its flush.
        self.unflushed = self.cidrs();
        let known = view.iter().find_map(|view| if let View::Local(facts) = view { Some(facts.clone()) } else { None });
        let facts = match known {
            Some(facts) => facts,
            None => self.recall_local()?,
        };
        self.set_local(facts)?;
        view.into_iter().for_each(|view| self.see(view));
        for key in self.keys() {
            self.reconcile(&key);
        }
        self.obey_tombstones();
        self.agenda.soon(Task::Flush);
        self.agenda.after(Task::Tick, TICK);
        self.agenda.after(Task::Audit, AUDIT);
        Ok(())
    }

    /// What the store last knew of this Node, or else what the kernel shows.
    fn recall_local(&mut self) -> Result<NodeFacts> {
        let (facts, pooled) = self.routing.facts_from_kernel(&mut self.host)?;
        self.doubt_blocks(!(facts.blocks.is_empty() && pooled.is_empty()));
        if let Some(stored) = self.store.recall("node") {
            return Ok(stored);
        }
        self.unflushed.extend(pooled.into_iter().filter(|block| self.ledger.add_pooled(*block)));
        Ok(facts)
    }

    pub fn stored_policy(&self) -> Option<Policy> {
        self.store.recall("policy")
    }

    pub fn run(mut self, inbox: &Receiver<Message>) -> Result<()> {
        loop {
            // One of each in turn, so that neither a resync nor a burst of ADDs holds up the other.
            if let Some(message) = self.agenda.receive(inbox) {
                self.handle(message);
            }
            if let Some(task) = self.agenda.take_due() {
                self.perform(task);
            }
            self.serve_waiting();
            self.close_takes();
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Request(request, namespace, reply) => self.accept(request, namespace, reply),
            Message::View(view) => self.see(view),
            Message::Changes(changes) => changes.into_iter().for_each(|change| self.notice(change)),
            Message::Rules(in_force) => self.has_rules = in_force,
            Message::Fence(ticket) => self.pass_fence(ticket),
            Message::GoodPolicy(policy) => self.remember("policy", &policy),
            Message::VethDeleted(key, outcome) => self.finish_removal(&key, outcome),
            Message::Synced(key, outcome) => self.finish_add(&key, outcome),
            Message::Flushed => {
                self.flushing.clear();
                self.agenda.after(Task::Flush, FLUSH_DELAY);
            }
        }
    }

    fn perform(&mut self, task: Task) {
        match task {
            Task::Host => {
                if let Err(error) = self.survey() {
                    tracing::warn!("cannot survey the host, and will try again: {error:#}");
                    self.agenda.after(Task::Host, RETRY);
                }
            }
            Task::Routes => {
                if let Err(due) = self.routing.resync(&mut self.host) {
                    self.agenda.at(Task::Routes, due);
                }
            }
            Task::Attachment(key) => self.reconcile(&key),
            Task::Announce(net, round) => self.announce(net, round),
            Task::Blocks => self.review_blocks(),
            Task::Flush => self.flush(),
            Task::Tick => {
                self.board.beat("owner");
                self.obey_tombstones();
                self.routing.keep_sysctls();
                self.routing.watch_tunnel(&mut self.host);
                if Instant::now() < self.resurvey_until {
                    self.agenda.soon(Task::Host);
                }
                self.settle_holds();
                self.review_blocks();
                _ = self.commit();
                self.agenda.after(Task::Tick, TICK);
            }
            Task::Audit => {
                self.check_everything();
                self.agenda.after(Task::Audit, AUDIT);
            }
        }
    }

    pub(super) fn check_everything(&mut self) {
        self.agenda.soon(Task::Host);
        self.agenda.soon(Task::Routes);
        self.keys().into_iter().for_each(|key| self.agenda.soon(Task::Attachment(key)));
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.ledger.attachments().map(|attachment| attachment.key.clone()).collect()
    }

    pub(super) fn cidrs(&self) -> Vec<IpNet> {
        self.ledger.blocks().iter().map(|block| block.cidr()).collect()
    }

    fn see(&mut self, view: View) {
        let outcome = match view {
            View::Claims(news) => return self.hear(news),
            View::Blocks(news) => return self.hear_of_blocks(news),
            View::Local(facts) if facts == self.routing.local => Ok(()),
            View::Local(facts) => self.set_local(facts).map_err(|_| Task::Host),
            View::Peers(peers) => self.routing.set_peers(&mut self.host, peers).map_err(|_| Task::Routes),
            View::Peer(name, facts) => self.routing.set_peer(&mut self.host, &name, facts).map_err(|_| Task::Routes),
        };
        if let Err(task) = outcome {
            self.agenda.after(task, RETRY);
        }
    }

    fn set_local(&mut self, facts: NodeFacts) -> Result<()> {
        self.remember("node", &facts);
        self.routing.local = facts;
        self.take_pod_cidrs();
        self.follow_blocks()
    }

    pub(super) fn survey(&mut self) -> Result<()> {
        let (blocks, pooled) = (self.cidrs(), self.pooled_families());
        let retry = self.routing.survey(&mut self.host, &blocks, pooled)?;
        retry.into_iter().for_each(|(task, due)| self.agenda.at(task, due));
        self.reserve();
        self.review_claims();
        _ = self.out.fast_path.send(fast_path::Message::Uplinks(self.routing.uplinks()));
        _ = self.commit();
        Ok(())
    }

    pub(super) fn remember<T: serde::Serialize + serde::de::DeserializeOwned + PartialEq>(
        &self,
        name: &str,
        value: &T,
    ) {
        if let Err(error) = self.store.note(name, value) {
            self.board.warn(None, Reason::StoreFailed, &error.to_string());
        }
    }

    /// Stores the ledger's changes and publishes its counts. After a failure they wait for the next call.
    pub(super) fn commit(&mut self) -> Result<(), String> {
        let outcome = self.store.commit(&mut self.ledger.journal);
        self.note_store(outcome)
    }

    /// As [`Self::commit`], without waiting for the disk.
    pub(super) fn write(&mut self) -> Result<(), String> {
        let outcome = self.store.write(&mut self.ledger.journal);
        self.note_store(outcome)
    }

    pub(super) fn note_store(&mut self, outcome: Result<()>) -> Result<(), String> {
        self.store_failure = outcome.err().map(|error| error.to_string());
        self.show_allocated();
        self.store_failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn show_allocated(&self) {
        let state = match (self.lacks_block(), &self.store_failure, self.pick(&[])) {
            (Some(cure), ..) => State::no(Reason::NoBlock, cure),
            (_, Some(failure), _) => State::no(Reason::StoreFailed, failure),
            (.., Err(full)) => State::no(Reason::BlockFull, full.message),
            _ => State::yes(Reason::AddressesFree, list(self.cidrs())),
        };
        let blocks = self.ledger.blocks().iter().map(|block| BlockStatus {
            cidr: block.cidr(),
            capacity: block.capacity().to_string(),
            used: block.used().to_string(),
            static_band: block.static_band(),
            released: block.last_released(RELEASES_SHOWN),
            draining: block.usage() != Usage::Open,
        });
        self.board.edit(|status| status.blocks = blocks.collect());
        self.board.set_condition(ALLOCATED, &state);
        self.board.set_pending("block", self.lacks_block());
    }

    /// Deletes the conntrack entries of free addresses, which would swallow their next holder's packets.
    fn flush(&mut self) {
        if self.unflushed.is_empty() || !self.flushing.is_empty() {
            return;
        }
        self.flushing = IpNet::aggregate(&std::mem::take(&mut self.unflushed));
        let ranges = self.flushing.clone();
        let taken: HashSet<_> =
            self.ledger.taken().filter(|it| ranges.iter().any(|range| range.contains(it))).collect();
        let (board, owner) = (self.board.clone(), self.out.owner.clone());
        self.out.runtime.spawn_blocking(move || {
            let is_free = |address| ranges.iter().any(|range| range.contains(&address)) && !taken.contains(&address);
            if let Err(error) = conntrack::delete_where(|entry| entry.addresses().any(is_free)) {
                board.warn(
                    None,
                    Reason::FlushFailed,
                    &format!("cannot delete freed addresses' conntrack entries: {error}"),
                );
            }
            board.revoke_leases();
            _ = owner.send(Message::Flushed);
        });
    }
}
