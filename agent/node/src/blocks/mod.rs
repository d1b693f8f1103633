//! The node's blocks: it gets them, gives them back, and says how many pods they serve. Pure: `api` makes the writes.
//!
//! Each review works out afresh all that the API should be told, so nothing depends on one write's outcome.

pub mod api;
mod claims;
mod families;
pub mod messages;
pub mod reserved;
mod review;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_ipam::{
    Ledger, Usage,
    supply::{self, Supply},
};
use berth_proto::net::Family;
use ipnet::IpNet;

use self::messages::{BlockClaim, BlockRequest, Offer, OwnNode, SavedBlocks};
use crate::{
    attachments::messages::Wait,
    health::update::Update,
    routing::{messages::RoutingCommand, peers::NodeFacts},
    state::context::{Context, Signal, Timer},
    store::messages::{BatchId, Note, StoreEvent},
};

/// Events come in bursts, and one review serves for all.
const REVIEW_DELAY: Duration = Duration::from_millis(20);
/// With no API server, a kubelet that has just started runs static pods alone, and those must not wait for ever.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(60);
const CONFIRMATION: &str = "confirmation";

/// What is known of the node before the API server has answered.
pub enum BlocksAtBoot {
    /// From the flags. There is no cluster.
    Standalone(NodeFacts),
    /// From berth's routes and tunnel, which a reboot takes away.
    InKernel { node: NodeFacts, pooled: Vec<IpNet> },
}

pub struct Blocks {
    supply: Supply,
    saved: SavedBlocks,
    /// The batch with the last change to `saved`, until that is durable.
    saving: Option<BatchId>,
    /// The Node's addresses and podCIDRs.
    local: NodeFacts,
    node_name: String,
    node: Option<OwnNode>,
    /// The claims for this node's blocks, by name. None until they are listed.
    claims: Option<BTreeMap<String, BlockClaim>>,
    /// Why a family gets no more blocks.
    refusals: BTreeMap<Family, String>,
    /// The releasable blocks for which a recount was asked, and its ticket.
    recount: (u64, Vec<IpNet>),
    /// When an ADD first found no free address.
    empty_since: Option<Instant>,
    /// While a machine was off, its Node may have been deleted and its blocks given to another. So after a reboot
    /// the stored blocks serve no pod until the API has confirmed them, or until this time.
    unconfirmed_until: Option<Instant>,
    /// What the API was last asked for.
    offer: Option<Offer>,
    requests: Vec<BlockRequest>,
}

impl Blocks {
    pub fn start(
        settings: supply::Settings,
        boot: BlocksAtBoot,
        stored_node: Option<NodeFacts>,
        saved: SavedBlocks,
        cx: &mut Context,
    ) -> Self {
        let mut blocks = Self {
            supply: Supply::new(settings),
            saved,
            saving: None,
            local: NodeFacts::default(),
            node_name: String::new(),
            node: None,
            claims: None,
            refusals: BTreeMap::new(),
            recount: (0, Vec::new()),
            empty_since: None,
            unconfirmed_until: None,
            offer: None,
            requests: Vec::new(),
        };
        let local = match boot {
            BlocksAtBoot::Standalone(node) => {
                blocks.saved = SavedBlocks::default();
                leave_cluster(&mut cx.ledger);
                node
            }
            BlocksAtBoot::InKernel { node, pooled } => {
                blocks.await_confirmation(node.blocks.is_empty() && pooled.is_empty(), cx);
                stored_node.unwrap_or_else(|| {
                    pooled.into_iter().for_each(|block| _ = cx.ledger.add_pooled(block));
                    node
                })
            }
        };
        blocks.replace_local(local, cx);
        blocks
    }

    fn await_confirmation(&mut self, lacks_routes: bool, cx: &mut Context) {
        if lacks_routes && !cx.ledger.blocks().is_empty() {
            // Saved, since the next start would find the routes and not know of the reboot.
            self.save(cx, |saved| saved.is_unconfirmed = true);
        }
        if self.saved.is_unconfirmed {
            self.unconfirmed_until = Some(cx.now + CONFIRMATION_TIMEOUT);
            cx.show(Update::Pending(CONFIRMATION, Some(format!("waiting for {}", Wait::Confirmation))));
        }
    }

    pub fn are_unconfirmed(&self) -> bool {
        self.unconfirmed_until.is_some()
    }

    /// Whether the Node has been seen, and the claims of any pooled blocks.
    fn are_known(&self, ledger: &Ledger) -> bool {
        self.node.is_some() && (self.claims.is_some() || !ledger.blocks().iter().any(|block| block.is_pooled()))
    }

    fn confirm(&mut self, cx: &mut Context) {
        if self.unconfirmed_until.is_some_and(|until| self.are_known(&cx.ledger) || cx.now >= until) {
            self.unconfirmed_until = None;
            self.save(cx, |saved| saved.is_unconfirmed = false);
            cx.show(Update::Pending(CONFIRMATION, None));
            cx.signal(Signal::Wake(Wait::Confirmation));
            cx.signal(Signal::BlocksChanged);
        }
    }

    pub fn set_node_name(&mut self, name: &str) {
        name.clone_into(&mut self.node_name);
    }

    pub fn set_local(&mut self, local: NodeFacts, cx: &mut Context) {
        if local != self.local {
            self.replace_local(local, cx);
        }
    }

    fn replace_local(&mut self, local: NodeFacts, cx: &mut Context) {
        cx.store.note(Note::Node(local.clone()));
        self.local = local;
        self.use_pod_cidrs(cx);
    }

    /// Gives the ledger the Node's podCIDRs, less those that are retired.
    fn use_pod_cidrs(&self, cx: &mut Context) {
        let cidrs: Vec<_> = self.local.blocks.iter().copied().filter(|it| !self.saved.retired.contains(it)).collect();
        cx.ledger.set_blocks(&cidrs);
        cx.signal(Signal::BlocksChanged);
    }

    pub fn for_routing(&self, cx: &Context) -> RoutingCommand {
        let (addresses, pooled) = (self.local.addresses.clone(), self.pooled_families(&cx.ledger));
        RoutingCommand::Local { addresses, blocks: cx.block_cidrs(), pooled, are_confirmed: !self.are_unconfirmed() }
    }

    pub fn review_soon(&self, cx: &mut Context) {
        cx.after(REVIEW_DELAY, Timer::ReviewBlocks);
    }

    fn save(&mut self, cx: &mut Context, change: impl FnOnce(&mut SavedBlocks)) {
        let before = self.saved.clone();
        change(&mut self.saved);
        if self.saved != before {
            self.saving = Some(cx.store.note(Note::Blocks(self.saved.clone())));
        }
    }

    pub fn see_store(&mut self, event: &StoreEvent, cx: &mut Context) {
        if let StoreEvent::Synced(batch, Ok(())) = event
            && self.saving.take_if(|saving| *saving <= *batch).is_some()
        {
            self.review_soon(cx);
        }
    }
}

/// Without a cluster no block is pooled, and none is on its way back.
fn leave_cluster(ledger: &mut Ledger) {
    for (cidr, is_pooled) in ledger.blocks().iter().map(|it| (it.cidr(), it.is_pooled())).collect::<Vec<_>>() {
        if is_pooled { ledger.remove_block(cidr) } else { ledger.set_usage(cidr, Usage::Open) }
    }
}
