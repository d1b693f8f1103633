use ipnet::Ipv4Net;
use proptest::{collection::vec, prelude::*};

use super::{space::Taken, *};

fn request(nodes: u64) -> Request {
    Request {
        size: Size::Nodes(nodes),
        pods_per_node: 110,
        mean_pods: None,
        services: 1000,
        headroom: amount::headroom("2").unwrap(),
        growth: 0,
        blocks: Blocks::Fixed,
        block_length: 29,
        spare: 4,
        in_use: Vec::new(),
        within: PRIVATE.into(),
        pods_within: Vec::new(),
        given: [None; 4],
    }
}

fn overlap(a: &Ipv4Net, b: &Ipv4Net) -> bool {
    a.contains(b) || b.contains(a)
}

/// A range within 10.0.0.0/20.
fn small_net() -> impl Strategy<Value = Ipv4Net> {
    (0..4096_u32, 21..=32_u8).prop_map(|(at, length)| Ipv4Net::new_assert((10 << 24 | at).into(), length).trunc())
}

#[test]
fn a_fixed_block_is_the_next_power_of_two_above_twice_the_pods() {
    for (pods_per_node, length) in
        [(1, 30), (8, 28), (9, 27), (16, 27), (32, 26), (64, 25), (110, 24), (128, 24), (256, 23)]
    {
        assert_eq!(
            plan(&Request { pods_per_node, ..request(3) }).unwrap().chosen.block_length,
            length,
            "{pods_per_node}"
        );
    }
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn the_first_free_range_is_the_one_that_a_scan_finds(used in vec(small_net(), 0..8), space in small_net(), length in 21..=28_u8) {
        let scanned = space.subnets(length).into_iter().flatten().find(|net| !used.iter().any(|it| overlap(it, net)));
        prop_assert_eq!(Taken::new(used).first_free(&[space], length), scanned);
    }

    #[test]
    fn any_plan_is_refused_or_has_least_ranges_that_suffice_and_overlap_nothing(
        (nodes, pods_per_node, services) in (0..=20_u32, 0..=16_u32, 0..=20_u32).prop_flat_map(|(a, b, c)| (1..=1_u64 << a, 1..=1_u64 << b, 1..=1_u64 << c)),
        (headroom, growth, block_length) in (1..=100_u8, 0..=1000_u64, 16..=31_u8),
        is_growing: bool,
        in_use in vec(small_net(), 0..8),
    ) {
        let blocks = if is_growing { Blocks::Growing } else { Blocks::Fixed };
        let headroom = amount::headroom(&headroom.to_string()).unwrap();
        let request = Request { pods_per_node, services, headroom, growth, blocks, block_length, in_use, ..request(nodes) };
        let Ok(plan) = plan(&request) else { return Ok(()) };
        for (at, (range, count)) in plan.ranges.iter().zip([plan.nodes, plan.nodes, plan.services, 1]).enumerate() {
            prop_assert!(range.serves >= count && Space::of(range.cidr) == Space::Private);
            let mut others = request.in_use.iter().chain(plan.ranges[..at].iter().map(|it| &it.cidr));
            prop_assert!(!others.any(|other| overlap(other, &range.cidr)));
            prop_assert!(range.cidr.contains(&range.bands.upper[1]) && range.bands.upper[0] <= range.bands.upper[1]);

            let mut halved = request.clone();
            halved.given[at] = Some(Ipv4Net::new_assert(range.cidr.network(), range.cidr.prefix_len() + 1));
            prop_assert!(super::plan(&halved).is_err());
        }
    }
}
