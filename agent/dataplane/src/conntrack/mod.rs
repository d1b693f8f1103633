//! Lists, deletes and shortens connection-tracking entries.
//!
//! conntrack has no index by address, so each function here makes the kernel walk its whole table, and must stay off
//! the event loop. Each walks it once. The kernel's address filter (`CTA_FILTER`) is of little use: it matches one of
//! an entry's four addresses a walk, it keeps softirqs off until it has found something, and older kernels invert it
//! for IPv6. Instead, a message is parsed only after its addresses have matched.

pub mod translated;

use std::net::{IpAddr, SocketAddr};

use berth_proto::{explain::Flow, net::Family};
use ipnet::IpNet;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily,
    conntrack::{
        ConntrackAttribute as Attribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Status, Tuple,
    },
};
use rtnetlink::{
    packet_core::{DefaultNla, NetlinkSerializable},
    sys::protocols::NETLINK_NETFILTER,
};

use crate::socket::{Message, Result, Socket, attribute, found, serialize, typed};

/// The size of a [`NetfilterHeader`].
const HEADER: usize = 4;

// Attribute numbers that the crate keeps private, or has no type for.
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_TIMEOUT: u16 = 7;
const CTA_ID: u16 = 12;
const CTA_ZONE: u16 = 18;
const CTA_MARK_MASK: u16 = 21;
const CTA_TUPLE_IP: u16 = 1;

/// A tracked connection, with the source and destination of each direction.
pub struct Entry {
    pub original: [IpAddr; 2],
    pub reply: [IpAddr; 2],
    pub answered: bool,
    pub source_translated: bool,
}

