//! The instructions that the kernel runs for a rule. netlink calls them expressions.
//!
//! An instruction is built with the attributes that the kernel reports for it, so that one that was compiled equals
//! one that was read back.

use berth_proto::net::Family;

use crate::{
    netfilter::nest,
    nfnetlink::{Attributes, terminated},
    nft_attributes as nfta,
};

/// The register that holds the value in hand. Registers 1 to 4 hold 16 bytes each.
pub(super) const VALUE: u32 = 1;
const VERDICT: u32 = 0;

/// The register that starts so many bytes into [`VALUE`], by the number that the kernel reports for it.
pub(super) fn register_at(offset: usize) -> u32 {
    let words = offset as u32 / 4;
    if words.is_multiple_of(4) { VALUE + words / 4 } else { libc::NFT_REG32_00 as u32 + words }
}

#[derive(Clone, Debug)]
pub(super) struct Instruction {
    pub name: String,
    /// As netlink has them, since a table may have a hundred thousand instructions.
    attributes: Box<[u8]>,
}

impl Instruction {
    pub fn new(name: &str, numbers: &[(u16, u32)]) -> Self {
        let attributes = numbers.iter().flat_map(|(kind, number)| nest(&[(*kind, &number.to_be_bytes())])).collect();
        Self { name: name.into(), attributes }
    }

    pub fn with(self, kind: u16, bytes: &[u8]) -> Self {
        Self { attributes: [&self.attributes[..], &nest(&[(kind, bytes)])].concat().into(), ..self }
    }

    fn with_value(self, kind: u16, value: &[u8]) -> Self {
        self.with(kind, &nest(&[(nfta::DATA_VALUE, value)]))
    }

    pub fn parse(expression: Attributes<'_>) -> Self {
        let attributes = expression.get(nfta::EXPRESSION_DATA).bytes().into();
        Self { name: expression.get(nfta::EXPRESSION_NAME).text(), attributes }
    }

    /// In the order of their kinds.
    pub fn attributes(&self) -> Vec<(u16, &[u8])> {
        let mut all: Vec<_> = crate::socket::attributes(&self.attributes).collect();
        all.sort_unstable();
        all
    }

