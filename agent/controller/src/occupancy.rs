//! What each node says of its room, and how many pods are bound to it. Only the plan of the taints reads this.

use std::collections::BTreeMap;

use berth_api::names::IP_RESOURCE;
use kube::{api::DynamicObject, runtime::watcher::Event};
use serde_json::Value;

use crate::{
    facts::{self, elements},
    step::{Kind, Meta},
    table::{Cache, Table},
};

/// A whole number as the API server writes it, which turns 1000 into `1k`.
fn quantity(value: &Value) -> Option<u128> {
    let text = value.as_str()?;
    let (digits, suffix) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "M", "G", "T", "P", "E"].into_iter().zip(0..).find(|(known, _)| *known == suffix)?.1;
    digits.parse::<u128>().ok()?.checked_mul(1000_u128.pow(power))
}

#[derive(Debug, PartialEq)]
pub struct Room {
    /// None where no agent gives out addresses.
    pub capacity: Option<u128>,
    /// Whether its agent says that it has no free address.
    pub is_exhausted: bool,
    /// Whole, since a write replaces the list.
    pub taints: Vec<Value>,
}

impl Room {
    fn read(DynamicObject { data, .. }: &DynamicObject) -> Option<Self> {
        let says_full = |it: &Value| it["type"] == "berth.dev/Allocated" && it["reason"] == "BlockFull";
        Some(Self {
            capacity: quantity(&data["status"]["capacity"][IP_RESOURCE]),
            is_exhausted: elements(&data["status"]["conditions"]).any(|it| says_full(it) && it["status"] == "False"),
            taints: elements(&data["spec"]["taints"]).cloned().collect(),
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Those that have, or will ask for, an address of the node's blocks.
    pub pods: u32,
    /// Those that request the resource. The node's capacity already leaves out what the others hold.
    pub requests: u32,
}

/// The node of a pod that is bound and has not finished, and what it adds there.
fn resident(pod @ DynamicObject { data, .. }: &DynamicObject) -> Option<(String, Load)> {
    let spec = &data["spec"];
    let node = spec["nodeName"].as_str().filter(|_| !facts::is_finished(data))?;
    let mut containers = elements(&spec["containers"]).chain(elements(&spec["initContainers"]));
    let requests = containers.any(|it| quantity(&it["resources"]["requests"][IP_RESOURCE]).is_some_and(|n| n > 0));
    let is_ordinary = spec["hostNetwork"] != true && facts::wants(pod).is_ok_and(|wants| wants.is_empty());
    (requests || is_ordinary).then(|| (node.into(), Load { pods: is_ordinary.into(), requests: requests.into() }))
}

pub struct Occupancy {
    /// Whether the scheduler has nothing but the taint to go by. None until that is known.
    pub needs_taints: Option<bool>,
    pub rooms: Table<Room>,
    residents: Table<(String, Load)>,
    /// The sum of the residents, by node.
    loads: BTreeMap<String, Load>,
}

impl Default for Occupancy {
    fn default() -> Self {
        Self {
            needs_taints: None,
            rooms: Table::new(Room::read),
            residents: Table::new(resident),
            loads: BTreeMap::new(),
        }
    }
}

impl Occupancy {
    pub fn load(&self, node: &str) -> Load {
        self.loads.get(node).copied().unwrap_or_default()
    }

    /// Returns whether the plan of the taints could now differ.
    pub fn see(&mut self, kind: Kind, event: &Event<DynamicObject>) -> bool {
        match kind {
            Kind::Node => self.rooms.see(event),
            Kind::Pod => self.see_pod(event) && self.needs_taints == Some(true),
            _ => false,
        }
    }

    fn see_pod(&mut self, event: &Event<DynamicObject>) -> bool {
        let (Event::InitApply(pod) | Event::Apply(pod) | Event::Delete(pod)) = event else {
            let has_changed = self.residents.see(event);
            for gone in std::mem::take(&mut self.residents.removed) {
                self.count(gone, u32::saturating_sub);
            }
            return has_changed;
        };
        let (namespace, name) = (pod.metadata.namespace(), pod.metadata.name());
        let old = self.residents.get(namespace, name).cloned();
        let has_changed = self.residents.see(event);
        let new = self.residents.get(namespace, name).cloned();
        if old != new {
            old.into_iter().for_each(|old| self.count(old, u32::saturating_sub));
            new.into_iter().for_each(|new| self.count(new, u32::saturating_add));
        }
        has_changed
    }

    fn count(&mut self, (node, share): (String, Load), apply: fn(u32, u32) -> u32) {
        let Load { pods, requests } = self.load(&node);
        match (Load { pods: apply(pods, share.pods), requests: apply(requests, share.requests) }) {
            Load { pods: 0, requests: 0 } => self.loads.remove(&node),
            load => self.loads.insert(node, load),
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;
    use crate::world::{Change, World};

    fn object(name: &str, version: usize, mut rest: Value) -> DynamicObject {
        rest["metadata"] = json!({"name": name, "uid": name, "resourceVersion": version.to_string()});
        serde_json::from_value(rest).unwrap()
    }

    #[test]
    fn quantities_are_read_as_the_api_server_writes_them() {
        let read = ["0", "254", "1k", "3M", "", "k", "-1", "1.5"].map(|text| quantity(&text.into()));
        assert_eq!(read, [Some(0), Some(254), Some(1000), Some(3_000_000), None, None, None, None]);
    }

    #[test]
    fn heartbeats_and_ordinary_pods_cause_no_plan_of_the_addresses() {
        let node = |beat: usize, capacity: &str| {
            let conditions = json!([{"type": "Ready", "lastHeartbeatTime": beat}]);
            (
                Kind::Node,
                object("n", beat, json!({"status": {"capacity": {IP_RESOURCE: capacity}, "conditions": conditions}})),
            )
        };
        let pod = |version, node: Option<&str>, phase: &str| {
            (Kind::Pod, object("p", version, json!({"spec": {"nodeName": node}, "status": {"phase": phase}})))
        };
        for (needs_taints, on_binding) in [(true, Change::Occupancy), (false, Change::Nothing)] {
            let mut world = World::default();
            world.occupancy.needs_taints = Some(needs_taints);
            for ((kind, object), expected) in [
                (node(1, "8"), Change::Anything),
                (node(2, "8"), Change::Nothing),
                (node(3, "7"), Change::Occupancy),
                (pod(4, None, "Pending"), Change::Nothing),
                (pod(5, Some("n"), "Pending"), on_binding),
                (pod(6, Some("n"), "Running"), Change::Nothing),
                (pod(7, Some("n"), "Succeeded"), on_binding),
            ] {
                assert_eq!(world.see(kind, Event::Apply(object.clone())), expected, "{object:?}");
            }
        }
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn the_running_sums_survive_any_events_and_lists(events in vec((0..6_u8, 0..5_u8, 0..2_usize), 0..60)) {
            let mut occupancy = Occupancy::default();
            for (version, (what, name, node)) in events.into_iter().enumerate() {
                let pod = object(&name.to_string(), version, json!({"spec": {"nodeName": node.to_string()}}));
                let event = match what {
                    0 => Event::Init,
                    1 => Event::InitApply(pod),
                    2 => Event::InitDone,
                    3 => Event::Delete(pod),
                    _ => Event::Apply(pod),
                };
                occupancy.see(Kind::Pod, &event);
                for node in ["0", "1"] {
                    let bound = occupancy.residents.all().filter(|(at, _)| at == node).count();
                    prop_assert_eq!(occupancy.load(node).pods as usize, bound);
                }
            }
        }
    }
}
