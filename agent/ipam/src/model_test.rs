//! Drives the ledger through random ADDs, DELs, GCs, crashes and block changes, against a
//! reference that keeps every address in a list.

use std::{collections::BTreeMap, net::IpAddr};

use berth_proto::{
    attachment::{Attachment, Key, Sandbox},
    net::{Family, number},
    wire::Code,
};
use ipnet::IpNet;
use proptest::prelude::*;

use crate::{Ledger, Record, RecordId};

const BLOCKS: [&str; 5] = ["10.0.0.0/27", "10.0.1.0/29", "10.0.2.0/30", "fd00::/123", "fd00:1::/125"];

#[derive(Clone, Debug)]
enum Op {
    Add {
        pod: u8,
        request: Option<(usize, u8)>,
    },
    Del(u8),
    Gc {
        keep: u64,
    },
    /// The agent dies after it has stored an ADD and before the veth exists.
    CrashInAdd(u8),
    /// The agent dies after it has deleted a veth and before it has stored that.
    CrashInDel(u8),
    Restart,
    LoseStore,
    Blocks(Vec<usize>),
    Foreign(Vec<(usize, u8)>),
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let address = || (0..BLOCKS.len(), 0..32_u8);
    let op = prop_oneof![
        40 => (0..64_u8, proptest::option::weighted(0.2, address())).prop_map(|(pod, request)| Op::Add { pod, request }),
        15 => (0..64_u8).prop_map(Op::Del),
        1 => any::<u64>().prop_map(|keep| Op::Gc { keep }),
        2 => (0..64_u8).prop_map(Op::CrashInAdd),
        2 => (0..64_u8).prop_map(Op::CrashInDel),
        3 => Just(Op::Restart),
        1 => Just(Op::LoseStore),
        1 => proptest::sample::subsequence(vec![0, 1, 2, 3, 4], 0..=5).prop_shuffle().prop_map(Op::Blocks),
        1 => proptest::collection::vec(address(), 0..3).prop_map(Op::Foreign),
    ];
    proptest::collection::vec(op, 1..400)
}

fn key(pod: u8) -> Key {
    Key { container_id: pod.to_string(), ifname: "eth0".into() }
}

fn nth((block, offset): (usize, u8)) -> IpAddr {
    let base = BLOCKS[block].parse::<IpNet>().unwrap().addr();
    Family::of(base).address(number(base) + u128::from(offset))
}

/// The dynamic band, then the static one.
fn bands(block: IpNet) -> [Vec<IpAddr>; 2] {
    let all: Vec<IpAddr> = block.hosts().filter(|address| *address != block.network()).collect();
    let (lower, upper) = all.split_at(if all.len() > 16 { 16 } else { 0 });
    [upper.to_vec(), lower.to_vec()]
}

#[derive(Default)]
struct World {
    ledger: Ledger,
    disk: BTreeMap<RecordId, Record>,
    kernel: BTreeMap<Key, Attachment>,
    blocks: Vec<IpNet>,
    foreign: Vec<IpAddr>,
    /// When each address was last freed.
    freed: BTreeMap<IpAddr, usize>,
    clock: usize,
}

impl World {
    fn is_taken(&self, address: &IpAddr) -> bool {
        self.foreign.contains(address) || self.kernel.values().any(|live| live.addresses.contains(address))
    }

    fn note_freed(&mut self, addresses: Vec<IpAddr>) {
        for address in addresses {
            self.clock += 1;
            if self.blocks.iter().any(|block| block.contains(&address)) {
                self.freed.insert(address, self.clock);
            }
        }
    }

    fn commit(&mut self) {
        for (id, record) in std::mem::take(&mut self.ledger.journal).0 {
            match record {
                Some(record) => self.disk.insert(id, record),
                None => self.disk.remove(&id),
            };
        }
    }

    /// The free addresses of the band that must serve next: None with no block, empty when full.
    fn candidates(&self, family: Family) -> Option<Vec<IpAddr>> {
        let mut blocks = self.blocks.iter().filter(|block| family.has(block.addr())).peekable();
        blocks.peek()?;
        let free = |band: Vec<IpAddr>| band.into_iter().filter(|address| !self.is_taken(address)).collect::<Vec<_>>();
        Some(blocks.flat_map(|block| bands(*block)).map(free).find(|free| !free.is_empty()).unwrap_or_default())
    }

