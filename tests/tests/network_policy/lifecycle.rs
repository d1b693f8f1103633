//! The traps in a pod's life.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use berth_tests::cluster::{Rig, claim_path};
use berth_tests::lab::{Echo, Family, Reply, condition};
use serde_json::{Value, json};

use crate::support::{App, PORT, Team, app, assert_allowed, at, wait_allowed, wait_allowed_at};

fn spare(rig: &Rig<2>, node: usize, number: usize) -> [IpAddr; 2] {
    Family::BOTH.map(|family| rig.nodes[node].node.block(family).hosts().nth(number).unwrap())
}

fn remove(rig: &Rig<2>, pod: &App) {
    rig.delete(&format!("{}?gracePeriodSeconds=0", pod.path));
}

/// What the kubelet reports.
fn report(rig: &Rig<2>, path: &str, phase: &str, addresses: &[IpAddr]) {
    let addresses: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
    rig.merge(
        &format!("{path}/status"),
        &json!({"status": {"phase": phase, "podIP": addresses[0]["ip"], "podIPs": addresses}}),
    );
}

pub fn a_new_pod_is_closed_from_its_first_packet(rig: &Rig<2>) {
    let team = Team::new(rig, "new");
    let (web, stranger) = (team.start(0, "web"), team.start(0, "stranger"));
    team.policy("db", json!({"policyTypes": ["Ingress", "Egress"], "ingress": [{"from": [app("web")]}]}));
    team.wait_known();
    for round in 0..8 {
        let (addresses, is_done) = (spare(rig, 0, 200 + round), AtomicBool::new(false));
        let db = team.prepare(0, &team.object(0, &format!("db-{round}"), "db"));
        let db = thread::scope(|scope| {
            scope.spawn(|| {
                let (socket, start) = (stranger.enter(|| UdpSocket::bind("[::]:0")).unwrap(), Instant::now());
                while !is_done.load(Relaxed) && start.elapsed() < Duration::from_secs(60) {
                    addresses.iter().for_each(|address| _ = socket.send_to(b"?", (*address, PORT)));
                }
            });
            let db = db.started(at(&addresses));
            is_done.store(true, Relaxed);
            db
        });
        let programmed = &db.attachment()["conditions"][1];
        assert_eq!(programmed["message"], "network policy is in force for ingress and egress", "{programmed}");
        assert_eq!(db.server.sources(), [].into());
        assert_allowed(&web, &db);
        if round == 0 {
            team.assert_denied(&db, &stranger);
            assert_allowed(&team.start(0, "web-late"), &db);
        }
    }
}

pub fn peers_go_by_the_status_of_pods_that_run(rig: &Rig<2>) {
    let team = Team::new(rig, "peers");
    team.admit("db", "web");
    let (db, web) = (team.start(0, "db"), team.start(1, "web"));
    wait_allowed(&web, &db);
    let object = rig.get(&web.path);
    assert!(object["status"]["podIPs"].is_null() && condition(&object["status"], "berth.dev/Addresses").0 == "True");

    // berth does not know this sandbox as a pod, so only the objects below say whose its addresses are.
    let anonymous = rig.nodes[1].client();
    let shows = |name: &str, adjust: &dyn Fn(&mut Value)| {
        let mut object = team.object(1, name, "web");
        adjust(&mut object);
        rig.create(&team.pods(), &object);
        format!("{}/{name}", team.pods())
    };
    let barrier = |label: &str| {
        team.relabel(&web, "other");
        team.wait_denied(&web, &db);
        team.relabel(&web, label);
        wait_allowed(&web, &db);
    };
    let listed = anonymous.ips().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    shows("forger", &|it| {
        it["metadata"]["annotations"] = json!({"berth.dev/Addresses": listed, "berth.dev/ips": listed})
    });
    report(rig, &shows("host", &|it| it["spec"]["hostNetwork"] = true.into()), "Running", &anonymous.ips());
    barrier("web");
    team.assert_denied(anonymous, &db);
    for phase in ["Succeeded", "Failed"] {
        let path = shows(&phase.to_lowercase(), &|_| {});
        report(rig, &path, "Running", &anonymous.ips());
        wait_allowed(anonymous, &db);
        report(rig, &path, phase, &anonymous.ips());
        team.wait_denied(anonymous, &db);
    }
}

