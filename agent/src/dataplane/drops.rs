//! Reads the counters of the rules in berth's table that drop packets.

use std::io;

use super::nfnetlink::{Attributes, Request};
use crate::model::status::Dropped;

const RULE_TABLE: u16 = 1;
const RULE_CHAIN: u16 = 2;
const RULE_HANDLE: u16 = 3;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const COUNTER_PACKETS: u16 = 2;

/// A rule's counter. Writing the table anew starts it from zero, under another handle.
pub struct Counter {
    pub handle: u64,
    pub cause: Dropped,
    pub packets: u64,
}

/// Asks over netlink, since `nft` would load every set element first.
pub fn read() -> io::Result<Vec<Counter>> {
    let number = |attribute: Attributes<'_>| attribute.bytes().try_into().ok().map(u64::from_be_bytes);
    Request::new(libc::NFT_MSG_GETRULE, libc::NFPROTO_INET, &[(RULE_TABLE, b"berth\0")]).dump(|_, rule| {
        let cause = match rule.get(RULE_CHAIN).text().as_str() {
            "sources" => Dropped::ForgedSource,
            "invalid" => Dropped::Untranslatable,
            "forward" | "input" => Dropped::TunnelSender,
            _ => return None,
        };
        let counter = rule.get(RULE_EXPRESSIONS).each().find(|it| it.get(EXPRESSION_NAME).text() == "counter")?;
        let packets = number(counter.get(EXPRESSION_DATA).get(COUNTER_PACKETS))?;
        Some(Counter { handle: number(rule.get(RULE_HANDLE))?, cause, packets })
    })
}
