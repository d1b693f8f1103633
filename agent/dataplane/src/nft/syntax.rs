//! Short ways to write the `nftables` crate's statements and expressions.

use std::{net::IpAddr, ops::RangeInclusive};

use berth_proto::{attachment::VETH_PREFIX, kernel::Set, net::Family};
use ipnet::IpNet;
use nftables::{
    expr::{
        self, BinaryOperation, CT, CTDir, Fib, FibFlag, FibResult, Meta, MetaKey, NamedExpression, NgMode, Numgen,
        Payload, PayloadBase, PayloadField, PayloadRaw, Prefix, RT, RTFamily, RTKey, Range, TcpOption,
    },
    stmt::{
        self, Counter, JumpTarget, Limit, Log, Mangle, Match, NAT, NATFamily, NATFlag, Operator, Reject, RejectType,
        VerdictMap,
    },
    types::{NfChainType, NfHook, RejectCode},
};

use super::model::{Chain, Rule, set_name};

pub(super) type Expression = expr::Expression<'static>;
pub(super) type Statement = stmt::Statement<'static>;

pub(super) const FIN: u32 = 0x01;
pub(super) const SYN: u32 = 0x02;
pub(super) const RST: u32 = 0x04;

// The crate has these two the wrong way round: it writes `GT` as "<".
pub(super) const LESS: Operator = Operator::GT;
pub(super) const GREATER: Operator = Operator::LT;

/// The crate has no word for deleting an element. berth never adds one without updating it, so `add` stands in.
pub(super) const DELETE: stmt::SetOp = stmt::SetOp::Add;

// Chains to which several features add.
pub(super) const FORWARD: Chain = filter_chain("forward", NfHook::Forward, 300);
pub(super) const INPUT: Chain = filter_chain("input", NfHook::Input, 300);
/// After the mangle chains, and before source NAT.
pub(super) const LEAVING: Chain = filter_chain("leaving", NfHook::Postrouting, -100);

pub(super) const fn filter_chain(name: &'static str, hook: NfHook, priority: i32) -> Chain {
    Chain(name, Some((NfChainType::Filter, hook, priority)))
}

pub(super) const fn snat_chain(name: &'static str, priority: i32) -> Chain {
    Chain(name, Some((NfChainType::NAT, NfHook::Postrouting, priority)))
}

pub(super) fn rule(purpose: &'static str, statements: impl IntoIterator<Item = Statement>) -> Rule {
    Rule { comment: Some(purpose.into()), expr: statements.into_iter().collect(), ..Rule::default() }
}

/// What may stand on the right of a test or an assignment.
pub(super) trait Value {
    fn expression(self) -> Expression;
}

impl Value for Expression {
    fn expression(self) -> Expression {
        self
    }
}

impl Value for u32 {
    fn expression(self) -> Expression {
        Expression::Number(self)
    }
}

impl Value for bool {
    fn expression(self) -> Expression {
        Expression::Boolean(self)
    }
}

impl Value for &str {
    fn expression(self) -> Expression {
        Expression::String(self.to_owned().into())
    }
}

impl Value for IpAddr {
    fn expression(self) -> Expression {
        self.to_string().expression()
    }
}

impl Value for IpNet {
    fn expression(self) -> Expression {
        let prefix = Prefix { addr: Box::new(self.network().expression()), len: self.prefix_len().into() };
        Expression::Named(NamedExpression::Prefix(prefix))
    }
}

impl Value for RangeInclusive<u16> {
    fn expression(self) -> Expression {
        let range = [self.start(), self.end()].map(|end| Expression::Number((*end).into()));
        if self.len() == 1 { range[0].clone() } else { Expression::Range(Box::new(Range { range })) }
    }
}

pub(super) fn meta(key: MetaKey) -> Expression {
    Expression::Named(NamedExpression::Meta(Meta { key }))
}

pub(super) fn ct(key: &'static str) -> Expression {
    Expression::Named(NamedExpression::CT(CT { key: key.into(), family: None, dir: None }))
}