pub fn a_pod_keeps_its_rules_until_its_veth_goes(rig: &Rig<2>) {
    let team = Team::new(rig, "ending");
    team.admit("db", "web");
    let (db, web, stranger) = (team.start(0, "db"), team.start(1, "web"), team.start(1, "stranger"));
    // A change that comes later shows when the agents have seen the earlier ones.
    let (canary, mut labels) = (team.start(0, "canary"), ["web", "other"].into_iter().cycle());
    let mut check = || {
        let label = labels.next().unwrap();
        team.relabel(&canary, label);
        if label == "web" {
            wait_allowed(&canary, &db)
        } else {
            team.wait_denied(&canary, &db)
        }
        team.assert_denied(&stranger, &db);
        wait_allowed(&web, &db);
    };
    for pod in [&db, &web] {
        assert_eq!(rig.request("DELETE", &pod.path, "", &Value::Null).unwrap().0, 200);
        assert!(rig.get(&pod.path)["metadata"]["deletionTimestamp"].is_string());
    }
    check();
    remove(rig, &db);
    check();
    let successor = team.prepare(0, &team.object(0, "db", "free")).started(|add| add);
    check();
    assert_allowed(&stranger, &successor);
    db.stop();
    berth_tests::lab::wait_for("its rules to go", || {
        !db.member.node.nft("list table inet berth").contains(db.host_interface())
    });
}

pub fn a_static_pod_goes_by_its_mirror(rig: &Rig<2>) {
    const HASH: &str = "0123456789abcdef0123456789abcdef";
    let team = Team::new(rig, "static");
    team.admit("db", "web");
    let (mut db, web, stranger) = (team.sandbox(0, "db-one", HASH), team.start(1, "web"), team.start(1, "stranger"));
    let add = db.add.spawn();
    let mut mirror = team.object(0, "db-one", "db");
    mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": HASH});
    rig.create(&team.pods(), &mirror);
    db.sandbox.result = Reply::of(add).ok();
    team.assert_denied(&stranger, &db);
    wait_allowed(&web, &db);
}

pub fn a_reused_address_inherits_no_rights(rig: &Rig<2>) {
    let team = Team::new(rig, "reuse");
    team.admit("db", "web");
    let (dbs, addresses) = ([team.start(0, "db-far"), team.start(1, "db-near")], spare(rig, 1, 220));
    let start = |name: &str, label| team.prepare(1, &team.object(1, name, label)).started(at(&addresses));
    let web = start("web", "web");
    // The old Pod stays, and goes on showing the addresses.
    report(rig, &web.path, "Running", &addresses);
    dbs.iter().for_each(|db| wait_allowed(&web, db));

    let stopped = Instant::now();
    web.stop();
    let heir = start("heir", "heir");
    dbs.iter().for_each(|db| team.assert_denied(&heir, db));
    assert!(stopped.elapsed() >= Duration::from_secs(2), "the stated cooldown");
    assert_eq!(condition(&rig.get(&web.path)["status"], "berth.dev/Addresses"), ("False", "Released"));

    // An address without rights is used again with no word to the API.
    heir.stop();
    let next = start("next", "web");
    dbs.iter().for_each(|db| wait_allowed(&next, db));
    assert_eq!(condition(&rig.get(&heir.path)["status"], "berth.dev/Addresses").0, "");
}

pub fn a_moved_claim_inherits_no_rights(rig: &Rig<2>) {
    let (team, _controller) = (Team::new(rig, "claims"), rig.controller());
    rig.add_class("four", "10.200.0.0/24", json!({}));
    rig.add_object("namespaces/claims/ipclaims", "IPClaim", "fixed", &json!({"className": "four"}));
    let claim = claim_path("fixed").replace("default", "claims");
    rig.wait("the claim to bind", &claim, |claim| claim["status"]["address"].is_string());
    team.admit("db", "web");
    let db = team.start(0, "db");
    let start = |node, name: &str| {
        let object = berth_tests::cluster::claiming(team.object(node, name, name), "fixed");
        let mut pod = team.prepare(node, &object);
        pod.sandbox.result = pod.add.clone().annotation("berth.dev/claim", "fixed").run_until_decided().ok();
        pod
    };
    let server = Echo::start(&db, db.ip(Family::V4));
    let web = start(1, "web");
    report(rig, &web.path, "Running", &web.ips());
    wait_allowed_at(&web, server.address);

    web.stop();
    rig.wait("the hold to end", &claim, |claim| claim["status"]["holder"].is_null());
    assert_eq!(condition(&rig.get(&web.path)["status"], "berth.dev/Addresses").0, "False");
    let (heir, seen) = (start(0, "heir"), server.sources());
    assert_eq!(heir.ips(), web.ips());
    team.wait_denied_at(&heir, server.address);
    assert_eq!(server.sources(), seen);
    team.relabel(&heir, "db");
    team.wait_denied_at(&db, SocketAddr::new(heir.ip(Family::V4), PORT));
}
