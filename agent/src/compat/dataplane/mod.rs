//! Today's functions take the adapter `Netlink` through `Deref`, so that alone calls for no adapter of theirs.

pub mod cleanup;
pub mod netlink;
pub mod nftables;

pub mod announce {
    use std::net::IpAddr;

    pub use berth_dataplane::announce::sysctls;

    use super::netlink::Link;
    use crate::compat::convert::copy;

    #[deprecated = "kept only for older programs"]
    pub fn announce(link: &Link, addresses: impl Iterator<Item = IpAddr>) -> anyhow::Result<()> {
        berth_dataplane::announce::announce(&copy(link), addresses)
    }
}

pub mod config_files {
    pub use berth_proto::config_files::{folder, read};
}

pub mod config_watch {
    pub use berth_dataplane::config_watch::{ConfigWatch, Touch};
}

pub mod conntrack {
    pub use berth_dataplane::conntrack::{Entry, delete_where, flows, shorten};
}

pub mod drops {
    pub use berth_dataplane::drops::{Counter, read};
}

pub mod fastpath {
    pub use berth_dataplane::fastpath::{
        Device, Hook, Hooks, Maps, Settings, is_own_filter, load, pins, qdisc_note, unhook,
    };

    use super::netlink::{Link, Netlink};
    use crate::compat::convert::copy;

    #[deprecated = "kept only for older programs"]
    pub fn is_shaped(host: &mut Netlink, link: &Link, is_pod: bool) -> anyhow::Result<bool> {
        berth_dataplane::fastpath::is_shaped(host, &copy(link), is_pod)
    }
}

pub mod foreign {
    pub use berth_dataplane::host_firewall::{
        Chains, OldChain, Packet, delete_own_table, dropping_chains, every_old_chain, old_chains, own_families, retire,
        service,
    };
}

pub mod inspect {
    pub use berth_dataplane::inspect::{
        Address, Device, Network, Route, Routes, forwarding_off, may_read, own_table, pods,
    };
    use berth_policy::explain::facts::LocalPod;

    use super::netlink::Link;
    use crate::compat::convert::copy;

    #[deprecated = "kept only for older programs"]
    pub fn pod_behind(link: &Link) -> Option<LocalPod> {
        berth_dataplane::inspect::pod_behind(&copy(link))
    }

    pub mod sets {
        pub use berth_dataplane::inspect::sets::{holds, is_cluster_ip, is_uplink, ranges, serves_pods};
    }
}

pub mod process {
    pub use berth_dataplane::process::{claim_node, release_memory, spare_memory};
}

pub mod socket {
    pub use berth_dataplane::socket::{
        BUFFER, Error, HEADER, Message, Result, Socket, attribute, attributes, found, text, word,
    };
}

pub mod sysctl {
    pub use berth_dataplane::sysctl::{for_fast_path, forwarding, of_device, read, write};
}
