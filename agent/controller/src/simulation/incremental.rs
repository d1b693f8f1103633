//! Every kind of change, to show that planning the work queue gives the same writes as planning everything.

use berth_api::{
    crd::{DEFAULT_CLASS, OUT_OF_SERVICE},
    names::{IP_RESOURCE, IS_NODE_BLOCK_CLASS, NODE_BLOCK, NODE_BLOCK_NAMESPACE, RESERVE_FIRST},
};
use berth_proto::annotations::{CLAIM, CLASS, OVN_IPAM_CLAIM};
use jiff::SignedDuration;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::support::{ALL, NOW, cluster, create, start};
use crate::testing::{ApiServer, Key, Kind};

const CLASSES: [&str; 4] = ["plain", "kept", "carved", "shared"];

/// Draws several small choices from one number.
struct Dice(usize);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        let face = self.0 % sides;
        self.0 /= sides;
        face
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.roll(among.len())].clone()
    }

    /// A key that names nothing if there is no object of the kind.
    fn existing(&mut self, server: &ApiServer, kind: Kind) -> Key {
        let mut names: Vec<_> = server.all(kind).map(|object| object.name.clone()).collect();
        names.resize(names.len().max(1), Default::default());
        Key { kind, name: self.pick(&names) }
    }
}

fn uid(server: &ApiServer, key: &Key) -> Value {
    server.get(key).map_or("gone".into(), |object| object["metadata"]["uid"].clone())
}

fn owners(server: &ApiServer, key: &Key) -> Value {
    json!([{"apiVersion": "v1", "kind": key.kind.resource().kind, "name": key.name.name, "uid": uid(server, key)}])
}

fn varied_cluster() -> ApiServer {
    let mut server = cluster();
    server.patch(&Kind::Class.key("", "plain"), &json!({"metadata": {"annotations": {DEFAULT_CLASS: "true"}}}));
    server.patch(&Kind::Class.key("", "kept"), &json!({"spec": {"retentionLease": "20s"}}));
    create(&mut server, Kind::Class, "shared", &json!({"ipFamily": "IPv4", "uniqueWithin": ["rack"]}));
    let marked = json!({"annotations": {IS_NODE_BLOCK_CLASS: "true"}});
    server.create(
        &Kind::Class.key("", "blocks"),
        json!({"metadata": marked, "spec": {"ipFamily": "IPv4", "prefixLength": 31}}),
    );
    create(&mut server, Kind::Pool, "shared", &json!({"cidr": "10.3.0.0/30", "classNames": ["shared"]}));
    create(&mut server, Kind::Pool, "blocks", &json!({"cidr": "10.2.0.0/29", "classNames": ["blocks"]}));
    add_rare_states(&mut server);
    server
}

/// States that chance seldom reaches. Each is at rest, and a change of just one other object ends that.
fn add_rare_states(server: &mut ApiServer) {
    let (set, [stuck, scaled, edited]) =
        (Kind::StatefulSet.key("n", "p"), ["stuck", "p-2", "edited"].map(|it| Kind::Pod.key("n", it)));
    for rack in ["a", "b"] {
        create(server, Kind::Claim, rack, &json!({"className": "shared", "scope": {"rack": rack}}));
    }
    let gates = json!({"schedulingGates": [{"name": RESERVE_FIRST}]});
    server.create(&set, json!({"spec": {"replicas": 4}}));
    for (pod, owners) in [(&scaled, owners(server, &set)), (&edited, json!([]))] {
        server.create(pod, json!({"metadata": {"annotations": {CLASS: "plain"}, "ownerReferences": owners}}));
    }
    assert!(start(server).settle(server, NOW));
    // A gated pod whose claims need different racks, for as long as a node has that label.
    server.create(&Kind::Node.key("", "x"), json!({"metadata": {"labels": {"rack": "a"}}}));
    server.create(&stuck, json!({"metadata": {"annotations": {CLAIM: "a,b"}}, "spec": gates}));
    // Generated claims that no pod names, and that only their owners keep.
    server.delete(&scaled);
    server.patch(&edited, &json!({"metadata": {"annotations": {CLASS: null, CLAIM: "c0"}}}));
    assert!(start(server).settle(server, NOW));
}

