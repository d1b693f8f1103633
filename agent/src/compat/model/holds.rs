use std::collections::BTreeMap;

pub use berth_node::claims::messages::{ClaimFacts, ClaimName, Hold, NodeId, Span, first_addresses};
use berth_node::{
    claims::messages::{self, ClaimEvent, ClaimWrite},
    cluster::command::ApiCommand,
};
pub use berth_proto::net::interface_address;
use berth_proto::{
    attachment::{Key, PodRef},
    wire::Failure,
};

use super::{
    attachment::Attachment,
    blocks::{Errand, Offer},
    condition::State,
};
use crate::compat::convert::copy;

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum News {
    ThisNode(NodeId),
    Claims(BTreeMap<ClaimName, ClaimFacts>),
    Claim(ClaimName, Option<ClaimFacts>),
    Allocations(BTreeMap<String, Span>),
    Allocation(String, Option<Span>),
    Taken { ticket: u64, outcome: Result<Vec<(ClaimName, u64)>, Failure> },
}

impl From<ClaimEvent> for News {
    fn from(event: ClaimEvent) -> Self {
        match event {
            ClaimEvent::ThisNode(node) => Self::ThisNode(node),
            ClaimEvent::Claims(claims) => Self::Claims(claims.objects),
            ClaimEvent::Claim(name, facts) => Self::Claim(name, facts),
            ClaimEvent::Allocations(spans) => Self::Allocations(spans.objects),
            ClaimEvent::Allocation(name, span) => Self::Allocation(name, span),
            ClaimEvent::Taken { ticket, outcome } => Self::Taken { ticket, outcome },
        }
    }
}

impl From<News> for ClaimEvent {
    fn from(news: News) -> Self {
        match news {
            News::ThisNode(node) => Self::ThisNode(node),
            News::Claims(claims) => Self::Claims(claims.into()),
            News::Claim(name, facts) => Self::Claim(name, facts),
            News::Allocations(spans) => Self::Allocations(spans.into()),
            News::Allocation(name, span) => Self::Allocation(name, span),
            News::Taken { ticket, outcome } => Self::Taken { ticket, outcome },
        }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum Order {
    Take { ticket: u64, key: Key, pod: PodRef },
    Write { claim: ClaimName, version: u64, what: Write },
    Offer(Offer),
    Errands(Vec<Errand>),
}

impl From<ApiCommand> for Order {
    fn from(command: ApiCommand) -> Self {
        match command {
            ApiCommand::Take { ticket, key, pod } => Self::Take { ticket, key, pod },
            ApiCommand::Write { claim, version, what } => Self::Write { claim, version, what: what.into() },
            ApiCommand::Offer(offer) => Self::Offer(offer),
            ApiCommand::Blocks(requests) => Self::Errands(requests),
        }
    }
}

impl From<Order> for ApiCommand {
    fn from(order: Order) -> Self {
        match order {
            Order::Take { ticket, key, pod } => Self::Take { ticket, key, pod },
            Order::Write { claim, version, what } => Self::Write { claim, version, what: what.into() },
            Order::Offer(offer) => Self::Offer(offer),
            Order::Errands(errands) => Self::Blocks(errands),
        }
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum Write {
    Release,
    Show(State, serde_json::Value),
}

impl From<ClaimWrite> for Write {
    fn from(write: ClaimWrite) -> Self {
        match write {
            ClaimWrite::Release => Self::Release,
            ClaimWrite::Show(state, network_status) => Self::Show(state.into(), network_status),
        }
    }
}

impl From<Write> for ClaimWrite {
    fn from(write: Write) -> Self {
        match write {
            Write::Release => Self::Release,
            Write::Show(state, network_status) => Self::Show(state.into(), network_status),
        }
    }
}

#[deprecated = "kept only for older programs"]
pub fn network_status(attachment: &Attachment) -> serde_json::Value {
    messages::network_status(&copy(attachment))
}
