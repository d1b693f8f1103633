//! While a machine was off, its Node may have been deleted and its blocks given to another.
//! So after a reboot the stored blocks serve no pod until the API has confirmed them.

use std::time::{Duration, Instant};

use berth_ipam::Block;

use crate::owner::Owner;

/// With no API server, a kubelet that has just started runs static pods alone, and those must not wait for ever.
const PATIENCE: Duration = Duration::from_secs(60);
const PENDING: &str = "confirmation";
pub(crate) const CONFIRMATION: &str = "the API server to confirm this node's blocks after a reboot";

impl Owner {
    /// Call before the blocks get their routes, whose absence is what shows a reboot.
    pub(crate) fn doubt_blocks(&mut self, has_routes: bool) {
        if !has_routes && !self.ledger.blocks().is_empty() {
            // On disk too, since the next start would find the routes.
            self.note_blocks(|memory| memory.is_doubted = true);
            self.blocks.memory.is_doubted = true;
        }
        if self.blocks.memory.is_doubted {
            self.blocks.doubted_until = Some(Instant::now() + PATIENCE);
            self.board.set_pending(PENDING, Some(format!("waiting for {CONFIRMATION}")));
        }
    }

    pub(crate) fn are_blocks_doubted(&self) -> bool {
        self.blocks.doubted_until.is_some()
    }

    /// Whether the Node has been seen, and the claims of any pooled blocks.
    pub(super) fn knows_blocks(&self) -> bool {
        self.blocks.node.is_some()
            && (self.blocks.claims.is_some() || !self.ledger.blocks().iter().any(Block::is_pooled))
    }

    pub(super) fn end_doubt(&mut self) {
        if self.blocks.doubted_until.is_some_and(|until| self.knows_blocks() || Instant::now() >= until) {
            self.blocks.doubted_until = None;
            self.note_blocks(|memory| memory.is_doubted = false);
            self.board.set_pending(PENDING, None);
        }
    }
}
