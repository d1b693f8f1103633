use std::{fmt::Debug, str::FromStr};

use berth::model::attachment::{Attachment, Key, PodRef, Sandbox};
use jiff::Timestamp;

pub fn parse<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

pub fn attachment(name: &str, address: &str) -> Attachment {
    let pod = Some(PodRef { namespace: "shop".into(), name: name.into(), uid: String::new() });
    Attachment {
        key: Key { container_id: name.into(), ifname: "eth0".into() },
        addresses: vec![parse(address)],
        claimed: Vec::new(),
        mtu: 1500,
        sandbox: Sandbox { netns: "/run/netns/x".into(), pod, opted_out: true, shaped: false, attempt: "1".into() },
    }
}
