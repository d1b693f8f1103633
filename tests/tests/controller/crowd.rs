//! Many claims at once, and several controllers.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use berth_tests::cluster::{CLUSTER_PATIENCE, ControlPlane, Rig, items};
use berth_tests::lab::wait_within;
use berth_tests::scenarios;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::faults;
use crate::support::*;

const CLAIMS: usize = 1000;
const LANES: usize = 8;
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/berth-controller";
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

scenarios! {
    several_controllers(set_up) {
        in_turn {
            a_stand_by_takes_over_from_a_dead_leader,
            faults::connections_that_die_in_silence_are_replaced,
            a_thousand_claims_get_distinct_addresses_from_rival_controllers_that_die,
        }
    }
}

/// With another project's CRD for IPAMClaims, which no controller may change.
fn set_up() -> (Rig, Value) {
    let rig = Rig::start();
    let foreign = another_projects_ipam_claims(&rig);
    (rig, foreign)
}

fn a_thousand_claims_get_distinct_addresses_from_rival_controllers_that_die((api, foreign): &(Rig, Value)) {
    let start = || api.controller_with("--leader-elect=false");
    let (first, second) = (start(), start());
    api.add_class("crowd", "10.40.0.0/22", json!({}));
    let used = || text(&api.get(&path("ippools", "crowd"))["status"]["used"]).parse().unwrap_or(0);
    // The whole takes long on a loaded machine, so the patience is for each bit of progress.
    let reach = |count: usize| {
        wait_within(CLUSTER_PATIENCE, &format!("{count} allocations"), || (used() >= count).then_some(()))
    };
    let _controllers = thread::scope(|scope| {
        for lane in 0..LANES {
            let claims = format!("{GROUP}/namespaces/default/ipclaims");
            let object = |number| {
                json!({
                    "apiVersion": "berth.dev/v1alpha1", "kind": "IPClaim",
                    "metadata": {"name": format!("c{number}")}, "spec": {"className": "crowd"},
                })
            };
            scope.spawn(move || {
                (lane..CLAIMS).step_by(LANES).for_each(|number| drop(api.create(&claims, &object(number))))
            });
        }
        reach(100);
        // It wakes with writes under way and an old view.
        second.signal(Signal::SIGSTOP);
        reach(300);
        second.signal(Signal::SIGCONT);
        reach(400);
        drop(first);
        let third = start();
        reach(600);
        drop(second);
        [third, start()]
    });
    reach(800);
    reach(CLAIMS);

    let (claims, allocations) = wait_within(CLUSTER_PATIENCE, "every claim to bind, and the losers to go", || {
        thread::sleep(Duration::from_secs(1));
        let [claims, allocations] = ["ipclaims", "ipallocations"].map(|kind| api.get(&format!("{GROUP}/{kind}")));
        let is_bound = items(&claims).iter().all(|claim| claim["status"]["address"].is_string());
        (is_bound && items(&allocations).len() <= CLAIMS).then_some((claims, allocations))
    });
    let pairs = |list: &Value, uid: &str, address: &str| -> BTreeSet<[String; 2]> {
        items(list).iter().map(|it| [uid, address].map(|at| text(it.pointer(at).unwrap()).into())).collect()
    };
    let bound = pairs(&claims, "/metadata/uid", "/status/address");
    assert_eq!(
        bound.iter().map(|[_, address]| address).collect::<BTreeSet<_>>().len(),
        CLAIMS,
        "an address is doubled"
    );
    assert_eq!(bound, pairs(&allocations, "/spec/claim/uid", "/spec/address"), "an address has leaked");
    assert_eq!(api.get(&format!("{CRDS}/ipamclaims.k8s.cni.cncf.io"))["spec"], foreign["spec"]);
}

fn another_projects_ipam_claims(api: &ControlPlane) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": "k8s.cni.cncf.io", "scope": "Namespaced", "names": {"kind": "IPAMClaim", "plural": "ipamclaims"},
        "versions": [{"name": "v1alpha1", "served": true, "storage": true, "schema": schema}],
    });
    api.create(CRDS, &json!({"metadata": {"name": "ipamclaims.k8s.cni.cncf.io"}, "spec": spec}))
}

fn a_stand_by_takes_over_from_a_dead_leader((api, _): &(Rig, Value)) {
    let holder = |lease: &Value| lease["spec"]["holderIdentity"].clone();
    let leader = api.controller_with("--lease-seconds 3");
    let first = holder(&api.wait("a leader", LEASE, |lease| holder(lease).is_string()));
    let stand_by = api.controller();
    drop(leader);
    api.wait("a new leader", LEASE, |lease| holder(lease).is_string() && holder(lease) != first);
    api.add_object("ipclasses", "IPClass", "led", &json!({"ipFamily": "IPv4"}));
    says(api, &path("ipclasses", "led"), "Ready", "NoPool", &[]);
    stand_by.signal(Signal::SIGTERM);
    api.wait("the leader to resign", LEASE, |lease| holder(lease).is_null());
}
