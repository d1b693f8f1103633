//! An agent's watches. Each lags by itself, and misses changes when it lists again.

use std::collections::BTreeMap;

use berth_api::{
    crd::{IPClaim, IPClass},
    objects::{Node, Pod},
    watch::{Event, Name},
};
use berth_controller::testing::{ApiServer, Kind};
use kube::Resource;
use serde::de::DeserializeOwned;

use crate::{
    blocks::messages::{BlockClass, BlockEvent, OwnNode},
    claims::api::watch::{ClaimWatch, keep},
    cluster::{event::ClusterEvent, listed::Listed, watches::own_node_events},
};

pub const WATCHED: [Kind; 4] = [Kind::Claim, Kind::Node, Kind::Pod, Kind::Class];

#[derive(Default)]
pub struct Watches {
    /// The version that each has reached, once it has listed.
    positions: BTreeMap<Kind, u64>,
    claims: ClaimWatch,
    pub own_node: OwnNode,
}

impl Watches {
    pub fn have_listed(&self) -> bool {
        self.positions.len() == WATCHED.len()
    }

    pub fn disconnect(&mut self, kind: Kind) {
        self.positions.remove(&kind);
    }

    /// What the node's state hears from up to `most` changes of one kind.
    pub fn read(&mut self, server: &ApiServer, node_name: &str, kind: Kind, most: usize) -> Vec<ClusterEvent> {
        let mut heard = Vec::new();
        match kind {
            Kind::Claim => {
                let events = self.events(server, kind, most, |claim: IPClaim| Some(keep(&claim, node_name)));
                heard.extend(events.into_iter().flat_map(|event| self.claims.translate(event)));
            }
            Kind::Node => {
                for event in self.events(server, kind, most, Some::<Node>) {
                    let node = match event {
                        Event::Listed(mut listing) => listing.objects.remove(&Name::new("", node_name)),
                        Event::Changed { name, object, .. } if name.name == node_name => object,
                        _ => continue,
                    };
                    self.own_node = node.as_ref().map(OwnNode::of).unwrap_or_default();
                    heard.extend(own_node_events(node_name, node.as_ref()));
                }
            }
            Kind::Pod => {
                let need = |pod: Pod| pod.need().filter(|_| pod.node_name() == Some(node_name));
                let rename = |Name { namespace, name }| (namespace, name);
                heard.extend(
                    self.events(server, kind, most, need)
                        .into_iter()
                        .filter_map(|event| match event {
                            Event::Listed(listing) => Some(BlockEvent::Pods(Listed::of(listing, rename))),
                            Event::Changed { name, object, .. } => Some(BlockEvent::Pod(rename(name), object)),
                            _ => None,
                        })
                        .map(ClusterEvent::Blocks),
                );
            }
            // The classes never change.
            _ => {
                if let Some(Event::Listed(listing)) =
                    self.events(server, kind, 0, |it: IPClass| BlockClass::of(&it)).pop()
                {
                    heard.push(ClusterEvent::Blocks(BlockEvent::Classes(listing.objects.into_values().collect())));
                }
            }
        }
        heard
    }

    fn events<K: Resource<DynamicType = ()> + DeserializeOwned, T>(
        &mut self,
        server: &ApiServer,
        kind: Kind,
        most: usize,
        keep: impl Fn(K) -> Option<T>,
    ) -> Vec<Event<T>> {
        let Some(changes) = self.positions.get(&kind).and_then(|position| server.changes(kind, *position)) else {
            self.positions.insert(kind, server.version());
            return vec![Event::Listed(server.list(kind, keep))];
        };
        let changes = changes.take(most).inspect(|change| _ = self.positions.insert(kind, change.object.version));
        changes.map(|change| change.event(&keep)).collect()
    }
}
