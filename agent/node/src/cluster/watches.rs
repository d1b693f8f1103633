//! The watches of Kubernetes' own kinds: Nodes, this node's Pods, and the masquerade ConfigMap.

use berth_api::{
    names::{CONFIG, NAMESPACE},
    objects::{Node, Pod},
    watch::{Event, Name, Watch},
};
use berth_ipam::Pods;
use berth_proto::{
    list,
    notice::{Notice, Topic, Watched},
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;

use super::{event::ClusterEvent, listed::Listed, listener::Listener};
use crate::{
    blocks::{
        api::BlockApi,
        messages::{BlockEvent, OwnNode},
    },
    claims::messages::{ClaimEvent, NodeId},
    egress::messages::{EgressEvent, LabelledPod},
    health::reporter::{Reporter, SeenObject},
    network_policy::messages::{Object, OwnPod, Seen},
    routing::{messages::PeerTraits, peers::NodeFacts},
};

fn facts_of(node: &Node) -> NodeFacts {
    NodeFacts { addresses: node.peer_addresses(), blocks: node.blocks() }
}

/// What the node's state hears of its own Node, which is None if that is missing.
pub fn own_node_events(name: &str, node: Option<&Node>) -> [ClusterEvent; 3] {
    let own = node.map(OwnNode::of).unwrap_or_default();
    [
        ClusterEvent::Local(node.map(facts_of).unwrap_or_default()),
        ClusterEvent::Claims(ClaimEvent::ThisNode(NodeId { name: name.into(), uid: own.uid.clone() })),
        ClusterEvent::Blocks(BlockEvent::Node(own)),
    ]
}

pub async fn nodes(client: &Client, own_name: &str, listener: &impl Listener, reporter: &Reporter, blocks: &BlockApi) {
    let see_own = |node: Option<&Node>| {
        own_node_events(own_name, node).into_iter().for_each(|event| listener.see(event));
        blocks.capacity.see_node(node.map(OwnNode::of).unwrap_or_default());
        reporter.see_node(node);
    };
    // The own Node is passed on at once, so that pods need not wait for the rest of a long list.
    let keep = |node: Node| {
        if node.name() == own_name {
            see_own(Some(&node));
        } else {
            listener.see_traits(node.name(), Some(PeerTraits::of(&node)));
        }
        Some(facts_of(&node))
    };
    let each = |event| match event {
        Event::Listed(listing) => {
            let mut peers = Listed::of(listing, |it| it.name);
            if peers.objects.remove(own_name).is_none() && !peers.unreadable.contains(own_name) {
                see_own(None);
            }
            listener.see(ClusterEvent::Peers(peers));
        }
        Event::Changed { name, object, .. } if name.name != own_name => {
            if object.is_none() {
                listener.see_traits(&name.name, None);
            }
            listener.see(ClusterEvent::Peer(name.name, object))
        }
        Event::Changed { object: None, .. } => see_own(None),
        Event::Notices(notices) => listener.notify_of_watch(Watched::Nodes, notices),
        _ => {}
    };
    Watch::all(client.clone()).run(keep, each).await;
}

pub async fn pods(client: &Client, node_name: &str, listener: &impl Listener, reporter: &Reporter, blocks: &BlockApi) {
    let tell = |event| listener.see(ClusterEvent::Blocks(event));
    let rename = |Name { namespace, name }| (namespace, name);
    let keep = |pod: Pod| {
        if let Some(owner) = pod.metadata.owner_references.iter().flatten().find(|it| it.controller == Some(true)) {
            listener.see_owner(pod.identity().uid, format!("{}/{}", owner.kind, owner.name));
        }
        listener.see_own_pods(Seen::Object(Name::of(&pod.metadata), Some(Object::OwnPod(OwnPod::of(&pod)))));
        Some(((pod.need(), SeenObject::of_pod(&pod)), LabelledPod::of(&pod)))
    };
    let each = |event: Event<((Option<_>, SeenObject), LabelledPod)>| match event {
        Event::Listed(listing) => {
            listener.see_own_pods(Seen::Listed(listing.objects.keys().chain(listing.unreadable.keys()).collect()));
            let labelled = listing.objects.iter().map(|(name, (_, it))| (name.clone(), it.clone())).collect();
            let labelled = Listed { objects: labelled, unreadable: listing.unreadable.keys().cloned().collect() };
            listener.see_egress(EgressEvent::Pods(labelled));
            let Listed { objects, unreadable } = Listed::of(listing, rename);
            let needs: Pods =
                objects.iter().filter_map(|(name, ((need, _), _))| Some((name.clone(), need.clone()?))).collect();
            blocks.capacity.see_pods(needs.iter());
            tell(BlockEvent::Pods(Listed { objects: needs, unreadable }));
            reporter.see_pods(objects.into_iter().map(|(name, ((_, seen), _))| (name, seen)));
        }
        Event::Changed { name, object, .. } => {
            if object.is_none() {
                listener.see_own_pods(Seen::Object(name.clone(), None));
            }
            let (object, labelled) = object.unzip();
            listener.see_egress(EgressEvent::Pod(name.clone(), labelled));
            let (name, (need, seen)) = (rename(name), object.unzip());
            let need = need.flatten();
            blocks.capacity.see_pod(&name, need.as_ref());
            tell(BlockEvent::Pod(name.clone(), need));
            reporter.see(name, seen);
        }
        Event::Notices(notices) => listener.notify_of_watch(Watched::Pods, notices),
        _ => {}
    };
    Watch::all(client.clone()).fields(&format!("spec.nodeName={node_name}")).run(keep, each).await;
}

pub async fn config(client: &Client, listener: &impl Listener) {
    let configure = |map: Option<ConfigMap>| {
        let map = map.unwrap_or_default();
        let (files, misnamed) = config_files(&map);
        listener.notify(Topic::ConfigMapKey, misnamed);
        listener.configure(files, map.metadata.resource_version.unwrap_or_default());
    };
    let each = |event| match event {
        Event::Listed(listing) if listing.unreadable.is_empty() => configure(listing.objects.into_values().next()),
        Event::Changed { object, .. } => configure(object),
        Event::Notices(notices) => listener.notify_of_watch(Watched::ConfigMap, notices),
        _ => {}
    };
    Watch::namespaced(client.clone(), NAMESPACE).fields(&format!("metadata.name={CONFIG}")).run(Some, each).await;
}

/// The config's files, and a notice if the ConfigMap has keys but none of those.
fn config_files(map: &ConfigMap) -> (Vec<(String, Vec<u8>)>, Option<Notice>) {
    let text = map.data.iter().flatten().map(|(key, text)| (key, text.as_bytes()));
    let all: Vec<_> =
        text.chain(map.binary_data.iter().flatten().map(|(key, bytes)| (key, bytes.0.as_slice()))).collect();
    let wanted = all.iter().filter(|(key, _)| *key == "config" || key.starts_with("ip-masq"));
    let files: Vec<_> = wanted.map(|(key, bytes)| (format!("ConfigMap key {key}"), bytes.to_vec())).collect();
    let misnamed = (files.is_empty() && !all.is_empty()).then(|| {
        let keys = list(all.iter().take(5).map(|it| it.0));
        Notice::new(format!("the ConfigMap has no key named config, only {keys}, so the defaults apply")).fault()
    });
    (files, misnamed)
}
