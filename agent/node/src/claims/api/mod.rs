//! The node's side of claims in the API: it watches them, and takes, updates and gives back holds.

pub mod holds;
mod network_status;
pub mod restore;
mod take;
pub mod watch;

use std::{
    cell::RefCell,
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_api::{
    backoff::Backoff,
    crd::{IPAllocation, IPClaim, Purpose},
    lenient::Api,
    objects::MetadataExt,
    watch::{Event, Watch},
};
use berth_proto::notice::{Notice, Topic, Watched};
use jiff::Timestamp;
use kube::{Client, api::PostParams};
use tokio::{
    sync::{Notify, broadcast},
    time::{sleep, timeout},
};

use self::{
    restore::Restore,
    watch::{ClaimWatch, claim_name, keep},
};
use super::messages::{ClaimEvent, ClaimName, ClaimWrite, Span};
use crate::cluster::{
    event::ClusterEvent,
    listed::Listed,
    listener::{Listener, write_unless_replaced},
};

const WRITE_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));
/// How long the node's podCIDRs wait for the list of allocations.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct ClaimApi {
    client: Client,
    node_name: String,
    writes: RefCell<VecDeque<(ClaimName, u64, ClaimWrite)>>,
    has_writes: Notify,
    /// Wakes the takes that wait for a claim.
    changed: broadcast::Sender<ClaimName>,
    allocations_listed: Notify,
    pub restore: RefCell<Restore>,
}

impl ClaimApi {
    pub fn new(client: Client, node_name: &str) -> Self {
        let (writes, has_writes, allocations_listed, restore) = Default::default();
        let changed = broadcast::Sender::new(64);
        Self { client, node_name: node_name.into(), writes, has_writes, changed, allocations_listed, restore }
    }

    pub fn queue_write(&self, claim: ClaimName, version: u64, what: ClaimWrite) {
        self.writes.borrow_mut().push_back((claim, version, what));
        self.has_writes.notify_one();
    }

    /// Ends once the allocations are listed, or are found not to be there.
    pub async fn allocations_listed(&self) {
        _ = timeout(LIST_TIMEOUT, self.allocations_listed.notified()).await;
    }

    /// Runs for ever.
    pub async fn run(&self, listener: &impl Listener) {
        tokio::join!(self.write_all(listener), self.watch_claims(listener), self.watch_allocations(listener));
    }

    async fn watch_claims(&self, listener: &impl Listener) {
        let mut watch = ClaimWatch::default();
        let each = |mut event| {
            self.restore.borrow_mut().see(&mut event, &self.node_name, Instant::now());
            match &event {
                Event::Notices(notices) => listener.notify_of_watch(Watched::Claims, notices.clone()),
                Event::Changed { name, .. } => _ = self.changed.send(claim_name(name.clone())),
                _ => {}
            }
            watch.translate(event).into_iter().for_each(|event| listener.see(event));
        };
        Watch::all(self.client.clone()).run(|claim: IPClaim| Some(keep(&claim, &self.node_name)), each).await;
    }

    async fn watch_allocations(&self, listener: &impl Listener) {
        let tell = |event| listener.see(ClusterEvent::Claims(event));
        // A carved pool is only a range: its own allocations are listed too.
        let keep = |IPAllocation { spec, .. }| -> Option<Span> {
            (spec.purpose != Purpose::PoolCarve).then(|| (spec.address.0.network(), spec.address.0.broadcast()))
        };
        let each = |event| match event {
            Event::Listed(listing) => {
                tell(ClaimEvent::Allocations(Listed::of(listing, |it| it.name)));
                self.allocations_listed.notify_one();
            }
            Event::Changed { name, object, .. } => tell(ClaimEvent::Allocation(name.name, object)),
            Event::Failed { .. } => self.allocations_listed.notify_one(),
            Event::Notices(notices) => listener.notify_of_watch(Watched::Allocations, notices),
            Event::Unreadable(_) => {}
        };
        Watch::all(self.client.clone()).run(keep, each).await;
    }

    /// One at a time, which keeps their order. A write that fails goes to the back, so that it blocks no other.
    async fn write_all(&self, listener: &impl Listener) {
        let mut backoff = WRITE_BACKOFF;
        loop {
            let Some((claim, version, what)) = self.writes.borrow_mut().pop_front() else {
                self.has_writes.notified().await;
                continue;
            };
            let failure = write_unless_replaced(self.write(&claim, version, &what)).await.err();
            let notice = failure.map(|error| format!("cannot write claim {claim}, and will try again: {error}"));
            listener.notify(Topic::ClaimWrites, notice.clone().map(Notice::new));
            if notice.is_none() {
                backoff.reset();
                continue;
            }
            self.queue_write(claim, version, what);
            sleep(backoff.pause()).await;
        }
    }

    /// A claim that has changed is left alone, so that a late release cannot end a later pod's hold.
    async fn write(&self, name: &ClaimName, version: u64, what: &ClaimWrite) -> kube::Result<()> {
        let claims = Api::<IPClaim>::namespaced(self.client.clone(), &name.namespace);
        let mut claim = claims.get(&name.name).await?;
        let Some(holder) = claim.holder().filter(|_| claim.metadata.version() == version) else { return Ok(()) };
        if let ClaimWrite::Show(_, entries) = what
            && !holder.is_gateway()
        {
            let pods = Api::namespaced(self.client.clone(), &name.namespace);
            network_status::publish(&pods, &holder.pod_name, &holder.pod_uid, entries).await?;
        }
        holds::write(&mut claim, what, Timestamp::now());
        claims.replace_status(&name.name, &PostParams::default(), &claim).await.map(drop)
    }
}
