//! Finds the two ends that a question names.

use std::net::IpAddr;

use berth_policy::explain::facts::LocalPod;
use berth_proto::{clip, explain::Target, list, net::Family};

/// A namespace, a slash and a name.
const MAX_NAME: usize = 63 + 1 + 253;
/// The shortest start of a container ID that names it.
const MIN_ID: usize = 8;
const SUGGESTIONS: usize = 3;

fn bare(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, name)| name)
}

/// The name and addresses of the pod that `text` names, if it names any.
fn pod(text: &str, pods: &[LocalPod]) -> Result<Option<(String, Vec<IpAddr>)>, String> {
    let exact: Vec<_> = pods.iter().filter(|pod| pod.name == text || pod.container_id == text).collect();
    let is_near =
        |pod: &&LocalPod| bare(&pod.name) == text || (text.len() >= MIN_ID && pod.container_id.starts_with(text));
    let found = if exact.is_empty() { pods.iter().filter(is_near).collect() } else { exact };
    let Some(first) = found.first() else { return Ok(None) };
    if found.iter().any(|pod| pod.name != first.name) {
        let names = list(found.iter().take(SUGGESTIONS).map(|pod| &pod.name));
        return Err(format!("{text:?} could be any of {names}; write NAMESPACE/POD"));
    }
    Ok(Some((first.name.clone(), found.iter().flat_map(|pod| pod.addresses.iter().copied()).collect())))
}

pub fn sender(text: &str, pods: &[LocalPod], masquerade_only: bool) -> Result<(String, Vec<IpAddr>), String> {
    let text = text.trim();
    if !(1..=MAX_NAME).contains(&text.len()) {
        return Err(format!("name the pod as NAMESPACE/POD or by its address, in at most {MAX_NAME} bytes"));
    }
    if let Ok(address) = text.parse::<IpAddr>().map(|address| address.to_canonical()) {
        let Some(pod) = pods.iter().find(|pod| pod.addresses.contains(&address)) else {
            return Ok((address.to_string(), vec![address]));
        };
        return Ok((pod.name.clone(), [address].into_iter().chain(pod.addresses.iter().copied()).collect()));
    }
    if masquerade_only {
        return Err(format!("this agent only masquerades and knows no pods; give the address of {text:?} instead"));
    }
    pod(text, pods)?.ok_or_else(|| {
        let likeness = |name: &str| strsim::jaro_winkler(name, text).min(strsim::jaro_winkler(bare(name), bare(text)));
        let score = |name: &str| if bare(name).starts_with(bare(text)) { 1.0 } else { likeness(name) };
        let mut near: Vec<_> = pods.iter().map(|pod| (score(&pod.name), &pod.name)).filter(|it| it.0 > 0.8).collect();
        near.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        near.dedup();
        let hint = match near.is_empty() {
            true => "`berth status` lists this node's pods, and `kubectl berth explain` finds a pod's node".into(),
            false => format!("did you mean {}?", list(near.iter().take(SUGGESTIONS).map(|it| it.1))),
        };
        format!("no pod {text:?} is attached on this node; {hint}")
    })
}

/// A pod's name stands for its address in the first of the sender's families that it has.
pub fn destination(text: &str, pods: &[LocalPod], sender: &[IpAddr]) -> Result<(IpAddr, Option<u16>), String> {
    let text = text.trim();
    let Target { host, address, port, .. } = Target::parse(text);
    if let Some(address) = address {
        return Ok((address, port));
    }
    let addresses = pod(host, pods)?.map(|(_, addresses)| addresses).unwrap_or_default();
    let shared = sender.iter().find_map(|own| addresses.iter().find(|it| Family::of(*own).has(**it)));
    shared.or(addresses.first()).map(|address| (*address, port)).ok_or_else(|| {
        let forms = "write it like 10.0.0.1, 10.0.0.1:443 or [fd00::1]:53/udp, as berth resolves no names";
        format!("the destination {:?} is neither an address nor a pod on this node; {forms}", clip(text, 80))
    })
}

#[cfg(test)]
mod tests {
    use berth_proto::attachment::Hooking;

    use super::*;

    fn find(text: &str) -> Result<String, String> {
        let pods = [("shop/web-0", 1), ("test/web-0", 2), ("shop/database", 3)].map(|(name, host)| LocalPod {
            name: name.into(),
            container_id: format!("{host}abcdef0123"),
            addresses: vec![[10, 0, 0, host].into()],
            device: String::new(),
            hooking: Hooking::Off,
        });
        sender(text, &pods, false).map(|(name, _)| name)
    }

    #[test]
    fn a_pod_is_found_by_name_id_or_address() {
        for text in ["shop/database", "database", "3abcdef0", " 10.0.0.3"] {
            assert_eq!(find(text).unwrap(), "shop/database");
        }
    }

    #[test]
    fn a_near_or_doubtful_name_gets_suggestions() {
        assert!(find("web-0").unwrap_err().contains("any of shop/web-0, test/web-0"));
        assert!(find("shop/databse").unwrap_err().ends_with("did you mean shop/database?"));
        assert!(find("other/database").unwrap_err().ends_with("did you mean shop/database?"));
        assert!(find("kube/zzz").unwrap_err().contains("berth status"));
        assert!(find(&"x".repeat(100_000)).unwrap_err().len() < 200);
    }
}
