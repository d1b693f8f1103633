use berth_dataplane::netlink::{self as today, Setting};
use berth_proto::net::Mac;

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub kind: String,
    pub qdisc: String,
    pub mac: Mac,
    pub mtu: u32,
    pub group: u32,
    pub ethernet: bool,
    pub up: bool,
    pub running: bool,
    pub forwards_ipv4: bool,
    pub has_ipv6: bool,
    pub peer: Option<u32>,
    pub peer_namespace: Option<i32>,
    /// For the fields that are private or new.
    today: today::Link,
}

impl From<today::Link> for Link {
    fn from(today: today::Link) -> Self {
        let today::Link { index, mac, mtu, group, ethernet, up, running, peer, peer_namespace, .. } = today;
        Self {
            index,
            name: today.name.clone(),
            alias: today.alias.clone(),
            kind: today.kind.clone(),
            qdisc: today.qdisc.clone(),
            mac,
            mtu,
            group,
            ethernet,
            up,
            running,
            forwards_ipv4: today.sysctl(Setting::FORWARDING).is_some_and(|value| value != 0),
            has_ipv6: today.sysctl(Setting::DISABLE_IPV6) == Some(0),
            peer,
            peer_namespace,
            today,
        }
    }
}

/// The caller may have edited the public fields.
impl From<Link> for today::Link {
    fn from(old: Link) -> Self {
        let mut it = old.today;
        (it.index, it.name, it.alias, it.kind, it.qdisc) = (old.index, old.name, old.alias, old.kind, old.qdisc);
        (it.mac, it.mtu, it.group, it.ethernet) = (old.mac, old.mtu, old.group, old.ethernet);
        (it.up, it.running, it.peer, it.peer_namespace) = (old.up, old.running, old.peer, old.peer_namespace);
        it
    }
}
