//! Routing rules.

use berth_proto::{
    egress::is_egress_id,
    kernel::{BERTH_ID, ForeignRule, Item, MAIN_TABLE, MarkRule, Rule},
    net::Family,
};
use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};

use super::connection::{Netlink, address_family, parse};
use crate::socket::{Message, Result};

pub(super) enum FoundRule {
    Own(Item),
    Foreign(ForeignRule),
}

/// None for a rule that cannot take packets away from berth's routes.
pub(super) fn read(message: Message, own_protocol: u8) -> Option<FoundRule> {
    let (Rtm::NewRule(message) | Rtm::DelRule(message)) = parse(message)? else { return None };
    let header = &message.header;
    let family = Family::BOTH.into_iter().find(|family| address_family(*family) == header.family)?;
    let (mut from, mut to) = (family.everything(), family.everything());
    let (mut table, mut priority, mut mark, mut mask, mut protocol, mut suppressed) = (0, 0, 0, 0, 0, None);
    for attribute in &message.attributes {
        match attribute {
            RuleAttribute::Source(address) => from = IpNet::new(*address, header.src_len).ok()?,
            RuleAttribute::Destination(address) => to = IpNet::new(*address, header.dst_len).ok()?,
            RuleAttribute::Table(it) => table = *it,
            RuleAttribute::Priority(it) => priority = *it,
            RuleAttribute::FwMark(it) => mark = *it,
            RuleAttribute::FwMask(it) => mask = *it,
            RuleAttribute::Protocol(it) => protocol = (*it).into(),
            // The kernel gives all ones for none.
            RuleAttribute::SuppressPrefixLen(it) => suppressed = u8::try_from(*it).ok(),
            _ => {}
        }
    }
    let own =
        |net, min_prefix| Some(FoundRule::Own(Item::Rule(Rule { priority, net, min_prefix, unless_marked: mask })));
    let foreign = |to, mark| Some(FoundRule::Foreign(ForeignRule { priority, to, mark, table }));
    match (table, suppressed) {
        (BERTH_ID, _) => own(from, None).filter(|_| protocol == own_protocol),
        _ if is_egress_id(table) => (protocol == own_protocol).then_some(FoundRule::Own(Item::MarkRule(MarkRule {
            family,
            priority,
            mark,
            mask,
            table,
        }))),
        (MAIN_TABLE, Some(len)) if protocol == own_protocol => own(to, Some(len.saturating_add(1))),
        // A VRF's rule names no table, and the local one has no route to pods.
        (0 | 255, _) => None,
        _ if header.flags.contains(RuleFlags::Invert) => foreign(family.everything(), 0),
        _ => foreign(to, mark & mask),
    }
}

fn to_a_table(family: Family, priority: u32, protocol: u8) -> RuleMessage {
    let mut message = RuleMessage::default();
    (message.header.family, message.header.action) = (address_family(family), RuleAction::ToTable);
    message.attributes.extend([RuleAttribute::Priority(priority), RuleAttribute::Protocol(protocol.into())]);
    message
}

pub(super) fn by_mark(&MarkRule { family, priority, mark, mask, table }: &MarkRule, protocol: u8) -> RuleMessage {
    let mut message = to_a_table(family, priority, protocol);
    message.attributes.extend([RuleAttribute::FwMark(mark), RuleAttribute::FwMask(mask), RuleAttribute::Table(table)]);
    message
}

pub(super) fn message(rule: &Rule, protocol: u8) -> RuleMessage {
    let mut message = to_a_table(Family::of(rule.net.addr()), rule.priority, protocol);
    let RuleMessage { header, attributes, .. } = &mut message;
    attributes.extend((rule.unless_marked != 0).then_some(RuleAttribute::FwMask(rule.unless_marked)));
    match rule.min_prefix {
        None => {
            header.src_len = rule.net.prefix_len();
            attributes.extend([RuleAttribute::Source(rule.net.addr()), RuleAttribute::Table(BERTH_ID)]);
        }
        Some(len) => {
            header.dst_len = rule.net.prefix_len();
            attributes.extend([RuleAttribute::Destination(rule.net.addr()), RuleAttribute::Table(MAIN_TABLE)]);
            attributes.push(RuleAttribute::SuppressPrefixLen(len.saturating_sub(1).into()));
        }
    }
    message
}

impl Netlink {
    /// berth's rules, and other programs'.
    pub(super) fn rules(&mut self) -> Result<(Vec<Item>, Vec<ForeignRule>)> {
        let (mut request, protocol) = (RuleMessage::default(), self.protocol);
        request.header.action = RuleAction::Unspec;
        let (mut own, mut foreign) = (Vec::new(), Vec::new());
        for rule in self.dump(Rtm::GetRule(request), |message| read(message, protocol))? {
            match rule {
                FoundRule::Own(rule) => own.push(rule),
                FoundRule::Foreign(rule) => foreign.push(rule),
            }
        }
        Ok((own, foreign))
    }
}
