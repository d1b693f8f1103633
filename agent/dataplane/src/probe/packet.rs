//! Builds probes, and reads what comes of them. Pure.

use std::net::IpAddr;

use berth_proto::net::{Family, Mac};
use etherparse::{IpNumber, LaxIpSlice, PacketBuilder};

use super::{PORT, SEQUENCE};

const HOP_LIMIT: u8 = 64;

/// It travels in the sequence number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Tests the way that pods' packets take now.
    Test,
    /// Asks whether the tunnel would work. The RST would return the usual way, so the agent answers too.
    Trial,
    TrialAnswer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub from: IpAddr,
    pub to: IpAddr,
    /// Its source port, by which its answer is known.
    pub token: u16,
    /// Of the IP packet. It is never less than the headers.
    pub size: u16,
    pub purpose: Purpose,
}

impl Probe {
    /// An Ethernet frame that may not be fragmented. None if the addresses differ in family.
    pub(super) fn frame(&self, from: Mac, to: Mac) -> Option<Vec<u8>> {
        let link = PacketBuilder::ethernet2(from.0, to.0);
        let network = match (self.from, self.to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), HOP_LIMIT),
            (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), HOP_LIMIT),
            _ => return None,
        };
        let padding = vec![0; self.size.saturating_sub(Family::of(self.to).pick(40, 60)).into()];
        let mut frame = Vec::new();
        network.tcp(self.token, PORT, SEQUENCE + self.purpose as u32, 0).syn().write(&mut frame, &padding).ok()?;
        Some(frame)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The probe itself, as it leaves or arrives.
    Probe(Purpose),
    Answer,
    /// These three are ICMP errors.
    TooBig,
    Unreachable,
    Rejected,
}

/// A packet that berth's rules took for part of a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub signal: Signal,
    pub token: u16,
    pub from: IpAddr,
    pub to: IpAddr,
    /// The device that it came in by.
    pub device: Option<u32>,
}

impl Sighting {
    pub(super) fn read(bytes: &[u8], device: Option<u32>) -> Option<Self> {
        let (packet, _) = LaxIpSlice::from_slice(bytes).ok()?;
        let (protocol, body) = (packet.payload().ip_number, packet.payload().payload);
        let port = |body: &[u8], at: usize| Some(u16::from_be_bytes(*body.get(at..)?.first_chunk()?));
        let (signal, token) = if protocol != IpNumber::TCP {
            let (quoted, _) = LaxIpSlice::from_slice(body.get(8..)?).ok()?;
            (error(protocol, *body.first_chunk()?), port(quoted.payload().payload, 0)?)
        } else if port(body, 2)? == PORT {
            let purposes = [Purpose::Test, Purpose::Trial, Purpose::TrialAnswer];
            (Signal::Probe(*purposes.get(usize::from(port(body, 6)?))?), port(body, 0)?)
        } else {
            (Signal::Answer, port(body, 2)?)
        };
        Some(Self { signal, token, from: packet.source_addr(), to: packet.destination_addr(), device })
    }
}

fn error(protocol: IpNumber, type_and_code: [u8; 2]) -> Signal {
    match (protocol, type_and_code) {
        (IpNumber::ICMP, [3, 4]) | (IpNumber::IPV6_ICMP, [2, _]) => Signal::TooBig,
        (IpNumber::ICMP, [3, 0 | 1] | [11, _]) | (IpNumber::IPV6_ICMP, [1, 0 | 3] | [3, _]) => Signal::Unreachable,
        _ => Signal::Rejected,
    }
}

#[cfg(test)]
mod tests {
    use berth_proto::seeded;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_probe_has_its_size_and_is_recognised(is_v4: bool, token: u16, size in 60_u16..9000, purpose in 0_usize..3) {
            let family = if is_v4 { Family::V4 } else { Family::V6 };
            let purpose = [Purpose::Test, Purpose::Trial, Purpose::TrialAnswer][purpose];
            let probe = Probe { from: family.address(1), to: family.address(2), token, size, purpose };
            let packet = probe.frame(Mac::default(), Mac::default()).unwrap().split_off(14);
            prop_assert_eq!(packet.len(), usize::from(size));
            let expected = Sighting { signal: Signal::Probe(purpose), token, from: probe.from, to: probe.to, device: None };
            prop_assert_eq!(Sighting::read(&packet[..60], None), Some(expected));
        }

        #[test]
        fn what_is_read_is_never_more_than_the_bytes_say(mut bytes in prop::collection::vec(any::<u8>(), 1..128), is_v4: bool) {
            bytes[0] = if is_v4 { 0x45 } else { 0x60 };
            prop_assert!(Sighting::read(&bytes, None).is_none_or(|it| it.from.is_ipv4() == is_v4 && bytes.len() >= 24));
        }
    }
}
