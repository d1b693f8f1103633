//! The node's side of claims in the API: it watches them, and carries out the owner's orders.

mod network_status;
mod take;

use std::{collections::BTreeMap, time::Duration};

use berth_api::{
    crd::{IPAllocation, IPClaim, Purpose},
    names::NODE_BLOCK_NAMESPACE,
};
use berth_proto::{attachment::Key, condition::PROGRAMMED, reason::Reason};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    api::PostParams,
    runtime::watcher::{Config, Event},
};
use tokio::{
    sync::{Notify, broadcast, mpsc},
    time::{sleep, timeout},
};

use super::{
    Listener,
    blocks::{Blocks, claims::own_claim},
    next_pause,
    report::request,
    watch_if_served,
};
use crate::{
    blocks::model,
    holds::model::{ClaimFacts, ClaimName, Hold, News, NodeId, Order, Span, Write},
    routing::peers::View,
};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// How long the node's blocks wait for the list of allocations.
const FIRST_LOOK: Duration = Duration::from_secs(3);
/// A watch that died in a partition is silent until its time is up, and a lost hold goes unseen meanwhile.
const WATCH_SECONDS: u32 = 60;

pub struct Holds {
    client: Client,
    node_name: String,
    orders: mpsc::UnboundedSender<Order>,
    /// Wakes the ADDs that wait for a claim.
    changed: broadcast::Sender<ClaimName>,
    first_look: Notify,
}

fn name_of(claim: &IPClaim) -> ClaimName {
    ClaimName { namespace: claim.namespace().unwrap_or_default(), name: claim.name_any() }
}

