//! Two controllers against a model of the API server, with stale views, late writes and crashes in any order.

mod nodes;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher::Event;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use crate::{
    plan,
    step::{Key, Kind, Step, Write},
    world::World,
};

const WATCHED: [Kind; 7] =
    [Kind::Class, Kind::Pool, Kind::Claim, Kind::Allocation, Kind::Mirror, Kind::Node, Kind::Pod];
/// How many of those matter with no nodes or pods.
const OF_CLAIMS: usize = 5;
/// The classes that claims `c0` to `c5` name.
const CLASSES: [&str; 6] = ["plain", "plain", "kept", "kept", "carved", "carved"];
const NOW: Timestamp = Timestamp::UNIX_EPOCH;

#[derive(Default)]
struct Server {
    objects: BTreeMap<Key, Value>,
    /// Every change, and whether it was a removal. Its position is its version.
    log: Vec<(Kind, Value, bool)>,
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    for (key, value) in fields {
        merge(&mut target[key], value);
    }
    target.as_object_mut().unwrap().retain(|_, value| !value.is_null());
}

impl Server {
    fn store(&mut self, key: &Key, mut object: Value) -> Value {
        let metadata = &mut object["metadata"];
        metadata["resourceVersion"] = (self.log.len() + 1).to_string().into();
        metadata["generation"] = (metadata["generation"].as_i64().unwrap_or(0) + 1).into();
        let is_gone = !metadata["deletionTimestamp"].is_null() && metadata["finalizers"][0].is_null();
        self.objects.remove(key);
        self.objects.extend((!is_gone).then(|| (key.clone(), object.clone())));
        self.log.push((key.kind, object.clone(), is_gone));
        object
    }

    fn apply(&mut self, step: &Step) -> Option<Value> {
        let old = self.objects.get(&step.key);
        if old.and_then(|old| old["metadata"]["resourceVersion"].as_str()) != step.version.as_deref() {
            return None;
        }
        let mut object = old.cloned().unwrap_or_default();
        match &step.write {
            Write::Create(new) => object = new.clone(),
            Write::Patch(patch) => merge(&mut object, patch),
            Write::Status(new) => object["status"] = new["status"].clone(),
            Write::Delete { .. } => object["metadata"]["deletionTimestamp"] = json!(NOW),
        }
        if step.version.is_none() {
            object["metadata"]["uid"] = self.log.len().to_string().into();
        }
        Some(self.store(&step.key, object))
    }

    fn create(&mut self, kind: Kind, name: &str, spec: &Value) {
        let namespace = (kind == Kind::Claim).then_some("n");
        self.apply(&Step::create(kind, &parse(json!({"name": name, "namespace": namespace})), spec));
    }

    /// Each bound claim's name, UID and address.
    fn bound(&self) -> impl Iterator<Item = (&str, &Value, &str)> {
        let claims = self.objects.iter().filter(|(key, _)| key.kind == Kind::Claim);
        claims.filter_map(|(key, it)| Some((&*key.name, &it["metadata"]["uid"], it["status"]["address"].as_str()?)))
    }

    fn count(&self, wanted: impl Fn(Kind, &Value) -> bool) -> usize {
        self.objects.iter().filter(|(key, object)| wanted(key.kind, object)).count()
    }
}

fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

#[derive(Default)]
struct Controller {
    world: World,
    /// How far each watch has read the log.
    read: [usize; WATCHED.len()],
    unsent: Vec<Step>,
    minutes: i64,
}

impl Controller {
    fn plan(&mut self) -> Vec<Step> {
        self.world.occupancy.needs_taints = Some(true);
        // Each plan is a minute later, so no taint dwells.
        self.minutes += 1;
        let later = NOW + SignedDuration::from_mins(self.minutes);
        [plan::plan(&self.world, NOW), plan::taints(&self.world, later)]
            .into_iter()
            .flat_map(|plan| plan.steps)
            .collect()
    }
    fn watch(&mut self, server: &Server, which: usize) {
        for (kind, object, is_gone) in server.log[self.read[which]..].iter().filter(|it| it.0 == WATCHED[which]) {
            let event = if *is_gone { Event::Delete } else { Event::Apply };
            self.world.see(*kind, event(parse(object.clone())));
        }
        self.read[which] = server.log.len();
    }

    fn catch_up(&mut self, server: &Server) {
        (0..WATCHED.len()).for_each(|which| self.watch(server, which));
    }

