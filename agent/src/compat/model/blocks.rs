use std::{collections::BTreeMap, net::IpAddr};

pub use berth_ipam::{PodName, supply::Settings};
use berth_node::blocks::messages::BlockEvent;
pub use berth_node::blocks::messages::{BlockClaim, BlockClass, BlockRequest as Errand, Classes, Offer, OwnNode};
use berth_proto::annotations::Annotations;

use crate::compat::convert::{maybe, values};

old_struct! {
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    PodNeed = berth_ipam::PodNeed { uid: String, request: u64, uses_block: bool, address: Option<IpAddr> }
    added { annotations: Annotations::default() }
}

#[deprecated = "kept only for older programs"]
pub type Pods = BTreeMap<PodName, PodNeed>;

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
pub enum News {
    Node(OwnNode),
    Classes(Classes),
    Claims(BTreeMap<String, BlockClaim>),
    Pods(Pods),
    Pod(PodName, Option<PodNeed>),
    Recounted { ticket: u64, node: OwnNode, pods: Pods },
}

impl From<BlockEvent> for News {
    fn from(event: BlockEvent) -> Self {
        match event {
            BlockEvent::Node(node) => Self::Node(node),
            BlockEvent::Classes(classes) => Self::Classes(classes),
            BlockEvent::Claims(claims) => Self::Claims(claims),
            BlockEvent::Pods(pods) => Self::Pods(values(pods.objects)),
            BlockEvent::Pod(name, need) => Self::Pod(name, maybe(need)),
            BlockEvent::Recounted { ticket, node, pods } => Self::Recounted { ticket, node, pods: values(pods) },
        }
    }
}

impl From<News> for BlockEvent {
    fn from(news: News) -> Self {
        match news {
            News::Node(node) => Self::Node(node),
            News::Classes(classes) => Self::Classes(classes),
            News::Claims(claims) => Self::Claims(claims),
            News::Pods(pods) => Self::Pods(values(pods).into()),
            News::Pod(name, need) => Self::Pod(name, maybe(need)),
            News::Recounted { ticket, node, pods } => Self::Recounted { ticket, node, pods: values(pods) },
        }
    }
}
