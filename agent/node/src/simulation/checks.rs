//! What must hold after every step, and once the faults have ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
};

use berth_api::{
    crd::IPClaim,
    objects::{MetadataExt, Node},
};
use berth_controller::testing::Kind;
use berth_proto::attachment::Key;

use super::{
    kernel::BLOCK_POOL,
    kubelet::Phase,
    world::{CLAIMS, NAMESPACE, World},
};

/// It also checks that no running pod has lost its veth or its addresses.
pub fn no_address_is_live_twice(world: &World) {
    let mut users = BTreeMap::new();
    for host in &world.hosts {
        for (key, veth) in &host.kernel.veths {
            for address in &veth.attachment.addresses {
                assert_eq!(users.insert(address, key), None, "{address} is live twice, also in {key}");
            }
        }
        for (key, sandbox) in &host.kubelet.sandboxes {
            if let Phase::Running(addresses) = &sandbox.phase {
                let live = host.kernel.veths.get(key).map(|veth| &veth.attachment.addresses);
                assert_eq!(live, Some(addresses), "the running sandbox {key} was cut off");
            }
        }
    }
}

pub fn no_block_is_exported_by_two_nodes(world: &World) {
    let mut blocks = BTreeSet::new();
    for block in world.hosts.iter().filter(|host| host.kernel.exports_blocks).flat_map(|host| &host.kernel.blocks) {
        assert!(blocks.insert(block), "two nodes export {block}");
    }
}

fn claims(world: &World) -> Vec<IPClaim> {
    world.server.all(Kind::Claim).map(|object| object.decode().unwrap()).collect()
}

/// The runtime, the kernel, the store and the API agree on who has what.
pub fn nothing_has_leaked(world: &World) {
    no_address_is_live_twice(world);
    let claims = claims(world);
    for host in &world.hosts {
        let (name, ledger, sandboxes) = (&host.name, host.disk.ledger(), &host.kubelet.sandboxes);
        assert_eq!(host.kubelet.unanswered, [].into(), "{name} left calls unanswered");
        assert_eq!(host.kernel.tombstones, [], "{name} left tombstones");
        assert!(sandboxes.values().all(|it| matches!(it.phase, Phase::Running(_))), "{name}: {sandboxes:#?}");
        let running: Vec<&Key> = sandboxes.keys().collect();
        assert_eq!(host.kernel.veths.keys().collect::<Vec<_>>(), running, "{name} leaked a veth");
        assert_eq!(ledger.attachments().map(|it| &it.key).collect::<Vec<_>>(), running, "{name} leaked a record");

        let held = claims.iter().filter(|claim| claim.holder().is_some_and(|holder| holder.node_name == *name));
        let held: BTreeSet<_> = held.map(|claim| claim.address().unwrap().0).collect();
        let blocks = ledger.blocks().iter().filter(|block| block.is_pooled()).map(|block| block.cidr());
        let carried = ledger.attachments().flat_map(|it| it.claimed.clone()).chain(blocks).collect();
        assert_eq!(held, carried, "the holds of {name} differ from what it carries");

        let node: Node = world.server.get(&Kind::Node.key("", name)).unwrap().decode().unwrap();
        assert!(node.capacity().is_some(), "{name} advertises no capacity");
    }
    let bound: Vec<_> = claims.iter().filter(|claim| claim.address().is_some()).collect();
    assert_eq!(world.server.all(Kind::Allocation).count(), bound.len(), "an allocation has no claim");
    for claim in bound.iter().filter(|claim| claim.holder().is_none()) {
        assert!(!claim.is_block() && !claim.metadata.is_deleting(), "claim {} is stuck", claim.metadata.name());
    }
}

/// With its pods gone each node keeps one block at most, and then every claim and every node serves a new pod.
pub fn all_comes_back_and_can_be_used_again(world: &mut World) {
    world.delete_pods(|_| true);
    world.recover();
    world.recover();
    nothing_has_leaked(world);
    for host in &world.hosts {
        let pooled = host.disk.ledger().blocks().iter().filter(|block| block.is_pooled()).count();
        assert!(host.kernel.veths.is_empty() && pooled <= 1, "{} keeps {pooled} blocks, or a veth", host.name);
    }
    for (at, claim) in CLAIMS.into_iter().enumerate() {
        assert!(world.server.get(&Kind::Claim.key(NAMESPACE, claim)).is_some());
        world.create_pod(&format!("claimant-{at}"), at, Some(claim));
        world.create_pod(&format!("plain-{at}"), at, None);
    }
    world.run_calmly(true);
    nothing_has_leaked(world);
    assert_eq!(world.hosts.each_ref().map(|host| host.kernel.veths.len()), [2; 3], "a new pod could not start");
}

/// Shows that the simulation reaches the states in which an address could be doubled.
#[derive(Default)]
pub struct Coverage {
    /// The node and the veth that last had each address.
    last_users: BTreeMap<IpAddr, (usize, Key)>,
    uses: u64,
    claim_moves: u64,
    block_moves: u64,
}

impl Coverage {
    pub fn observe(&mut self, world: &World) {
        for (at, host) in world.hosts.iter().enumerate() {
            for (key, veth) in &host.kernel.veths {
                let address = veth.attachment.addresses[0];
                if self.last_users.get(&address).is_some_and(|(_, last)| last == key) {
                    continue;
                }
                let has_moved = self.last_users.insert(address, (at, key.clone())).is_some_and(|(last, _)| last != at);
                let is_pooled = BLOCK_POOL.parse::<ipnet::IpNet>().unwrap().contains(&address);
                self.uses += 1;
                self.claim_moves += u64::from(has_moved && !veth.attachment.claimed.is_empty());
                self.block_moves += u64::from(has_moved && is_pooled);
            }
        }
    }

    pub fn end_episode(&mut self) {
        self.last_users.clear();
    }

    pub fn assert_that_addresses_moved(&self) {
        assert!(self.claim_moves > 0 && self.block_moves > 0, "too few steps to test anything: {self}");
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { uses, claim_moves, block_moves, .. } = self;
        write!(formatter, "{uses} veths; {claim_moves} claimed and {block_moves} pooled addresses moved between nodes")
    }
}
