//! What the controller and the agents must agree on about egress addresses.
//!
//! A pod's node picks the address, and sends the packet to that address's gateway in VXLAN. Each address has its own
//! VNI and MAC, so the gateway needs to know nothing of the pod.

pub mod probe;

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::{
    digest, hex,
    kernel::BERTH_ID,
    net::{Family, Mac},
};

/// Starts the name of each address's VXLAN device.
pub const DEVICE_PREFIX: &str = "vx-eg";
/// An address's VNI and routing table are this plus its number.
const FIRST_ID: u32 = BERTH_ID << 8;
const MAC_ROLE: u8 = 5;

/// An address of an EgressPolicy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EgressAddress {
    pub address: IpAddr,
    /// Unique in the cluster, and never zero. The controller gives it out again once the address has gone.
    pub number: u8,
    /// Tells it from an earlier address with the same number, which a node may still know.
    tag: [u8; 4],
}

impl EgressAddress {
    pub fn new(policy_uid: &str, address: IpAddr, number: u8) -> Self {
        Self { address, number, tag: digest(&[policy_uid.as_bytes(), address.to_string().as_bytes()]) }
    }

    pub fn family(self) -> Family {
        Family::of(self.address)
    }

    pub fn mac(self) -> Mac {
        let [a, b, c, d] = self.tag;
        Mac::local(MAC_ROLE, [self.number, a, b, c, d])
    }

    pub fn device(self) -> String {
        format!("{DEVICE_PREFIX}{}", hex(&self.mac().0[1..]))
    }

    /// Its VNI, and its routing table.
    pub fn id(self) -> u32 {
        FIRST_ID + u32::from(self.number)
    }

    /// A name for its MAC in routes. Nothing is ever sent to it.
    pub fn next_hop(self) -> IpAddr {
        let [a, b, ..] = self.tag;
        let link_local =
            Ipv6Addr::new(0xfe80, 0, 0, 0, 0, BERTH_ID as u16, self.number.into(), u16::from_be_bytes([a, b]));
        self.family().pick(Ipv4Addr::new(240, self.number, a, b).into(), link_local.into())
    }

    /// The packet mark that picks its routing table. `own_bit` is berth's mark.
    pub fn mark(self, own_bit: u32) -> u32 {
        own_bit | u32::from(self.number) << number_bits(own_bit).trailing_zeros()
    }
}

/// The bits of the packet mark that hold an address's number during the routing decision.
pub fn number_bits(own_bit: u32) -> u32 {
    if own_bit >> 24 == 0 { 0xff00_0000 } else { 0x00ff_0000 }
}

/// Whether it is the VNI or the routing table of some egress address.
pub fn is_egress_id(id: u32) -> bool {
    id >> 8 == BERTH_ID
}

/// The VNI of the egress address that has this MAC.
pub fn vni_of(mac: Mac) -> Option<u32> {
    (mac.0[0] == Mac::local(MAC_ROLE, [0; 5]).0[0]).then(|| FIRST_ID + u32::from(mac.0[1]))
}

/// Stands for the specs of all EgressPolicies. Takes each one's UID and generation, in the order of their names.
pub fn revision<'a>(policies: impl IntoIterator<Item = (&'a str, i64)>) -> String {
    let text: String = policies.into_iter().map(|(uid, generation)| format!("{uid}/{generation},")).collect();
    hex(&digest::<4>(&[text.as_bytes()]))
}

/// The message of a Node's condition `EgressPolicy` while that is True.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeReport {
    /// The [`revision`] that the node's kernel has.
    pub revision: String,
    /// None if the node has no tunnel, and so cannot be a gateway.
    pub tunnel: Option<SocketAddr>,
}

impl fmt::Display for NodeReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "revision {}", self.revision)?;
        self.tunnel.iter().try_for_each(|tunnel| write!(out, ", tunnel {tunnel}"))
    }
}

impl FromStr for NodeReport {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let part = |name| text.split(", ").find_map(|part| part.strip_prefix(name));
        Ok(Self {
            revision: part("revision ").ok_or(())?.into(),
            tunnel: part("tunnel ").and_then(|it| it.parse().ok()),
        })
    }
}

/// Why a packet that an EgressPolicy concerns was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum EgressDrop {
    /// The policy has no address of the packet's family.
    NoAddress,
    /// No node serves the address just now.
    NoGateway,
    /// A policy may select the pod, and its labels are unknown.
    PodUnknown,
    /// Its connection began under another source.
    WrongSource,
}

/// An egress address as `/status` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressStatus {
    pub address: IpAddr,
    pub device: String,
    /// The node that holds it.
    pub gateway: Option<String>,
    /// Whether this node translates to it now.
    pub is_served_here: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_reads_back_and_ignores_what_a_later_release_adds() {
        for tunnel in [None, "192.0.2.11:4789".parse().ok(), "[2001:db8::11]:8472".parse().ok()] {
            let report = NodeReport { revision: revision([("uid", 1)]), tunnel };
            assert_eq!(format!("{report}, more 1").parse(), Ok(report));
        }
        assert_eq!("".parse::<NodeReport>(), Err(()));
    }

    #[test]
    fn an_address_that_reuses_a_number_has_another_mac_device_and_next_hop() {
        let address = "192.0.2.130".parse().unwrap();
        let [old, new] = ["old", "new"].map(|uid| EgressAddress::new(uid, address, 255));
        assert_eq!((vni_of(old.mac()), new.device().len()), (Some(new.id()), 15));
        assert!(old.mac() != new.mac() && old.device() != new.device() && old.next_hop() != new.next_hop());
        assert_eq!([0x1000, 1 << 31].map(|bit| new.mark(bit)), [0xff00_1000, 0x80ff_0000]);
    }
}