    pub fn get(&self, kind: u16) -> Attributes<'_> {
        Attributes::new(&self.attributes).get(kind)
    }

    pub fn number(&self, kind: u16) -> u32 {
        self.get(kind).int().unwrap_or(0).cast_unsigned()
    }

    pub fn value(&self, kind: u16) -> &[u8] {
        self.get(kind).get(nfta::DATA_VALUE).bytes()
    }

    /// The attributes that decide what the instruction does. The kernel leaves out some zeros and adds others, and a
    /// later kernel may report attributes that berth does not know.
    fn settings(&self) -> impl Iterator<Item = (u16, &[u8])> {
        let last_known = match self.name.as_str() {
            "counter" | "notrack" => 0,
            "immediate" | "log" | "reject" | "rt" => 2,
            "cmp" | "fib" | "masq" | "meta" => 3,
            "ct" | "dynset" | "numgen" => 4,
            "byteorder" | "limit" | "lookup" => 5,
            "exthdr" | "nat" => 7,
            "bitwise" | "payload" => 8,
            _ => u16::MAX,
        };
        self.attributes().into_iter().filter(move |(kind, bytes)| *kind <= last_known && *bytes != [0; 4])
    }

    pub fn constant(register: u32, value: &[u8]) -> Self {
        Self::new("immediate", &[(nfta::IMMEDIATE_DREG, register)]).with_value(nfta::IMMEDIATE_DATA, value)
    }

    pub fn verdict(code: i32, chain: Option<&str>) -> Self {
        let mut verdict = nest(&[(nfta::VERDICT_CODE, &code.to_be_bytes())]);
        verdict.extend(chain.into_iter().flat_map(|chain| nest(&[(nfta::VERDICT_CHAIN, &terminated(chain))])));
        Self::new("immediate", &[(nfta::IMMEDIATE_DREG, VERDICT)])
            .with(nfta::IMMEDIATE_DATA, &nest(&[(nfta::DATA_VERDICT, &verdict)]))
    }

    pub fn compare(operator: i32, value: &[u8]) -> Self {
        Self::new("cmp", &[(nfta::CMP_SREG, VALUE), (nfta::CMP_OPERATOR, operator.cast_unsigned())])
            .with_value(nfta::CMP_DATA, value)
    }

    pub fn lookup(set: &str, is_inverted: bool) -> Self {
        Self::new("lookup", &[(nfta::LOOKUP_SREG, VALUE), (nfta::LOOKUP_FLAGS, is_inverted.into())])
            .with(nfta::LOOKUP_SET, &terminated(set))
    }

    /// Takes the verdict that a map has for the value, if it has one.
    pub fn lookup_verdict(map: &str) -> Self {
        Self::lookup(map, false).with(nfta::LOOKUP_DREG, &VERDICT.to_be_bytes())
    }

    pub fn update(set: &str) -> Self {
        let numbers = [(nfta::DYNSET_OPERATION, libc::NFT_DYNSET_OP_UPDATE as u32), (nfta::DYNSET_SREG, VALUE)];
        Self::new("dynset", &numbers).with(nfta::DYNSET_SET, &terminated(set))
    }

    pub fn delete(set: &str) -> Self {
        let numbers = [(nfta::DYNSET_OPERATION, nfta::DYNSET_DELETE), (nfta::DYNSET_SREG, VALUE)];
        Self::new("dynset", &numbers).with(nfta::DYNSET_SET, &terminated(set))
    }

    pub fn mask(mask: &[u8]) -> Self {
        Self::mask_and_set(mask, &vec![0; mask.len()])
    }

    /// Keeps the bits of `mask`, and then sets `bits`.
    pub fn mask_and_set(mask: &[u8], bits: &[u8]) -> Self {
        let mask: &[u8] = &mask.iter().zip(bits).map(|(keep, set)| keep & !set).collect::<Vec<_>>();
        let numbers =
            [(nfta::BITWISE_SREG, VALUE), (nfta::BITWISE_DREG, VALUE), (nfta::BITWISE_LEN, mask.len() as u32)];
        Self::new("bitwise", &numbers).with_value(nfta::BITWISE_MASK, mask).with_value(nfta::BITWISE_XOR, bits)
    }

    /// The kernel compares bytes, so `<` and `>` need a number in network order.
    pub fn to_network_order(len: u32) -> Self {
        let numbers = [
            (nfta::BYTEORDER_SREG, VALUE),
            (nfta::BYTEORDER_DREG, VALUE),
            (nfta::BYTEORDER_OP, libc::NFT_BYTEORDER_HTON as u32),
            (nfta::BYTEORDER_LEN, len),
            (nfta::BYTEORDER_SIZE, len),
        ];
        Self::new("byteorder", &numbers)
    }

    pub fn limit(packets_per_second: u32, burst: u32) -> Self {
        Self::new("limit", &[(nfta::LIMIT_BURST, burst), (nfta::LIMIT_TYPE, libc::NFT_LIMIT_PKTS as u32)])
            .with(nfta::LIMIT_RATE, &u64::from(packets_per_second).to_be_bytes())
            .with(nfta::LIMIT_SECONDS, &1u64.to_be_bytes())
    }

    pub fn log(group: u16, prefix: Option<&str>) -> Self {
        let log = Self::new("log", &[]).with(nfta::LOG_GROUP, &group.to_be_bytes());
        prefix.into_iter().fold(log, |log, prefix| log.with(nfta::LOG_PREFIX, &terminated(prefix)))
    }

    pub fn reject_with_reset() -> Self {
        Self::new("reject", &[(nfta::REJECT_TYPE, libc::NFT_REJECT_TCP_RST as u32)])
    }

    pub fn reject_as_unreachable() -> Self {
        Self::new("reject", &[(nfta::REJECT_TYPE, libc::NFT_REJECT_ICMPX_UNREACH as u32)])
            .with(nfta::REJECT_CODE, &[libc::NFT_REJECT_ICMPX_HOST_UNREACH as u8])
    }

    /// Takes the address from [`VALUE`], and the first and last port from the registers in `ports`.
    pub fn snat(family: Family, ports: Option<[u32; 2]>, flags: u32) -> Self {
        let mut numbers = vec![
            (nfta::NAT_TYPE, libc::NFT_NAT_SNAT as u32),
            (nfta::NAT_FAMILY, family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u32),
            (nfta::NAT_ADDRESS_MIN, VALUE),
            (nfta::NAT_ADDRESS_MAX, VALUE),
            (nfta::NAT_FLAGS, flags | nfta::NAT_HAS_ADDRESS),
        ];
        numbers.extend([nfta::NAT_PORT_MIN, nfta::NAT_PORT_MAX].into_iter().zip(ports.into_iter().flatten()));
        Self::new("nat", &numbers)
    }

    pub fn masquerade(ports: Option<[u32; 2]>, flags: u32) -> Self {
        let mut numbers = vec![(nfta::MASQ_FLAGS, flags)];
        numbers.extend([nfta::MASQ_PORT_MIN, nfta::MASQ_PORT_MAX].into_iter().zip(ports.into_iter().flatten()));
        Self::new("masq", &numbers)
    }
}

impl PartialEq for Instruction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.settings().eq(other.settings())
    }
}
