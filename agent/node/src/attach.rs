//! The owner's answers to the plugin: ADD, DEL, CHECK, GC and STATUS.

use std::{
    collections::BTreeSet,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use berth_dataplane::netlink::{
    Link, Namespace, Netlink,
    veth::{self, Veth},
};
use berth_proto::{
    alias,
    attachment::{Attachment, Key},
    condition::State,
    list,
    net::interface_address,
    reason::Reason,
    wire::{Add, Attached, Code, Failure, Request},
};
use ipnet::IpNet;

use crate::{
    blocks::CONFIRMATION,
    fast_path,
    owner::{Answer, FLUSH_DELAY, Message, Owner, Reply, Task},
};

/// How long an ADD waits for what it needs before it answers "try later".
const PATIENCE: Duration = Duration::from_secs(10);

const SECOND_LOOK: Duration = Duration::from_millis(300);
const OVERTAKEN: &str = "a DEL overtook this ADD";

pub(super) enum Waiting {
    Add {
        add: Add,
        /// None if the plugin is older, or could not open the path.
        namespace: Option<OwnedFd>,
        reply: Reply,
        until: Instant,
    },
    /// The veth is built, and the answer waits for the disk.
    Sync { key: Key, reply: Reply, attached: Attached, link: Link },
    /// Gives `answer` once none of `keys` is being removed.
    Removal { keys: Vec<Key>, reply: Reply, answer: Answer },
}

/// Why an ADD has no result.
pub(super) enum Setback {
    /// Names what it waits for.
    NotYet(&'static str),
    Failed(Failure),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

fn kernel(error: impl Into<anyhow::Error>) -> Failure {
    Code::KERNEL.because(format!("{:#}", error.into()))
}

impl Owner {
    pub(super) fn accept(&mut self, request: Request, namespace: Option<OwnedFd>, reply: Reply) {
        let answer = match request {
            Request::Add(add) => {
                return self.waiting.push(Waiting::Add { add, namespace, reply, until: Instant::now() + PATIENCE });
            }
            Request::Del { key } => {
                // An ADD that went ahead after its own DEL would never be undone.
                let overtaken = |waiting: &mut Waiting| matches!(waiting, Waiting::Add { add, .. } if add.key == key);
                for waiting in self.waiting.extract_if(.., overtaken) {
                    waiting.answer(Err(Code::TRY_LATER.because(OVERTAKEN)));
                }
                return self.remove_then(vec![key], reply, Ok(None));
            }
            Request::Gc { valid, network } => {
                let valid = BTreeSet::from_iter(valid);
                let stale =
                    self.ledger.attachments().filter(|it| it.sandbox.network == network && !valid.contains(&it.key));
                let stale = stale.map(|attachment| attachment.key.clone()).collect();
                return self.remove_then(stale, reply, Ok(None));
            }
            Request::Check { key } => self.check(&key).map(Some),
            Request::Ready | Request::Status | Request::Explain(_) => {
                self.lacks_block().map_or(Ok(None), |cure| Err(Code::UNAVAILABLE.because(cure)))
            }
        };
        _ = reply.send(answer);
    }

    /// Goes through the waiting requests in the order in which they came.
    pub(super) fn serve_waiting(&mut self) {
        for waiting in std::mem::take(&mut self.waiting) {
            match waiting {
                Waiting::Removal { ref keys, .. } if keys.iter().any(|key| self.removing.contains(key)) => {
                    self.waiting.push(waiting);
                }
                Waiting::Removal { reply, answer, .. } => _ = reply.send(answer),
                Waiting::Sync { .. } => self.waiting.push(waiting),
                // The plugin has gone, and nobody would learn of the address.
                Waiting::Add { reply, .. } if reply.is_closed() => {}
                Waiting::Add { mut add, namespace, reply, until } => {
                    let failure = match self.annotate(&mut add).and_then(|()| self.add(&add, namespace.as_ref())) {
                        Ok((attached, None)) => {
                            _ = reply.send(Ok(Some(attached)));
                            continue;
                        }
                        Ok((attached, Some(link))) => {
                            self.waiting.push(Waiting::Sync { key: add.key, reply, attached, link });
                            continue;
                        }
                        Err(Setback::NotYet(_)) if Instant::now() < until => {
                            self.waiting.push(Waiting::Add { add, namespace, reply, until });
                            continue;
                        }
                        Err(Setback::NotYet(what)) => Code::TRY_LATER.because(format!("still waiting for {what}")),
                        Err(Setback::Failed(failure)) => failure,
                    };
                    match failure.code {
                        // The pod has an attachment, and its conditions are that one's.
                        Code::EXISTS => self.board.warn(add.sandbox.pod.as_ref(), Reason::AddFailed, &failure.message),
                        _ if add.names_claims => self.board.pod_failed(
                            add.sandbox.pod.as_ref(),
                            Reason::ErrorAllocatingPod,
                            &failure.message,
                        ),
                        _ => self.board.pod_failed(add.sandbox.pod.as_ref(), Reason::AddFailed, &failure.message),
                    }
                    // Nothing may be left behind when the runtime hears of the failure.
                    if self.removing.contains(&add.key) {
                        self.waiting.push(Waiting::Removal { keys: vec![add.key], reply, answer: Err(failure) });
                    } else {
                        _ = reply.send(Err(failure));
                    }
                }
            }
        }
    }

    /// Also returns the veth if it is new, when [`Self::finish_add`] is to follow.
    fn add(&mut self, add: &Add, passed: Option<&OwnedFd>) -> Result<(Attached, Option<Link>), Setback> {
        let Add { key, sandbox, requested, .. } = add;
        key.check().map_err(|why| Code::ENVIRONMENT.because(why))?;
        if self
            .obey_tombstones()
            .iter()
            .any(|it| it.key == *key && !it.attempt.is_empty() && it.attempt == sandbox.attempt)
        {
            return Err(Code::TRY_LATER.because("the plugin gave up on this ADD").into());
        }
        if [&self.removing, &self.lingering, &self.syncing].iter().any(|keys| keys.contains(key)) {
            return Err(Setback::NotYet("an earlier call for the same interface"));
        }
        let open = || {
            Namespace::open(&sandbox.netns, passed)
                .map_err(|it| Code::ENVIRONMENT.because(format!("CNI_NETNS: {it:#}")))
        };
        let has_veth = self.has_veth(key).map_err(kernel)?;
        match self.ledger.get(key) {
            Some(_) if !has_veth => self.forget(key),
            // The agent restarted before it could answer, and the plugin asks again.
            Some(done) if !sandbox.attempt.is_empty() && done.sandbox.attempt == sandbox.attempt => {
                let resumed = open().and_then(|namespace| self.resume(key, namespace));
                return resumed.map(|attached| (attached, None)).map_err(|failure| self.undo(key, failure));
            }
            Some(other) => {
                return Err(Code::EXISTS.because(format!("{other} is attached already; DEL it first")).into());
            }
            None if has_veth => {
                return Err(Code::EXISTS.because(format!("the link {} exists", key.host_interface())).into());
            }
            None => {}
        }
        let mut namespace = open()?;
        if namespace.has_link(&key.ifname).map_err(kernel)? {
            return Err(Code::EXISTS.because(format!("{} exists already in {}", key.ifname, sandbox.netns)).into());
        }
        if !add.names_claims && requested.is_empty() && self.expects_block() {
            return Err(Setback::NotYet("another block"));
        }
        if let Some(cure) = self.lacks_block() {
            return Err(Code::TRY_LATER.because(cure).into());
        }
        if !self.has_rules {
            return Err(Setback::NotYet("the masquerade rules; `berth status` says why they are missing"));
        }
        if !self.routing.is_surveyed {
            return Err(Setback::NotYet("a survey of the addresses in use"));
        }
        if self.are_blocks_doubted() && !add.names_claims {
            return Err(Setback::NotYet(CONFIRMATION));
        }
        let claimed = self.hold(add)?;
        let addresses = match self.pick(requested) {
            _ if add.names_claims => claimed.iter().map(interface_address).collect(),
            Err(failure) if [Code::FULL, Code::TAKEN].contains(&failure.code) && !self.removing.is_empty() => {
                return Err(Setback::NotYet("DELs that may free an address"));
            }
            picked => picked.and_then(|picked| self.check_unallocated(&picked).map(|()| picked))?,
        };
        let is_unflushed = |range: &IpNet| addresses.iter().any(|address| range.contains(address));
        if self.unflushed.iter().chain(&self.flushing).any(is_unflushed) {
            if self.flushing.is_empty() {
                self.agenda.soon(Task::Flush);
            }
            return Err(Setback::NotYet("the address's old conntrack entries to be deleted"));
        }

        let mtu = self.routing.pod_mtu(addresses.iter().any(|address| address.is_ipv6()))?;
        let attachment = Attachment { key: key.clone(), addresses, claimed, mtu, sandbox: sandbox.clone() };
        if alias::encode(&attachment).len() > alias::MAX_ALIAS {
            return Err(Code::INVALID_CONFIG
                .because("the pod's addresses do not fit in its veth's alias; name fewer claims")
                .into());
        }
        self.ledger.attach(attachment.clone())?;
        // Written before the kernel carries it: a crash may then waste an address until the next start, but never double one.
        if let Err(failure) = self.write() {
            self.ledger.detach(key);
            self.show_allocated();
            return Err(Code::IO.because(failure).into());
        }
        // The disk works while the veth is built. A power cut meanwhile would take the veth too.
        let (sync, owner, synced) = (self.store.syncer(), self.out.owner.clone(), key.clone());
        self.syncing.insert(key.clone());
        self.out.runtime.spawn_blocking(move || _ = owner.send(Message::Synced(synced, sync())));
        let made = Veth::create(&mut self.host, namespace, &attachment, self.uses_clsact);
        let (attached, link) = made.map_err(|error| self.undo(key, kernel(error)))?;
        Ok((attached, Some(link)))
    }

    pub(super) fn finish_add(&mut self, key: &Key, synced: Result<()>) {
        self.syncing.remove(key);
        let is_it = |waiting: &mut Waiting| matches!(waiting, Waiting::Sync { key: its, .. } if its == key);
        let Some(Waiting::Sync { reply, attached, link, .. }) = self.waiting.extract_if(.., is_it).next() else {
            return;
        };
        let Some(attachment) = self.ledger.get(key).filter(|_| !self.removing.contains(key)).cloned() else {
            _ = reply.send(Err(Code::TRY_LATER.because(OVERTAKEN)));
            return;
        };
        if let Err(error) = synced {
            let failure = Code::IO.because(error.to_string());
            _ = self.note_store(Err(error));
            self.board.pod_failed(attachment.sandbox.pod.as_ref(), Reason::AddFailed, &failure.message);
            return self.remove_then(vec![key.clone()], reply, Err(failure));
        }
        self.show(&attachment, Some(State::in_sync()));
        _ = reply.send(Ok(Some(attached)));
        // Whatever was done to the veth while the disk worked sent its notifications to nobody.
        let second_look = Instant::now() + SECOND_LOOK;
        self.live.entry(key.clone()).or_default().quiet_until = Some(second_look);
        self.agenda.at(Task::Attachment(key.clone()), second_look);
        self.track(&attachment, &link);
        tracing::info!(addresses = list(&attachment.addresses), "added {attachment}");
    }

    fn undo(&mut self, key: &Key, failure: Failure) -> Setback {
        self.remove(key);
        failure.into()
    }

    /// Completes an ADD that the last agent may have left half done, inside the pod too.
    fn resume(&mut self, key: &Key, namespace: Namespace) -> Result<Attached, Failure> {
        let resumed = self.with_veth(key, |veth| veth.build(namespace).map_err(kernel))?;
        self.reconcile(key);
        Ok(resumed)
    }

    fn with_veth<T>(&mut self, key: &Key, work: impl FnOnce(&mut Veth) -> Result<T, Failure>) -> Result<T, Failure> {
        let unknown = || Code::UNKNOWN_CONTAINER.because(format!("container {key} has no attachment"));
        let attachment = self.ledger.get(key).filter(|_| !self.removing.contains(key)).ok_or_else(unknown)?;
        work(&mut Veth::open(&mut self.host, attachment).map_err(kernel)?.ok_or_else(unknown)?)
    }

    /// Checks the node's side. Repairs what it can first, since CRI-O destroys a sandbox whose CHECK fails.
    fn check(&mut self, key: &Key) -> Result<Attached, Failure> {
        self.reconcile(key);
        self.with_veth(key, |veth| match veth.drift().map_err(kernel)? {
            Some(drift) => Err(Code::KERNEL.because(format!("{} is missing or changed", drift.what))),
            None => Ok(veth.describe(Vec::new())),
        })
    }

    fn remove_then(&mut self, keys: Vec<Key>, reply: Reply, answer: Answer) {
        keys.iter().for_each(|key| self.remove(key));
        self.waiting.push(Waiting::Removal { keys, reply, answer });
    }

    /// Starts to delete an attachment's veth, on another thread as that is slow.
    pub(super) fn remove(&mut self, key: &Key) {
        if self.ledger.get(key).is_none() || !self.removing.insert(key.clone()) {
            return;
        }
        let (key, index, owner) = (key.clone(), self.index_of(key), self.out.owner.clone());
        self.out.runtime.spawn_blocking(move || {
            let delete = || -> Result<()> {
                let mut host = Netlink::open()?;
                veth::reclaim(&mut host, &key, index)?;
                Ok(host.delete_link(&key.host_interface())?)
            };
            let outcome = delete();
            _ = owner.send(Message::VethDeleted(key, outcome));
        });
    }

    /// The kernel announces that a veth has gone long before the call that deletes it returns.
    pub(super) fn finish_removal_early(&mut self, key: Key) {
        self.finish_removal(&key, Ok(()));
        self.lingering.insert(key);
    }

    pub(super) fn finish_removal(&mut self, key: &Key, outcome: Result<()>) {
        if self.lingering.remove(key) {
            return;
        }
        self.removing.remove(key);
        let Err(error) = outcome else { return self.forget(key) };
        // containerd takes an error that says "not found" for success.
        let failure = Code::KERNEL
            .because(format!("cannot delete {}: {error:#}", key.host_interface()).replace("not found", "missing"));
        self.board.warn(None, Reason::DelFailed, &failure.message);
        for waiting in self
            .waiting
            .extract_if(.., |waiting| matches!(waiting, Waiting::Removal { keys, .. } if keys.contains(key)))
        {
            waiting.answer(Err(failure.clone()));
        }
    }

    /// Frees an attachment whose veth has gone.
    pub(super) fn forget(&mut self, key: &Key) {
        let Some(attachment) = self.ledger.detach(key) else { return };
        if let Some(live) = self.live.remove(key) {
            self.by_index.remove(&live.index);
            _ = self.out.fast_path.send(fast_path::Message::Gone(live.index));
        }
        self.board.revoke_leases();
        self.unflushed.extend(attachment.addresses.iter().copied().map(IpNet::from));
        self.agenda.after(Task::Flush, FLUSH_DELAY);
        // If this fails the address is free all the same: the next start would find no veth for it.
        _ = self.write();
        self.board.remove_attachment(key);
        self.settle(key);
        tracing::info!(addresses = list(&attachment.addresses), "removed {attachment}");
    }
}

impl Waiting {
    fn answer(self, answer: Answer) {
        let (Self::Add { reply, .. } | Self::Sync { reply, .. } | Self::Removal { reply, .. }) = self;
        _ = reply.send(answer);
    }
}
