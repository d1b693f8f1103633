use berth::{
    cluster::api::{
        IPAMClaim, IPClaim, IPClaimSpec, IPClaimStatus, IPClass, IPPool, crds,
        names::{CLASS, PodIdentity, Wants},
    },
    model::{
        condition::{ALLOCATED, Conditions, PROGRAMMED, State},
        damper::contested,
    },
};
use kube::{CustomResourceExt, Resource, api::ObjectMeta};
use serde_json::json;

use crate::samples::at;

#[test]
fn a_condition_takes_any_text_as_its_reason() {
    let mut conditions = Conditions::default();
    assert!(conditions.set(PROGRAMMED, &State::no("Starting", ""), at(1)));
    assert!(!conditions.set(PROGRAMMED, &State::no("Starting", ""), at(2)));
    assert!(conditions.set(PROGRAMMED, &State { holds: false, reason: "MyOwn", message: String::new() }, at(3)));
    assert!(conditions.set(ALLOCATED, &State::in_sync(), at(4)));
    let shown: Vec<_> = conditions.0.iter().map(|it| (it.reason.as_str(), it.last_transition_time)).collect();
    assert_eq!(shown, [("InSync", at(4)), ("MyOwn", at(1))]);
    assert_eq!(contested("a route").reason, "Contested");
}

#[test]
fn a_claim_is_the_same_resource_as_today() {
    let mut status = IPClaimStatus { conditions: Conditions::default(), ..IPClaimStatus::default() };
    status.clear_holder("MyOwn", "by hand", at(1));
    let claim = IPClaim { status: Some(status), ..IPClaim::new("web", IPClaimSpec::default()) };
    let text = json!(claim);
    assert_eq!((&text["kind"], &text["status"]["conditions"][0]["reason"]), (&json!("IPClaim"), &json!("MyOwn")));
    assert_eq!(serde_json::from_value::<IPClaim>(text).unwrap(), claim);
    assert_eq!(IPClaim::url_path(&(), Some("shop")), "/apis/berth.dev/v1alpha1/namespaces/shop/ipclaims");
    for crd in [IPClaim::crd(), IPClass::crd(), IPPool::crd()] {
        assert!(crds().contains(&crd));
    }
    assert_eq!(IPAMClaim::crd_name(), "ipamclaims.k8s.cni.cncf.io");
}

#[test]
fn an_ipam_claim_names_the_claims_behind_it() {
    let text = json!({
        "metadata": {"name": "vm"}, "spec": {"network": "n", "interface": "i"}, "status": {"ips": ["192.0.2.9/24"]},
    });
    assert_eq!(serde_json::from_value::<IPAMClaim>(text).unwrap().backing_claims(), ["vm.ipam-ipv4"]);
}

#[test]
fn a_statefulsets_pod_wants_the_claim_of_its_slot() {
    let labels = Some([("statefulset.kubernetes.io/pod-name".into(), "web-0".into())].into());
    let pod = PodIdentity::of(&ObjectMeta { name: Some("web-0".into()), labels, ..ObjectMeta::default() });
    let wants = Wants::read(&[(CLASS.into(), "lan".into())].into()).unwrap();
    assert_eq!(wants.claim_names(&pod), ["web-0.lan"]);
}