pub(super) fn ct_reply(key: &'static str) -> Expression {
    Expression::Named(NamedExpression::CT(CT { key: key.into(), family: None, dir: Some(CTDir::Reply) }))
}

pub(super) fn field(protocol: &'static str, field: &'static str) -> Expression {
    let field = PayloadField { protocol: protocol.into(), field: field.into() };
    Expression::Named(NamedExpression::Payload(Payload::PayloadField(field)))
}

/// `end` is `saddr` or `daddr`.
pub(super) fn address(family: Family, end: &'static str) -> Expression {
    field(family.pick("ip", "ip6"), end)
}

/// Counts from the start of the transport header.
pub(super) fn transport_bits(offset: u32, len: u32) -> Expression {
    Expression::Named(NamedExpression::Payload(Payload::PayloadRaw(PayloadRaw { base: PayloadBase::TH, offset, len })))
}

/// `port` is `sport` or `dport`.
pub(super) fn endpoint(address: Expression, port: &'static str) -> Expression {
    Expression::Named(NamedExpression::Concat(vec![address, meta(MetaKey::L4proto), field("th", port)]))
}

pub(super) fn segment_size() -> Expression {
    Expression::Named(NamedExpression::TcpOption(TcpOption { name: "maxseg".into(), field: Some("size".into()) }))
}

pub(super) fn fib(result: FibResult, flags: &[FibFlag]) -> Expression {
    Expression::Named(NamedExpression::Fib(Fib { result, flags: flags.iter().copied().collect() }))
}

pub(super) fn next_hop(family: Family) -> Expression {
    let family = Some(family.pick(RTFamily::IP, RTFamily::IP6));
    Expression::Named(NamedExpression::RT(RT { key: RTKey::NextHop, family }))
}

/// nft's `rt ipsec`. The crate has no such key, so a field of the same name stands in for it.
pub(super) fn route_has_ipsec() -> Expression {
    field("rt", "ipsec")
}

pub(super) fn random_below(ng_mod: u32) -> Expression {
    Expression::Named(NamedExpression::Numgen(Numgen { mode: NgMode::Random, ng_mod, offset: None }))
}

pub(super) fn masked(value: Expression, bits: impl Value) -> Expression {
    Expression::BinaryOperation(Box::new(BinaryOperation::AND(value, bits.expression())))
}

pub(super) fn with_bits(value: Expression, bits: impl Value) -> Expression {
    Expression::BinaryOperation(Box::new(BinaryOperation::OR(vec![value, bits.expression()])))
}

pub(super) fn named_set(name: &str) -> Expression {
    format!("@{name}").expression()
}

pub(super) fn members(set: Set, family: Family) -> Expression {
    named_set(&set_name(set, family))
}

/// Matches the name of any pod's veth.
pub(super) fn any_pod() -> Expression {
    format!("{VETH_PREFIX}*").expression()
}

pub(super) fn test(left: Expression, op: Operator, right: impl Value) -> Statement {
    Statement::Match(Match { left, right: right.expression(), op })
}

pub(super) fn is(left: Expression, right: impl Value) -> Statement {
    test(left, Operator::EQ, right)
}

pub(super) fn is_not(left: Expression, right: impl Value) -> Statement {
    test(left, Operator::NEQ, right)
}

pub(super) fn ct_state(state: &str) -> Statement {
    test(ct("state"), Operator::IN, state)
}

pub(super) fn ct_status(status: &str) -> Statement {
    test(ct("status"), Operator::IN, status)
}

pub(super) fn pod(end: MetaKey) -> Statement {
    is(meta(end), any_pod())
}

pub(super) fn in_set(end: &'static str, set: Set, family: Family) -> Statement {
    is(address(family, end), members(set, family))
}

pub(super) fn not_in_set(end: &'static str, set: Set, family: Family) -> Statement {
    is_not(address(family, end), members(set, family))
}

/// Whether the source or the destination is an address of this node.
pub(super) fn is_local(end: FibFlag) -> Statement {
    is(fib(FibResult::Type, &[end]), "local")
}

