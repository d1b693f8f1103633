//! The cluster that the simulations start from.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::testing::{ApiServer, Controller, Kind, Object};

pub const NOW: Timestamp = Timestamp::UNIX_EPOCH;
pub const ALL: usize = usize::MAX;

pub fn start(server: &ApiServer) -> Controller {
    Controller::start(server).verifying_plans()
}

/// A claim goes in the namespace `n`.
pub fn create(server: &mut ApiServer, kind: Kind, name: &str, spec: &Value) {
    server.create(&kind.key(if kind == Kind::Claim { "n" } else { "" }, name), json!({"spec": spec}));
}

/// Each bound claim's name, UID and address.
pub fn bound(server: &ApiServer) -> impl Iterator<Item = (&str, &Value, &str)> {
    server
        .all(Kind::Claim)
        .filter_map(|it| Some((&*it.name.name, &it["metadata"]["uid"], it["status"]["address"].as_str()?)))
}

pub fn count(server: &ApiServer, kind: Kind, wanted: impl Fn(&Object) -> bool) -> usize {
    server.all(kind).filter(|object| wanted(object)).count()
}

pub fn cluster() -> ApiServer {
    let mut server = ApiServer::default();
    for (name, mut spec) in [
        ("plain", json!({})),
        ("kept", json!({"reclaimPolicy": "Retain"})),
        ("range", json!({"prefixLength": 30})),
        ("carved", json!({"parentClassName": "range", "poolPer": ["rack"]})),
    ] {
        spec["ipFamily"] = "IPv4".into();
        create(&mut server, Kind::Class, name, &spec);
    }
    create(&mut server, Kind::Pool, "flat", &json!({"cidr": "10.0.0.0/28", "classNames": ["plain", "kept"]}));
    create(&mut server, Kind::Pool, "racks", &json!({"cidr": "10.1.0.0/27", "classNames": ["range"]}));
    assert!(start(&server).settle(&mut server, NOW));
    server
}
