//! Lists, deletes and shortens connection-tracking entries.

use std::net::{IpAddr, SocketAddr};

use berth_proto::{
    explain::Flow,
    net::{Family, from_bytes},
};
use rtnetlink::packet_core::NLA_F_NESTED;

use crate::{
    netfilter::{self, number, value},
    socket::{Message, Result, attribute, attributes, found},
};

const UPDATE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 0);
const GET: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 1);
const DELETE: u16 = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, 2);

const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
const MARK_MASK: u16 = 21;

/// Sources and destinations.
pub struct Entry {
    pub original: [IpAddr; 2],
    pub reply: [IpAddr; 2],
    pub answered: bool,
    pub source_translated: bool,
}

impl Entry {
    fn read(message: Message) -> Option<Self> {
        const TUPLE_IP: u16 = 1;
        const SEEN_REPLY: u32 = 1 << 1;
        const SOURCE_NAT: u32 = 1 << 4;
        let ends = |tuple| {
            let mut addresses = attributes(attribute(value(message, tuple)?, TUPLE_IP)?).map(|(_, it)| from_bytes(it));
            Some([addresses.next()??, addresses.next()??])
        };
        let status = number(message, STATUS)?;
        Some(Self {
            original: ends(TUPLE_ORIGINAL)?,
            reply: ends(TUPLE_REPLY)?,
            answered: status & SEEN_REPLY != 0,
            source_translated: status & SOURCE_NAT != 0,
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.original.into_iter().chain(self.reply)
    }
}

/// The protocol of a tuple, and its source and destination ports.
fn ports(message: Message, tuple: u16) -> Option<(u8, [u16; 2])> {
    const TUPLE_PROTOCOL: u16 = 2;
    const NUMBER: u16 = 1;
    const PORTS: [u16; 2] = [2, 3];
    let protocol = attribute(value(message, tuple)?, TUPLE_PROTOCOL)?;
    let port = |kind| attribute(protocol, kind).and_then(|it| it.try_into().ok()).map_or(0, u16::from_be_bytes);
    Some((*attribute(protocol, NUMBER)?.first()?, PORTS.map(port)))
}

fn is_closed(message: Message) -> bool {
    const PROTOCOL_INFO: u16 = 4;
    const TCP: u16 = 1;
    const STATE: u16 = 1;
    const FIN_WAIT: u8 = 4;
    const CLOSE: u8 = 8;
    let state = || attribute(attribute(value(message, PROTOCOL_INFO)?, TCP)?, STATE);
    matches!(state(), Some([FIN_WAIT..=CLOSE]))
}

/// At most `limit` of the flows that `from` began to `to`.
pub fn flows(from: IpAddr, to: IpAddr, port: Option<u16>, limit: usize) -> Result<Vec<Flow>> {
    let family = Family::of(to).pick(libc::AF_INET, libc::AF_INET6) as u8;
    let mut left = limit;
    netfilter::open()?.dump(GET, &netfilter::body(family, &[]), |message| {
        let entry = Entry::read(message).filter(|entry| entry.original == [from, to])?;
        let ((protocol, original), (_, reply)) = (ports(message, TUPLE_ORIGINAL)?, ports(message, TUPLE_REPLY)?);
        left = left.checked_sub(1).filter(|_| port.is_none_or(|port| port == original[1]))?;
        let [endpoint, seen_as] = [0, 1].map(|end| SocketAddr::new(entry.reply[end], reply[end]));
        let (from, to) = (SocketAddr::new(from, original[0]), SocketAddr::new(to, original[1]));
        Some(Flow {
            protocol,
            from,
            to,
            seen_as,
            endpoint,
            answered: entry.answered,
            closed: is_closed(message),
            leased: false,
        })
    })
}

/// A request about the entry that `message` describes.
fn about(message: Message, extra: &[(u16, &[u8])]) -> Option<Vec<u8>> {
    let mut attributes = vec![(TUPLE_ORIGINAL | NLA_F_NESTED, value(message, TUPLE_ORIGINAL)?)];
    attributes.extend(extra);
    attributes.extend(value(message, ZONE).map(|zone| (ZONE, zone)));
    Some(netfilter::body(netfilter::family(message), &attributes))
}

/// Dumps the table once, then sends the requests that `request` made. Returns their number.
fn sweep(filter: &[(u16, &[u8])], kind: u16, request: impl FnMut(Message) -> Option<Vec<u8>>) -> Result<usize> {
    let mut socket = netfilter::open()?;
    let requests = socket.dump(GET, &netfilter::body(0, filter), request)?;
    for body in &requests {
        found(socket.request(kind, 0, body, |_| Some(())))?;
    }
    Ok(requests.len())
}

pub fn delete_where(doomed: impl Fn(&Entry) -> bool) -> Result<usize> {
    // The id spares a newer connection with the same tuple.
    sweep(&[], DELETE, |message| {
        Entry::read(message).filter(&doomed).and_then(|_| about(message, &[(ID, value(message, ID)?)]))
    })
}

/// Leaves at most `seconds` to the entries that have this mark, and takes the mark off.
pub fn shorten(mark: u32, seconds: u32) -> Result<usize> {
    sweep(&[(MARK, &mark.to_be_bytes()), (MARK_MASK, &u32::MAX.to_be_bytes())], UPDATE, |message| {
        let left = number(message, TIMEOUT)?.min(seconds);
        about(message, &[(TIMEOUT, &left.to_be_bytes()), (MARK, &[0; 4]), (MARK_MASK, &mark.to_be_bytes())])
    })
}