    fn add(&mut self, pod: u8, request: Option<IpAddr>) -> Option<Attachment> {
        let usable = |address| self.blocks.iter().any(|block| bands(*block).concat().contains(&address));
        let dynamic = Family::BOTH.into_iter().filter(|family| !request.is_some_and(|address| family.has(address)));
        let candidates: Vec<Vec<IpAddr>> = dynamic.filter_map(|family| self.candidates(family)).collect();
        let refusal = match request {
            Some(address) if !usable(address) => Some(Code::INVALID_CONFIG),
            Some(address) if self.is_taken(&address) => Some(Code::TAKEN),
            _ => candidates.iter().any(Vec::is_empty).then_some(Code::FULL),
        };
        let picked = self.ledger.pick(request.as_slice());
        assert_eq!(picked.as_ref().err().map(|failure| failure.code), refusal);
        let addresses = picked.ok()?;
        assert_eq!(addresses.len(), candidates.len() + request.iter().count());
        assert!(request.is_none_or(|address| addresses.contains(&address)));
        for free in candidates {
            let chosen = free.iter().find(|address| addresses.contains(address)).expect("a free address of the band");
            assert_eq!(self.freed.get(chosen), free.iter().map(|address| self.freed.get(address)).min().unwrap());
        }
        let attachment =
            Attachment { key: key(pod), addresses, claimed: Vec::new(), mtu: 1500, sandbox: Sandbox::default() };
        let attached = self.ledger.attach(attachment.clone());
        assert_eq!(attached.is_err(), self.kernel.contains_key(&key(pod)));
        self.commit();
        attached.ok().map(|()| attachment)
    }

    fn del(&mut self, pod: u8) {
        let live = self.kernel.remove(&key(pod));
        assert_eq!(self.ledger.detach(&key(pod)), live);
        self.note_freed(live.map_or(Vec::new(), |live| live.addresses));
    }

    fn restart(&mut self) {
        self.ledger = Ledger::restore(&self.disk.values().cloned().collect::<Vec<_>>());
        assert_eq!(self.ledger.recover(self.kernel.values().cloned().collect()), []);
        self.ledger.set_blocks(&self.blocks);
        self.set_foreign(self.foreign.clone());
    }

    fn set_foreign(&mut self, addresses: Vec<IpAddr>) {
        self.foreign = addresses;
        let freed = self.ledger.set_foreign(self.foreign.iter().map(|address| (*address, "another".into())).collect());
        self.note_freed(freed);
    }

    fn step(&mut self, op: Op) {
        match op {
            Op::Add { pod, request } => {
                let added = self.add(pod, request.map(nth));
                self.kernel.extend(added.map(|attachment| (key(pod), attachment)));
            }
            Op::Del(pod) => self.del(pod),
            Op::Gc { keep } => (0..64).filter(|pod| keep >> pod & 1 == 0).for_each(|pod| self.del(pod)),
            Op::CrashInAdd(pod) => {
                let lost = self.add(pod, None);
                self.note_freed(lost.map_or(Vec::new(), |lost| lost.addresses));
                self.restart();
            }
            Op::CrashInDel(pod) => {
                let lost = self.kernel.remove(&key(pod));
                self.note_freed(lost.map_or(Vec::new(), |lost| lost.addresses));
                self.restart();
            }
            Op::Restart => self.restart(),
            Op::LoseStore => {
                self.disk.clear();
                self.freed.clear();
                self.restart();
            }
            Op::Blocks(indexes) => {
                let wanted: Vec<IpNet> = indexes.into_iter().map(|index| BLOCKS[index].parse().unwrap()).collect();
                self.blocks.retain(|block| wanted.contains(block));
                self.freed.retain(|address, _| self.blocks.iter().any(|block| block.contains(address)));
                self.blocks.extend(self.ledger.set_blocks(&wanted));
                assert_eq!(self.blocks.len(), wanted.len());
            }
            Op::Foreign(addresses) => self.set_foreign(addresses.into_iter().map(nth).collect()),
        }
        self.commit();
    }

    fn check(&self) {
        assert!(self.ledger.attachments().eq(self.kernel.values()));
        let mut held: Vec<IpAddr> = self.kernel.values().flat_map(|live| live.addresses.clone()).collect();
        held.sort();
        assert!(held.windows(2).all(|pair| pair[0] != pair[1]), "doubled: {held:?}");
        assert_eq!(self.ledger.blocks().len(), self.blocks.len());
        for (block, cidr) in self.ledger.blocks().iter().zip(&self.blocks) {
            let all = bands(*cidr).concat();
            let used =
                all.iter().filter(|address| held.binary_search(address).is_ok() || self.foreign.contains(address));
            assert_eq!(
                (block.cidr(), block.capacity(), block.used()),
                (*cidr, all.len() as u128, used.count() as u128)
            );
        }
    }
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn no_history_doubles_or_leaks_an_address_or_reuses_one_early(ops in ops()) {
        let mut world = World::default();
        world.step(Op::Blocks(vec![0, 1, 3, 4]));
        for op in ops {
            world.step(op);
            world.check();
        }
    }
}