/// The API server keeps the versions of one kind in numeric order.
pub(super) fn version_of(claim: &IPClaim) -> u64 {
    claim.metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

fn facts_of(claim: &IPClaim) -> Option<ClaimFacts> {
    let status = claim.status.as_ref()?;
    let hold = status.holder.clone().map(|holder| Hold {
        node: NodeId { name: holder.node_name, uid: holder.node_uid },
        key: Key { container_id: holder.container_id, ifname: holder.ifname },
    });
    Some(ClaimFacts {
        version: version_of(claim),
        net: Some(status.address?.0).filter(|net| berth_proto::net::check_block(net).is_ok())?,
        hold,
        programmed: status.conditions.get(PROGRAMMED).is_some_and(|condition| condition.holds()),
        masquerade: status.masquerades(),
        announce: status.announce,
    })
}

/// A carved pool is only a range: its own allocations are listed too.
fn span_of(IPAllocation { spec, .. }: &IPAllocation) -> Option<Span> {
    (spec.purpose != Purpose::PoolCarve).then(|| (spec.address.0.network(), spec.address.0.broadcast()))
}

impl Holds {
    pub fn new(client: Client, node_name: &str) -> (Self, mpsc::UnboundedReceiver<Order>) {
        let (orders, inbox) = mpsc::unbounded_channel();
        let changed = broadcast::Sender::new(64);
        (Self { client, node_name: node_name.into(), orders, changed, first_look: Notify::new() }, inbox)
    }

    pub fn order(&self, order: Order) {
        _ = self.orders.send(order);
    }

    /// Ends once the allocations are listed, or are found not to be there, so that a new block can avoid them.
    pub async fn first_look(&self) {
        _ = timeout(FIRST_LOOK, self.first_look.notified()).await;
    }

    /// Runs for ever.
    pub async fn run(&self, mut orders: mpsc::UnboundedReceiver<Order>, blocks: &Blocks, listener: &impl Listener) {
        let (to_writer, mut writes) = mpsc::unbounded_channel();
        let obey =
            stream::poll_fn(|context| orders.poll_recv(context)).for_each_concurrent(None, async |order| match order {
                Order::Take { ticket, key, pod } => {
                    listener.see(View::Claims(News::Taken { ticket, outcome: self.take(&key, &pod).await }));
                }
                Order::Write { claim, version, what } => _ = to_writer.send((claim, version, what)),
                Order::Offer(offer) => blocks.offer(offer),
                Order::Errands(errands) => blocks.set_errands(errands),
            });
        // One at a time, which keeps their order. A write that fails goes to the back, so it blocks no other.
        let write = async {
            let mut pause = FIRST_PAUSE;
            while let Some((claim, version, what)) = writes.recv().await {
                let failure = request(self.write(&claim, version, &what)).await.err();
                let trouble = failure.map(|error| format!("cannot write claim {claim}, and will try again: {error}"));
                let has_failed = trouble.is_some();
                listener.trouble("claim writes", trouble);
                if has_failed {
                    _ = to_writer.send((claim, version, what));
                    sleep(pause).await;
                }
                pause = next_pause(pause, FIRST_PAUSE, has_failed);
            }
        };
        tokio::join!(obey, write, self.watch_claims(listener), self.watch_allocations(listener));
    }

    async fn watch_claims(&self, listener: &impl Listener) {
        let mut listed = BTreeMap::new();
        let tell = |claim: &IPClaim, facts| {
            listener.see(View::Claims(News::Claim(name_of(claim), facts)));
            _ = self.changed.send(name_of(claim));
        };
        let mut own = BTreeMap::new();
        let mut each_block = |event: &Event<IPClaim>| {
            let block = |claim: &IPClaim| Some((claim.name_any(), own_claim(claim, &self.node_name)?));
            let is_news = match event {
                Event::Init => {
                    own.clear();
                    false
                }
                Event::InitApply(claim) => {
                    own.extend(block(claim));
                    false
                }
                Event::InitDone => true,
                Event::Apply(claim) | Event::Delete(claim) => {
                    let is_beside = claim.metadata.namespace.as_deref() == Some(NODE_BLOCK_NAMESPACE);
                    let was_own = is_beside && own.remove(&claim.name_any()).is_some();
                    let new = block(claim).filter(|_| matches!(event, Event::Apply(_)));
                    new.map(|(name, claim)| own.insert(name, claim)).is_some() || was_own
                }
            };
            is_news.then(|| View::Blocks(model::News::Claims(own.clone())))
        };
        let mut each_claim = |event: Option<Event<IPClaim>>| match event {
            None => {}
            Some(Event::Init) => listed.clear(),
            Some(Event::InitApply(claim)) => listed.extend(facts_of(&claim).map(|facts| (name_of(&claim), facts))),
            Some(Event::InitDone) => listener.see(View::Claims(News::Claims(std::mem::take(&mut listed)))),
            Some(Event::Apply(claim)) => tell(&claim, facts_of(&claim)),
            Some(Event::Delete(claim)) => tell(&claim, None),
        };
        let each = |event: Option<Event<IPClaim>>| {
            let blocks = event.as_ref().and_then(&mut each_block);
            each_claim(event);
            blocks.into_iter().for_each(|view| listener.see(view));
        };
        let config = Config::default().timeout(WATCH_SECONDS);
        watch_if_served("IPClaims", Api::all(self.client.clone()), config, listener, each).await;
    }

    async fn watch_allocations(&self, listener: &impl Listener) {
        let mut listed = BTreeMap::new();
        let tell = |news| listener.see(View::Claims(news));
        let each = |event: Option<Event<IPAllocation>>| match event {
            None => self.first_look.notify_one(),
            Some(Event::Init) => listed.clear(),
            Some(Event::InitApply(it)) => listed.extend(span_of(&it).map(|span| (it.name_any(), span))),
            Some(Event::InitDone) => {
                tell(News::Allocations(std::mem::take(&mut listed)));
                self.first_look.notify_one();
            }
            Some(Event::Apply(it)) => tell(News::Allocation(it.name_any(), span_of(&it))),
            Some(Event::Delete(it)) => tell(News::Allocation(it.name_any(), None)),
        };
        watch_if_served("IPAllocations", Api::all(self.client.clone()), Config::default(), listener, each).await;
    }

    /// A claim that has changed is left alone: the watch brings the change, and the owner decides again.
    /// So a late release cannot end a later pod's hold.
    async fn write(&self, name: &ClaimName, version: u64, what: &Write) -> kube::Result<()> {
        let api = Api::<IPClaim>::namespaced(self.client.clone(), &name.namespace);
        let mut claim = api.get(&name.name).await?;
        let is_current = version_of(&claim) == version;
        let Some(status) = claim.status.as_mut().filter(|_| is_current) else { return Ok(()) };
        let Some(holder) = &status.holder else { return Ok(()) };
        match what {
            Write::Release => {
                let message = format!("pod {} on node {} gave it back", holder.pod_name, holder.node_name);
                status.clear_holder(Reason::NoHolder, message, Timestamp::now());
            }
            Write::Show(state, entries) => {
                let pods = Api::namespaced(self.client.clone(), &name.namespace);
                network_status::publish(&pods, &holder.pod_name, &holder.pod_uid, entries).await?;
                status.conditions.set(PROGRAMMED, state, Timestamp::now());
            }
        }
        api.replace_status(&name.name, &PostParams::default(), &claim).await.map(drop)
    }
}
