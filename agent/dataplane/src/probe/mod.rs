//! Probes: packets that test the way between two nodes' pods, with no pod at either end.
//!
//! A probe is a TCP SYN from the first address of a block here to the first address of a block there. It enters by a
//! veth, as a pod's packet does, so it meets the same routes, firewalls and tunnel. The other node's rules answer it
//! with a RST. Its port and sequence number tell it from a pod's packet, so a pod may have either address meanwhile.

mod packet;
mod sockets;

pub use packet::{Probe, Purpose, Sighting, Signal};
pub use sockets::{Receiver, Sender, check_support, send_through_tunnel};

pub(crate) const PORT: u16 = 48711;
/// The answer acknowledges the probe's length, which the mask leaves room for.
pub(crate) const SEQUENCE: u32 = 0xbe47_0000;
pub(crate) const SEQUENCE_MASK: u32 = 0xffff_0000;
