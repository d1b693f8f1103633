//! An object that cannot be read frees no address and doubles none, whether or not the controller saw it before.

use serde_json::{Value, json};

use super::support::{NOW, bound, cluster, count, create, start};
use crate::testing::{ApiServer, Controller, Key, Kind};

/// Makes an object unreadable (true) or readable again, and lets the controller settle.
type Spoil = fn(&mut ApiServer, &mut Controller, &Key, bool);

/// A number fits neither field, and each of berth's kinds has one of the two.
fn bad_values(is_bad: bool) -> Value {
    json!({"spec": {"scope": {"x": is_bad.then_some(1)}, "announce": is_bad.then_some(1)}})
}

/// `play` starts with the claim `a` of the class `kept` bound, and is given its address.
fn with_and_without_restart(play: fn(&mut ApiServer, &mut Controller, &str, Spoil)) {
    let keeps_running: Spoil = |server, controller, key, is_bad| {
        server.patch(key, &bad_values(is_bad));
        controller.settle(server, NOW);
    };
    let restarts: Spoil = |server, controller, key, is_bad| {
        server.patch(key, &bad_values(is_bad));
        controller.crash(server);
        controller.settle(server, NOW);
    };
    for spoil in [keeps_running, restarts] {
        let mut server = cluster();
        server.patch(&Kind::Class.key("", "kept"), &json!({"spec": {"reservations": {"trailing": 1}}}));
        let mut controller = start(&server);
        let address = add(&mut server, &mut controller, "a", "kept").as_str().unwrap().to_owned();
        play(&mut server, &mut controller, &address, spoil);
    }
}

/// Returns the claim's address.
fn add(server: &mut ApiServer, controller: &mut Controller, name: &str, class: &str) -> Value {
    create(server, Kind::Claim, name, &json!({"className": class}));
    controller.settle(server, NOW);
    server.get(&Kind::Claim.key("n", name)).unwrap()["status"]["address"].clone()
}

#[test]
fn an_unreadable_claim_keeps_its_address_and_stalls_no_other() {
    with_and_without_restart(|server, controller, address, spoil| {
        spoil(server, controller, &Kind::Claim.key("n", "a"), true);
        assert_ne!(add(server, controller, "b", "plain").as_str().unwrap(), address);
        assert_eq!(server.get(&Kind::Allocation.key("", address)).unwrap()["spec"]["claim"]["name"], "a");
    });
}

#[test]
fn an_unreadable_retained_allocation_is_passed_over_and_stays_mirrored() {
    with_and_without_restart(|server, controller, address, spoil| {
        server.delete(&Kind::Claim.key("n", "a"));
        assert!(controller.settle(server, NOW) && bound(server).count() == 0);
        spoil(server, controller, &Kind::Allocation.key("", address), true);
        assert_ne!(add(server, controller, "b", "plain").as_str().unwrap(), address);
        assert!(server.get(&Kind::Mirror.key("", address)).is_some());
        spoil(server, controller, &Kind::Allocation.key("", address), false);
        assert_eq!(add(server, controller, "a", "kept"), address);
    });
}

#[test]
fn an_unreadable_class_loses_neither_its_reservations_nor_an_address_that_it_retains() {
    with_and_without_restart(|server, controller, address, spoil| {
        spoil(server, controller, &Kind::Class.key("", "kept"), true);
        server.delete(&Kind::Claim.key("n", "a"));
        assert_eq!(add(server, controller, "b", "kept"), Value::Null);
        assert_eq!(server.get(&Kind::Claim.key("n", "b")).unwrap()["status"]["conditions"][0]["reason"], "Unreadable");
        assert_eq!(count(server, Kind::Allocation, |it| it["spec"]["purpose"] == "Reservation"), 1);
        spoil(server, controller, &Kind::Class.key("", "kept"), false);
        assert!(server.get(&Kind::Allocation.key("", address)).unwrap()["spec"]["retained"].is_object());
    });
}
