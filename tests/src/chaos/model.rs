//! What the node should hold, worked out with none of the agent's code.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::lab::{Family, Pod, Status, condition};

/// Small, so that they fill. The first IPv4 block always stays, as the pods with the traffic are in it.
pub const BLOCKS: [&[&str]; 4] = [
    &["10.244.1.0/28", "10.244.1.32/28", "fd00:244:1::/64"],
    &["10.244.1.0/28", "10.244.1.64/27", "fd00:244:1::/64"],
    &["10.244.1.0/28", "10.244.1.32/28", "10.244.1.16/29", "fd00:244:1::/64"],
    &["10.244.1.0/28", "fd00:244:1::/64"],
];

pub struct Model {
    blocks: Vec<IpNet>,
    /// They carry the traffic, and nothing is done to them.
    pub residents: Vec<Pod>,
    pub pods: Vec<Pod>,
}

impl Model {
    pub fn new(blocks: &[&str], residents: Vec<Pod>) -> Self {
        let mut model = Self { blocks: Vec::new(), residents, pods: Vec::new() };
        model.set_blocks(blocks);
        model
    }

    pub fn set_blocks(&mut self, blocks: &[&str]) {
        self.blocks = blocks.iter().map(|block| block.parse().expect("a CIDR")).collect();
    }

    pub fn live(&self) -> impl Iterator<Item = &Pod> {
        self.residents.iter().chain(&self.pods)
    }

    fn can_give(&self, address: IpAddr) -> bool {
        let is_reserved =
            |block: &IpNet| address == block.network() || address.is_ipv4() && address == block.broadcast();
        self.blocks.iter().any(|block| block.contains(&address) && !is_reserved(block))
    }

    /// How many more pods fit. IPv4 is the scarce family.
    pub fn room(&self) -> usize {
        let blocks = self.blocks.iter().filter(|block| block.addr().is_ipv4());
        let capacity: usize = blocks.map(|block| block.hosts().count()).sum();
        capacity - self.live().filter(|pod| self.can_give(pod.ip(Family::V4))).count()
    }

    pub fn admit(&mut self, pod: Pod) {
        for address in Family::BOTH.map(|family| pod.ip(family)) {
            assert!(self.can_give(address), "{address} is not usable in {:?}", self.blocks);
        }
        self.pods.push(pod);
    }

    /// The status must call exactly the pods outside the blocks stranded.
    pub fn check_conditions(&self, status: &Status) {
        for pod in self.live() {
            let wanted = if self.can_give(pod.ip(Family::V4)) { "Stored" } else { "BlockWithdrawn" };
            assert_eq!(condition(status.attachment(pod), "Allocated").1, wanted, "{}", status.attachment(pod));
        }
    }
}