    /// Checks a step's guard, or sends it. Anything may happen between the two.
    fn advance(&mut self, server: &mut Server, which: usize) {
        let mut step = self.unsent.swap_remove(which % self.unsent.len());
        if let Some((key, expect)) = step.guard.take() {
            self.unsent.extend(expect.is_met_by(server.objects.get(&key).unwrap_or(&Value::Null)).then_some(step));
        } else if let Some(object) = server.apply(&step).filter(|_| !matches!(step.write, Write::Delete { .. })) {
            self.world.wrote(step.key.kind, parse(object));
        }
    }

    fn settle(&mut self, server: &mut Server) {
        for _ in 0..40 {
            self.catch_up(server);
            let steps = self.plan();
            self.unsent.extend(steps);
            if self.unsent.is_empty() {
                return;
            }
            while !self.unsent.is_empty() {
                self.advance(server, 0);
            }
        }
        panic!("it never comes to rest: {:#?}", self.plan());
    }
}

fn cluster() -> Server {
    let mut server = Server::default();
    for (name, mut spec) in [
        ("plain", json!({})),
        ("kept", json!({"reclaimPolicy": "Retain"})),
        ("range", json!({"prefixLength": 30})),
        ("carved", json!({"parentClassName": "range", "poolPer": ["rack"]})),
    ] {
        spec["ipFamily"] = "IPv4".into();
        server.create(Kind::Class, name, &spec);
    }
    server.create(Kind::Pool, "flat", &json!({"cidr": "10.0.0.0/28", "classNames": ["plain", "kept"]}));
    server.create(Kind::Pool, "racks", &json!({"cidr": "10.1.0.0/27", "classNames": ["range"]}));
    Controller::default().settle(&mut server);
    server
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..berth_proto::seeded() })]

    #[test]
    fn no_order_of_events_doubles_leaks_or_forgets_an_address(events in vec((0..40_u8, 0..2_usize, 0..60_usize), 600)) {
        let (mut server, mut controllers) = (cluster(), <[Controller; 2]>::default());
        let mut kept = BTreeMap::new();
        for (what, who, which) in events {
            let (controller, name) = (&mut controllers[who], format!("c{}", which % CLASSES.len()));
            match what {
                0..=1 => {
                    let spec = json!({"className": CLASSES[which % CLASSES.len()], "scope": {"rack": name}});
                    server.create(Kind::Claim, &name, &spec);
                }
                2 => {
                    let claim = server.objects.get(&Kind::Claim.key("n", &name)).map(|it| parse(it["metadata"].clone()));
                    claim.and_then(|claim| server.apply(&Step::delete(Kind::Claim, &claim)));
                }
                3 if which < 15 => {
                    *controller = Controller::default();
                    controller.catch_up(&server);
                }
                3..=14 => controller.watch(&server, which % OF_CLAIMS),
                _ if controller.unsent.is_empty() => controller.unsent = controller.plan(),
                _ => controller.advance(&mut server, which),
            }
            let mut addresses = BTreeSet::new();
            for (name, uid, address) in server.bound() {
                prop_assert!(addresses.insert(address), "{address} is doubled");
                prop_assert_eq!(server.count(|_, it| it["spec"]["claim"]["uid"] == *uid && it["spec"]["address"] == address), 1);
                if ["c2", "c3"].contains(&name) {
                    kept.insert(address.to_owned(), name.to_owned());
                }
            }
            for (address, name) in &kept {
                prop_assert_eq!(&server.objects[&Kind::Allocation.key("", address)]["spec"]["claim"]["name"], name);
            }
        }
        controllers.iter_mut().for_each(|controller| controller.settle(&mut server));
        let bound: BTreeSet<_> = server.bound().map(|(_, _, address)| address).collect();
        prop_assert_eq!(bound.len(), server.count(|kind, _| kind == Kind::Claim), "a claim is left unbound");
        let expected = bound.into_iter().chain(kept.keys().map(String::as_str)).collect::<BTreeSet<_>>().len();
        prop_assert_eq!(server.count(|_, it| it["spec"]["purpose"] == "Claim"), expected);
        prop_assert_eq!(server.count(|kind, _| kind == Kind::Mirror), expected);
        let exists = |pool: &str| server.objects.contains_key(&Kind::Pool.key("", pool));
        let carves = server.count(|_, it| it["spec"]["carvedPool"].as_str().is_some_and(exists));
        prop_assert_eq!(carves + 2, server.count(|kind, _| kind == Kind::Pool));
    }
}
