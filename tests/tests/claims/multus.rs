//! A caller that, like Multus, passes the pod's name and UID but none of its annotations.

use berth_tests::cluster::pod_on;
use berth_tests::cluster::{Member, Rig};
use berth_tests::lab::{Call, Family, Pod, Reply};
use serde_json::{Value, json};

use crate::routes::assert_reached;
use crate::wait_carried;

fn call(member: &Member, pod: &Pod, uid: &str) -> Call {
    member.node.cni("ADD", pod).cni_arg(&format!("K8S_POD_UID={uid}"))
}

/// Creates the Pod object, and returns its UID.
fn create(rig: &Rig<2>, member: &Member, pod: &Pod, annotations: Value) -> String {
    let mut object = pod_on(&pod.name, &member.object.name);
    (object["metadata"]["annotations"], object["spec"]["nodeName"]) = (annotations, member.object.name.as_str().into());
    rig.api.get(&rig.api.create_pod(&object))["metadata"]["uid"].as_str().unwrap().to_owned()
}

pub fn every_annotation_is_honoured_when_the_caller_passes_none(rig @ Rig { api, nodes: [one, _], .. }: &Rig<2>) {
    let add = |annotations: Value| {
        let pod = Pod::new();
        let uid = create(rig, one, &pod, annotations);
        (call(one, &pod, &uid).run_until_decided(), pod, uid)
    };
    let running = |annotations: Value| {
        let (reply, pod, uid) = add(annotations);
        (Pod { result: reply.ok(), ..pod }, uid)
    };
    let claimed = api.add_claim("behind-multus", &json!({"className": "four"})).addr();
    let (pod, uid) = running(json!({"berth.dev/claim": "behind-multus"}));
    assert_eq!(pod.ips(), [claimed]);
    wait_carried(api, "behind-multus", &pod.name);
    assert_reached(rig, &pod, claimed);
    let second = Pod { ifname: "net1".into(), ..pod.clone() };
    let second = Pod { result: call(one, &second, &uid).set("name", "second").run().ok(), ..second };
    assert!(one.node.block(Family::V4).contains(&second.ip(Family::V4)), "{}", second.result);

    let (pod, _) = running(json!({"berth.dev/class": "four"}));
    assert!(pod.ip(Family::V4).to_string().starts_with("10.200.0."), "{}", pod.result);
    let (pod, _) = running(json!({"berth.dev/ips": "10.244.1.9", "berth.dev/fast-path": "false"}));
    assert_eq!(pod.ip(Family::V4).to_string(), "10.244.1.9");
    assert_eq!(one.agent().status().attachment(&pod)["fastPath"], "OptedOut");
    assert!(add(json!({"berth.dev/ips": "ten"})).0.error(7).contains("berth.dev/ips"));
}

pub fn a_pod_that_the_watch_lacks_waits_unless_it_is_static(Rig { nodes: [one, _], .. }: &Rig<2>) {
    let sandbox = Pod::new();
    let unknown = call(one, &sandbox, "0b0c8a9e-54b1-4c0a-9a55-2f5f1a3d7c11").spawn();
    call(one, &Pod::new(), "0b0c8a9e54b14c0a9a552f5f1a3d7c11").run().ok();
    assert!(Reply::of(unknown).error(11).contains("no annotations"));
}