impl Entry {
    /// Runs on every entry of the table, so it allocates nothing.
    fn read(message: Message) -> Option<Self> {
        let Attribute::CtaStatus(status) = pick(message, &[CTA_STATUS]).next()? else { return None };
        Some(Self {
            original: ends(message, CTA_TUPLE_ORIG)?,
            reply: ends(message, CTA_TUPLE_REPLY)?,
            answered: status.contains(Status::SeenReply),
            source_translated: status.contains(Status::SrcNat),
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.original.into_iter().chain(self.reply)
    }
}

/// Parses the attributes of these kinds, and no others.
fn pick(message: Message, kinds: &[u16]) -> impl Iterator<Item = Attribute> {
    typed(message.attributes(HEADER), kinds)
}

/// The source and destination address of one direction.
fn ends(message: Message, direction: u16) -> Option<[IpAddr; 2]> {
    const BOTH_ENDS_OF_BOTH_FAMILIES: [u16; 4] = [1, 2, 3, 4];
    let addresses = attribute(attribute(message.attributes(HEADER), direction)?, CTA_TUPLE_IP)?;
    let (mut source, mut destination) = (None, None);
    for address in typed(addresses, &BOTH_ENDS_OF_BOTH_FAMILIES) {
        match address {
            IPTuple::SourceAddress(address) => source = Some(address),
            IPTuple::DestinationAddress(address) => destination = Some(address),
            _ => {}
        }
    }
    Some([source?, destination?])
}

/// The protocol of one direction, and its source and destination port. ICMP has no ports, so they are 0.
fn ports(tuple: &[Tuple]) -> (u8, [u16; 2]) {
    let (mut protocol, mut ports) = (0, [0; 2]);
    for part in tuple {
        let Tuple::Proto(fields) = part else { continue };
        for field in fields {
            match *field {
                ProtoTuple::Protocol(number) => protocol = number.into(),
                ProtoTuple::SourcePort(port) => ports[0] = port,
                ProtoTuple::DestinationPort(port) => ports[1] = port,
                _ => {}
            }
        }
    }
    (protocol, ports)
}

fn is_closed(info: &ProtoInfo) -> bool {
    const FIN_WAIT: u8 = 4;
    const CLOSE: u8 = 8;
    matches!(info, ProtoInfo::TCP(tcp) if tcp.iter().any(|it| matches!(it, ProtoInfoTCP::State(FIN_WAIT..=CLOSE))))
}

fn read_flow(message: Message, entry: &Entry) -> Option<Flow> {
    let (mut original, mut reply, mut closed) = (None, None, false);
    for attribute in pick(message, &[CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_PROTOINFO]) {
        match attribute {
            Attribute::CtaTupleOrig(tuple) => original = Some(ports(&tuple)),
            Attribute::CtaTupleReply(tuple) => reply = Some(ports(&tuple)),
            Attribute::CtaProtoInfo(info) => closed = info.iter().any(is_closed),
            _ => {}
        }
    }
    let ((protocol, original), (_, reply)) = (original?, reply?);
    let [from, to] = [0, 1].map(|end| SocketAddr::new(entry.original[end], original[end]));
    let [endpoint, seen_as] = [0, 1].map(|end| SocketAddr::new(entry.reply[end], reply[end]));
    Some(Flow { protocol, from, to, seen_as, endpoint, answered: entry.answered, closed, leased: false })
}

/// At most `limit` of the flows that `from` began to `to`.
pub fn flows(from: IpAddr, to: IpAddr, port: Option<u16>, limit: usize) -> Result<Vec<Flow>> {
    let mut left = limit;
    dump(&mut Socket::open(NETLINK_NETFILTER)?, Some(Family::of(to)), Vec::new(), |message| {
        let entry = Entry::read(message).filter(|entry| entry.original == [from, to])?;
        let flow = read_flow(message, &entry).filter(|flow| port.is_none_or(|port| port == flow.to.port()))?;
        left = left.checked_sub(1)?;
        Some(flow)
    })
}

/// Deletes the entries in which a freed address is any of the four, and returns their number. An address is freed if
/// it lies in `ranges` and `keep` does not accept it.
///
/// A call costs the same for one address as for many, so collect addresses before calling.
pub fn delete_addresses(ranges: &[IpNet], keep: impl Fn(IpAddr) -> bool) -> Result<usize> {
    // Sorted and disjoint, for a binary search.
    let ranges = IpNet::aggregate(&ranges.to_vec());
    let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else { return Ok(0) };
    let only_family = Some(Family::of(first.addr())).filter(|family| family.has(last.addr()));
    delete(only_family, |entry| entry.addresses().any(|address| contains(&ranges, address) && !keep(address)))
}

fn contains(sorted: &[IpNet], address: IpAddr) -> bool {
    let after = sorted.partition_point(|range| range.addr() <= address);
    sorted[..after].last().is_some_and(|range| range.contains(&address))
}

/// Deletes the entries that `matches` accepts, and returns their number.
pub fn delete_where(matches: impl Fn(&Entry) -> bool) -> Result<usize> {
    delete(None, matches)
}

fn delete(family: Option<Family>, matches: impl Fn(&Entry) -> bool) -> Result<usize> {
    sweep(family, Vec::new(), |message| Entry::read(message).filter(&matches).and_then(|_| deletion(message)))
}

fn deletion(message: Message) -> Option<NetfilterMessage> {
    // The id spares a newer connection with the same tuple.
    let id = pick(message, &[CTA_ID]).next()?;
    about(message, ConntrackMessage::Delete, [id])
}

/// Leaves at most `seconds` to the entries that have this mark, and takes the mark off.
pub fn shorten(mark: u32, seconds: u32) -> Result<usize> {
    let mask = |bits: u32| Attribute::Other(DefaultNla::new(CTA_MARK_MASK, bits.to_be_bytes().into()));
    sweep(None, vec![Attribute::CtaMark(mark), mask(u32::MAX)], |message| {
        let Attribute::CtaTimeout(left) = pick(message, &[CTA_TIMEOUT]).next()? else { return None };
        let changes = [Attribute::CtaTimeout(left.min(seconds)), Attribute::CtaMark(0), mask(mark)];
        about(message, ConntrackMessage::New, changes)
    })
}

/// A request about the entry that `message` describes.
fn about(
    message: Message,
    verb: fn(Vec<Attribute>) -> ConntrackMessage,
    extra: impl IntoIterator<Item = Attribute>,
) -> Option<NetfilterMessage> {
    // The tuple is required: a deletion without one would empty the table.
    let tuple = pick(message, &[CTA_TUPLE_ORIG]).next()?;
    let attributes = [tuple].into_iter().chain(pick(message, &[CTA_ZONE])).chain(extra).collect();
    let family = NetfilterHeader::parse(message.payload()).ok()?.family;
    Some(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), verb(attributes)))
}

/// The kernel leaves out the entries of another family, and those that differ from `filter`.
fn dump<T>(
    socket: &mut Socket,
    family: Option<Family>,
    filter: Vec<Attribute>,
    read: impl FnMut(Message) -> Option<T>,
) -> Result<Vec<T>> {
    use NetfilterProtoFamily::{IPv4, IPv6, Unspec};
    let header = NetfilterHeader::new(family.map_or(Unspec, |family| family.pick(IPv4, IPv6)), 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(filter));
    socket.dump(request.message_type(), &serialize(&request), read)
}