/// One thing that a user, an agent or Kubernetes does.
fn disturb(server: &mut ApiServer, what: u8, dice: &mut Dice) {
    let (number, rack, class) = (dice.roll(2), dice.pick(&["a", "b"]), dice.pick(&CLASSES));
    let (node, set) = (Kind::Node.key("", dice.pick(&["x", "y"])), Kind::StatefulSet.key("n", "p"));
    let (claim, ipam) = (format!("c{number}"), format!("i{number}"));
    match what {
        0 | 1 => {
            server.create(&Kind::Claim.key("n", &claim), json!({"spec": {"className": class, "scope": {"rack": rack}}}))
        }
        2..=5 => {
            let annotations =
                dice.pick(&[json!({}), json!({CLAIM: claim}), json!({CLASS: class}), json!({OVN_IPAM_CLAIM: ipam})]);
            let owners = dice.pick(&[json!([]), owners(server, &set)]);
            let spec = dice
                .pick(&[json!({"nodeName": node.name.name}), json!({"schedulingGates": [{"name": RESERVE_FIRST}]})]);
            let pod = json!({"metadata": {"annotations": annotations, "ownerReferences": owners}, "spec": spec});
            server.create(&Kind::Pod.key("n", &format!("p-{}", dice.roll(4))), pod)
        }
        6 => {
            let patches = [json!({"status": {"phase": "Failed"}}), json!({"spec": {"nodeName": node.name.name}})];
            server.patch(&dice.existing(server, Kind::Pod), &dice.pick(&patches))
        }
        7 => server.create(&Kind::IpamClaim.key("n", &ipam), json!({"spec": {"network": "", "interface": "eth0"}})),
        8 => {
            server.create(&set, json!({})).or_else(|| server.patch(&set, &json!({"spec": {"replicas": dice.roll(5)}})))
        }
        9..=11 => {
            let patch = dice.pick(&[
                json!({"metadata": {"labels": {"rack": rack}}}),
                json!({"metadata": {"labels": null}}),
                json!({"spec": {"taints": [{"key": OUT_OF_SERVICE, "effect": "NoExecute"}]}}),
                json!({"spec": {"taints": [], "podCIDRs": [format!("10.{}.0.0/30", number * 9)]}}),
                json!({"status": {"capacity": {IP_RESOURCE: "1"}}}),
            ]);
            server
                .create(&node, json!({"status": {"capacity": {IP_RESOURCE: "1"}}}))
                .or_else(|| server.patch(&node, &patch))
        }
        12 => {
            let metadata =
                json!({"labels": {NODE_BLOCK: uid(server, &node)}, "ownerReferences": owners(server, &node)});
            server.create(
                &Kind::Claim.key(NODE_BLOCK_NAMESPACE, &claim),
                json!({"metadata": metadata, "spec": {"className": "blocks"}}),
            )
        }
        13 | 14 => {
            let (key, node_uid) = (dice.existing(server, Kind::Claim), uid(server, &node));
            let container = if key.name.namespace == NODE_BLOCK_NAMESPACE { "" } else { "c" };
            let holder = json!({
                "nodeName": node.name.name, "nodeUID": node_uid, "containerID": container,
                "ifname": "", "podName": "p", "podUID": "",
            });
            server
                .get(&key)
                .is_some_and(|it| it["status"]["address"].is_string())
                .then(|| server.patch(&key, &json!({"status": {"holder": dice.pick(&[holder, Value::Null])}})))
                .flatten()
        }
        15..=19 => {
            let kinds = [
                Kind::Claim,
                Kind::Claim,
                Kind::Pod,
                Kind::Pod,
                Kind::Allocation,
                Kind::Mirror,
                Kind::IpamClaim,
                Kind::Node,
                Kind::StatefulSet,
            ];
            let kind = dice.pick(&kinds);
            server.delete(&dice.existing(server, kind))
        }
        // These cause a whole plan, which would hide a fault of the queue if they were frequent.
        _ => match dice.roll(8) {
            0 => server.patch(&Kind::Class.key("", class), &json!({"spec": {"announce": number == 0}})),
            1 => server.patch(&Kind::Pool.key("", "flat"), &json!({"spec": {"reservations": {"leading": number * 3}}})),
            2 => server.delete(&dice.existing(server, Kind::Pool)),
            3 => server.create(&Kind::ServiceCidr.key("", "s"), json!({"spec": {"cidrs": ["10.3.0.0/24"]}})),
            4 => server.delete(&Kind::ServiceCidr.key("", "s")),
            // A scope that is a number makes the object unreadable.
            _ => {
                let (kind, scope) = (dice.pick(&[Kind::Claim, Kind::Allocation]), dice.pick(&[json!(1), Value::Null]));
                server.patch(&dice.existing(server, kind), &json!({"spec": {"scope": {"bad": scope}}}))
            }
        },
    };
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..berth_proto::seeded() })]

    #[test]
    fn the_incremental_plan_is_the_whole_plan(events in vec((0..64_u8, any::<usize>()), 500)) {
        let mut server = varied_cluster();
        let mut controller = start(&server);
        for (what, number) in events {
            let dice = &mut Dice(number);
            match what {
                0..=20 => disturb(&mut server, what, dice),
                21..=23 => server.now += SignedDuration::from_secs(4),
                24..=29 => controller.advance(&mut server, number),
                // One change at a time, so that no other change queues an object by chance.
                30..=44 => {
                    for kind in Kind::ALL.into_iter().filter(|_| dice.roll(2) == 0) {
                        controller.watch(&server, kind, 1);
                    }
                    controller.verify(server.now);
                }
                _ => {
                    Kind::ALL.into_iter().filter(|_| dice.roll(8) > 0).for_each(|kind| controller.watch(&server, kind, ALL));
                    controller.plan(server.now);
                    for _ in 0..2 * controller.pending() {
                        controller.advance(&mut server, 0);
                    }
                }
            }
        }
    }
}