pub(super) fn is_family(family: Family) -> Statement {
    is(meta(MetaKey::Nfproto), family.pick("ipv4", "ipv6"))
}

pub(super) fn is_protocol(protocol: &str) -> Statement {
    is(meta(MetaKey::L4proto), protocol)
}

pub(super) fn is_to_udp_port(port: u16) -> Statement {
    is(field("udp", "dport"), u32::from(port))
}

pub(super) fn has_bits(value: Expression, bits: u32) -> Statement {
    is_not(masked(value, bits), 0)
}

pub(super) fn has_flag(flags: u32) -> Statement {
    has_bits(field("tcp", "flags"), flags)
}

pub(super) fn per_second(rate: u32, burst: u32) -> Statement {
    let per = Some("second".into());
    Statement::Limit(Limit { rate, per, burst: Some(burst), rate_unit: None, burst_unit: None, inv: None })
}

pub(super) fn set(key: Expression, value: impl Value) -> Statement {
    Statement::Mangle(Mangle { key, value: value.expression() })
}

/// Adds the value to a learning set, or renews its timeout there.
pub(super) fn remember(elem: Expression, set: &str) -> Statement {
    Statement::Set(stmt::Set { op: stmt::SetOp::Update, elem, set: format!("@{set}").into() })
}

pub(super) fn forget(elem: Expression, set: &str) -> Statement {
    Statement::Set(stmt::Set { op: DELETE, elem, set: format!("@{set}").into() })
}

pub(super) fn counter() -> Statement {
    Statement::Counter(Counter::Anonymous(None))
}

/// Translates the source to `address`, or else masquerades.
pub(super) fn snat(address: Option<IpAddr>, ports: Option<RangeInclusive<u16>>, random_fully: bool) -> Statement {
    let nat = Some(NAT {
        addr: address.map(Value::expression),
        family: address.map(|address| Family::of(address).pick(NATFamily::IP, NATFamily::IP6)),
        port: ports.map(Value::expression),
        flags: random_fully.then(|| [NATFlag::FullyRandom].into()),
    });
    if address.is_some() { Statement::SNAT(nat) } else { Statement::Masquerade(nat) }
}

/// Settles the connection's source as it is, so that no later NAT chain changes it.
pub(super) fn keep_source(family: Family) -> Statement {
    let (addr, family) = (Some(address(family, "saddr")), Some(family.pick(NATFamily::IP, NATFamily::IP6)));
    Statement::SNAT(Some(NAT { addr, family, port: None, flags: None }))
}

pub(super) fn jump(Chain(name, _): Chain) -> Statement {
    Statement::Jump(JumpTarget { target: name.into() })
}

pub(super) fn goto(Chain(name, _): Chain) -> Statement {
    goto_named(name.into())
}

pub(super) fn goto_named(chain: String) -> Statement {
    Statement::Goto(JumpTarget { target: chain.into() })
}

/// Jumps to the chain that the map has for the value, if it has one.
pub(super) fn dispatch(key: Expression, map: &str) -> Statement {
    Statement::VerdictMap(VerdictMap { key, data: format!("@{map}").expression() })
}

pub(super) fn accept() -> Statement {
    Statement::Accept(None)
}

pub(super) fn stop() -> Statement {
    Statement::Return(None)
}

pub(super) fn discard() -> Statement {
    Statement::Drop(None)
}

/// Sends a copy of the packet to whoever listens to this netlink log group.
pub(super) fn log(group: u32, prefix: Option<&str>) -> Statement {
    Statement::Log(Some(Log { prefix: prefix.map(|it| it.to_owned().into()), ..Log::new(Some(group)) }))
}

pub(super) fn reject_with_reset() -> Statement {
    Statement::Reject(Some(Reject::new(Some(RejectType::TCPReset), None)))
}

pub(super) fn reject_as_unreachable() -> Statement {
    Statement::Reject(Some(Reject::new(Some(RejectType::ICMPX), Some(RejectCode::HostUnreach))))
}
