//! ADD's result, in the version that the runtime asked for. Pure.

use berth_proto::{
    net::Family,
    wire::{Add, Attached, Code, Failure},
};
use ipnet::IpNet;
use serde_json::{Map, Value, json};

/// Extends the result of the plugins before this one.
pub fn success(version: &str, previous: Option<Map<String, Value>>, add: &Add, attached: &Attached) -> Value {
    let mut result = previous.unwrap_or_default();
    let mut extend = |name: &str, items: Vec<Value>| {
        let mut list = result.get(name).and_then(Value::as_array).cloned().unwrap_or_default();
        list.extend(items);
        let len = list.len();
        result.insert(name.into(), list.into());
        len
    };
    let mut interfaces = vec![
        json!({"name": attached.host_interface, "mac": attached.host_mac}),
        json!({"name": add.key.ifname, "mac": attached.pod_mac, "sandbox": add.sandbox.netns}),
    ];
    if version >= "1.1.0" {
        interfaces.iter_mut().for_each(|interface| interface["mtu"] = attached.mtu.into());
    }
    let pod_interface = extend("interfaces", interfaces) - 1;
    let ip = |address: &std::net::IpAddr| {
        let family = Family::of(*address);
        let mut ip = json!({"address": IpNet::from(*address), "gateway": family.gateway(), "interface": pod_interface});
        if version < "1.0.0" {
            ip["version"] = family.pick("4", "6").into();
        }
        ip
    };
    extend("ips", attached.addresses.iter().map(ip).collect());
    extend(
        "routes",
        attached.gateways.iter().map(|via| json!({"dst": Family::of(*via).everything(), "gw": via})).collect(),
    );
    result.entry("dns").or_insert(json!({}));
    result.insert("cniVersion".into(), version.into());
    result.into()
}

/// CHECK: the runtime's record of the ADD must still be true.
pub fn compare(previous: &Map<String, Value>, attached: &Attached) -> Result<(), Failure> {
    let ips = previous.get("ips").and_then(Value::as_array).into_iter().flatten();
    let recorded: Vec<IpNet> = ips.filter_map(|ip| ip["address"].as_str()?.parse().ok()).collect();
    match attached.addresses.iter().find(|address| !recorded.iter().any(|it| it.addr() == **address)) {
        Some(address) => Err(Code::KERNEL.because(format!("the pod has {address}, which prevResult does not list"))),
        None => Ok(()),
    }
}
