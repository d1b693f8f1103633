use berth_dataplane::inspect::{Device, Route};
use berth_proto::{kernel::MAIN_TABLE, status::BlockStatus};

use super::*;

fn healthy() -> Facts {
    Facts {
        kernel: "6.8.0-1-generic".into(),
        table: Some(true),
        blocks: vec!["10.244.1.0/24".parse().unwrap()],
        ..Facts::default()
    }
}

/// The check and severity of each finding after `change`.
fn after(change: impl FnOnce(&mut Facts)) -> Vec<String> {
    let mut facts = healthy();
    change(&mut facts);
    findings(&facts).iter().map(|it| format!("{} {:?}", it.check, it.severity)).collect()
}

#[test]
fn only_a_kernel_known_to_be_old_is_a_finding() {
    assert_eq!(after(|facts| facts.kernel = "5.15.0-aws".into()), ["kernel Warning"]);
    for release in ["6.1.0", "6.12", "10.0", "", "odd"] {
        assert_eq!(after(|facts| facts.kernel = release.into()), [""; 0], "{release}");
    }
    assert_eq!(after(|facts| facts.blocks.push("fd00::/64".parse().unwrap())), ["kernel Fault"]);
}

#[test]
fn conntrack_is_a_warning_and_then_a_fault_as_it_fills() {
    let with = |count, max| {
        after(|facts| {
            facts.sysctls = [("netfilter/nf_conntrack_count", count), ("netfilter/nf_conntrack_max", max)].into()
        })
    };
    assert_eq!([with(79, 100), with(5, 0)].concat(), [""; 0]);
    assert_eq!([with(80, 100), with(95, 100)].concat(), ["conntrack Warning", "conntrack Fault"]);
}

#[test]
fn headroom_is_summed_over_a_familys_blocks_and_ipv6_does_not_overflow() {
    let with = |blocks: &[(&str, u128, u128)]| {
        let block = |(cidr, used, capacity): &(&str, u128, u128)| -> BlockStatus {
            let block = serde_json::json!({"cidr": cidr, "used": used.to_string(), "capacity": capacity.to_string()});
            serde_json::from_value(block).unwrap()
        };
        after(|facts| facts.agent.as_mut().unwrap().blocks = blocks.iter().map(block).collect())
    };
    assert_eq!(with(&[("10.0.0.0/28", 13, 14), ("fd00::/8", 13, u128::MAX)]), ["addresses Warning"]);
    assert_eq!(with(&[("10.0.0.0/28", 14, 14), ("10.0.1.0/28", 1, 16)]), [""; 0]);
}

#[test]
fn a_node_that_gets_blocks_as_it_needs_them_is_meant_to_be_nearly_full() {
    let status =
        serde_json::json!({"grows": true, "blocks": [{"cidr": "10.0.0.0/28", "used": "15", "capacity": "16"}]});
    assert_eq!(after(|facts| facts.agent = Ok(serde_json::from_value(status).unwrap())), [""; 0]);
}

#[test]
fn a_summary_route_is_no_overlap_and_an_earlier_plugins_bridge_is_no_fault() {
    let with = |to: &str, via: Option<[u8; 4]>, kind: &str| {
        after(|facts| {
            let (to, via, device) = (to.parse().unwrap(), via.map(Into::into), Some("dev".into()));
            facts.network.routes.push(Route { table: MAIN_TABLE, to, metric: 0, device, via, ours: false });
            facts.network.devices.push(Device { name: "dev".into(), kind: kind.into(), ..Device::default() });
        })
    };
    assert_eq!([with("10.0.0.0/8", Some([192, 0, 2, 1]), ""), with("10.244.1.9/32", None, "veth")].concat(), [""; 0]);
    assert_eq!(with("10.244.1.0/24", None, "bridge"), ["ranges Warning"]);
    assert_eq!(with("10.244.0.0/16", None, "bridge"), ["ranges Fault"]);
    assert_eq!(with("10.244.1.128/25", Some([192, 0, 2, 1]), ""), ["ranges Fault"]);
}
