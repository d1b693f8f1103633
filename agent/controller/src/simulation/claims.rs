//! Claims that come and go.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{collection::vec, prelude::*};
use serde_json::json;

use super::support::{ALL, NOW, bound, cluster, count, create, start};
use crate::testing::{Kind, Object};

const WATCHED: [Kind; 5] = [Kind::Class, Kind::Pool, Kind::Claim, Kind::Allocation, Kind::Mirror];
/// The classes that claims `c0` to `c5` name.
const CLASSES: [&str; 6] = ["plain", "plain", "kept", "kept", "carved", "carved"];

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..berth_proto::seeded() })]

    #[test]
    fn no_order_of_events_doubles_leaks_or_forgets_an_address(events in vec((0..40_u8, 0..2_usize, 0..60_usize), 600)) {
        let mut server = cluster();
        let mut controllers = [start(&server), start(&server)];
        let mut kept = BTreeMap::new();
        for (what, who, which) in events {
            let (controller, name) = (&mut controllers[who], format!("c{}", which % CLASSES.len()));
            match what {
                0..=1 => {
                    let spec = json!({"className": CLASSES[which % CLASSES.len()], "scope": {"rack": name}});
                    create(&mut server, Kind::Claim, &name, &spec);
                }
                2 => _ = server.delete(&Kind::Claim.key("n", &name)),
                3 if which < 15 => controller.crash(&server),
                3..=14 => controller.watch(&server, WATCHED[which % WATCHED.len()], ALL),
                _ if controller.pending() == 0 => controller.plan(NOW),
                _ => controller.advance(&mut server, which),
            }
            let mut addresses = BTreeSet::new();
            for (name, uid, address) in bound(&server) {
                prop_assert!(addresses.insert(address), "{address} is doubled");
                let is_own = |it: &Object| it["spec"]["claim"]["uid"] == *uid && it["spec"]["address"] == address;
                prop_assert_eq!(count(&server, Kind::Allocation, is_own), 1);
                if ["c2", "c3"].contains(&name) {
                    kept.insert(address.to_owned(), name.to_owned());
                }
            }
            for (address, name) in &kept {
                prop_assert_eq!(&server.get(&Kind::Allocation.key("", address)).unwrap()["spec"]["claim"]["name"], name);
            }
        }
        prop_assert!(controllers.iter_mut().all(|controller| controller.settle(&mut server, NOW)));
        let bound: BTreeSet<_> = bound(&server).map(|(_, _, address)| address).collect();
        prop_assert_eq!(bound.len(), server.all(Kind::Claim).count(), "a claim is left unbound");
        let expected = bound.into_iter().chain(kept.keys().map(String::as_str)).collect::<BTreeSet<_>>().len();
        prop_assert_eq!(count(&server, Kind::Allocation, |it| it["spec"]["purpose"] == "Claim"), expected);
        prop_assert_eq!(server.all(Kind::Mirror).count(), expected);
        let exists = |pool: &str| server.get(&Kind::Pool.key("", pool)).is_some();
        let carves = count(&server, Kind::Allocation, |it| it["spec"]["carvedPool"].as_str().is_some_and(exists));
        prop_assert_eq!(carves + 2, server.all(Kind::Pool).count());
    }
}