/// Dumps the table once, then sends the requests that `request` made. Returns their number.
fn sweep(
    family: Option<Family>,
    filter: Vec<Attribute>,
    mut request: impl FnMut(Message) -> Option<NetfilterMessage>,
) -> Result<usize> {
    let mut socket = Socket::open(NETLINK_NETFILTER)?;
    // Kept as bytes, which take less memory.
    let requests = dump(&mut socket, family, filter, |it| request(it).map(|it| (it.message_type(), serialize(&it))))?;
    for (kind, body) in &requests {
        found(socket.request(*kind, 0, body, |_| Some(())))?;
    }
    Ok(requests.len())
}

#[cfg(test)]
mod tests {
    use netlink_packet_netfilter::conntrack::Protocol;
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::socket::frame;

    fn tuple(source: &str, destination: &str) -> Vec<Tuple> {
        let [source, destination] = [source, destination].map(|end| end.parse::<SocketAddr>().unwrap());
        vec![
            Tuple::Ip(vec![IPTuple::SourceAddress(source.ip()), IPTuple::DestinationAddress(destination.ip())]),
            Tuple::Proto(vec![
                ProtoTuple::Protocol(Protocol::Tcp),
                ProtoTuple::SourcePort(source.port()),
                ProtoTuple::DestinationPort(destination.port()),
            ]),
        ]
    }

    fn other(kind: u16, value: &[u8]) -> Attribute {
        Attribute::Other(DefaultNla::new(kind, value.into()))
    }

    fn message(verb: ConntrackMessage) -> NetfilterMessage {
        NetfilterMessage::new(NetfilterHeader::new(NetfilterProtoFamily::IPv4, 0, 0), verb)
    }

    /// A pod's closed connection to a Service, translated at both ends.
    fn translated() -> Vec<Attribute> {
        vec![
            Attribute::CtaTupleOrig(tuple("10.244.0.5:4000", "10.96.0.1:443")),
            Attribute::CtaTupleReply(tuple("192.0.2.9:6443", "192.0.2.1:5000")),
            other(CTA_ZONE, &[0, 7]),
            other(999, b"from a newer kernel"),
            Attribute::CtaStatus(Status::SeenReply | Status::SrcNat),
            Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(vec![ProtoInfoTCP::State(7)])]),
            other(CTA_ID, &[1, 2, 3, 4]),
        ]
    }

    #[test]
    fn a_flow_has_both_translations_and_its_state() {
        let bytes = frame(&message(ConntrackMessage::New(translated())));
        let entry = Entry::read(Message(&bytes)).unwrap();
        let flow = read_flow(Message(&bytes), &entry).unwrap();
        assert_eq!(
            [flow.from, flow.to, flow.endpoint, flow.seen_as].map(|end| end.to_string()),
            ["10.244.0.5:4000", "10.96.0.1:443", "192.0.2.9:6443", "192.0.2.1:5000"]
        );
        assert_eq!((flow.protocol, flow.answered, flow.closed, entry.source_translated), (6, true, true, true));
    }

    #[test]
    fn a_deletion_names_its_tuple_zone_and_id_or_is_not_made() {
        let entry = translated();
        let deletion = |entry: &[Attribute]| deletion(Message(&frame(&message(ConntrackMessage::New(entry.into())))));
        let named = [0, 2, 6].map(|index| entry[index].clone());
        assert_eq!(deletion(&entry), Some(message(ConntrackMessage::Delete(named.into()))));
        assert_eq!(deletion(&entry[1..]), None);
    }

    fn address() -> impl Strategy<Value = IpAddr> {
        (proptest::sample::select(&Family::BOTH), 0..64_u128).prop_map(|(family, number)| family.address(number))
    }

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn the_binary_search_agrees_with_a_scan(ranges in vec((address(), 0..5_u8), 0..12), address in address()) {
            let range = |(start, bits)| IpNet::new_assert(start, IpNet::from(start).prefix_len() - bits);
            let ranges: Vec<_> = ranges.into_iter().map(range).collect();
            let scanned = ranges.iter().any(|range| range.contains(&address));
            prop_assert_eq!(contains(&IpNet::aggregate(&ranges), address), scanned);
        }
    }
}
