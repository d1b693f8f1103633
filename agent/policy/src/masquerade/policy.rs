//! The policy that the config files add up to, and its defaults.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

/// The most ranges in a policy, over both lists and all files.
pub const MAX_RANGES: usize = 65_536;
/// The shortest resync interval. Events drive repair, so a shorter one would only burn CPU.
pub const MIN_RESYNC: Duration = Duration::from_secs(1);

const fn v4(a: u8, b: u8, c: u8, prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, 0), prefix))
}

const LINK_LOCAL_V4: IpNet = v4(169, 254, 0, 16);
const LINK_LOCAL_V6: IpNet = IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10));
/// RFC 1918's ranges.
pub const PRIVATE: [IpNet; 3] = [v4(10, 0, 0, 8), v4(172, 16, 0, 12), v4(192, 168, 0, 16)];
const OTHER_RESERVED: [IpNet; 8] = [
    v4(100, 64, 0, 10),
    v4(192, 0, 0, 24),
    v4(192, 0, 2, 24),
    v4(192, 88, 99, 24),
    v4(198, 18, 0, 15),
    v4(198, 51, 100, 24),
    v4(203, 0, 113, 24),
    v4(240, 0, 0, 4),
];

/// The flags that change how a config is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The default list holds every reserved IPv4 range, not only the private ones.
    pub all_reserved: bool,
    /// IPv6 values are allowed.
    pub ipv6: bool,
}

/// Which destinations keep the sender's address, and what the others see instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    pub non_masquerade: Vec<IpNet>,
    /// Holes in the exempt ranges. The longest prefix wins, and this list wins a tie.
    pub masquerade: Vec<IpNet>,
    pub masq_link_local: bool,
    pub masq_link_local_ipv6: bool,
    /// At most one address per family, used in place of the outgoing interface's.
    pub snat: Vec<IpAddr>,
    pub resync_interval: Duration,
}

impl Policy {
    /// The policy of a node with no config.
    pub fn defaults(options: &Options) -> Self {
        let reserved: &[IpNet] = if options.all_reserved { &OTHER_RESERVED } else { &[] };
        Self {
            non_masquerade: [&PRIVATE, reserved].concat(),
            masquerade: Vec::new(),
            masq_link_local: false,
            masq_link_local_ipv6: false,
            snat: Vec::new(),
            resync_interval: Duration::from_secs(60),
        }
    }

    /// The link-local ranges that are exempt.
    pub fn exempt_link_local(&self) -> impl Iterator<Item = IpNet> + use<> {
        [(LINK_LOCAL_V4, self.masq_link_local), (LINK_LOCAL_V6, self.masq_link_local_ipv6)]
            .into_iter()
            .filter_map(|(range, masqueraded)| (!masqueraded).then_some(range))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::defaults(&Options::default())
    }
}
