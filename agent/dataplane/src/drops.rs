//! Reads the counters of the rules in berth's table that drop packets.

use std::io;

use berth_proto::status::Dropped;

use crate::{
    nfnetlink::{Attributes, Request, terminated},
    nft::{TABLE, drop_cause},
    nft_attributes as nfta,
};

/// A rule's counter. Writing the table anew starts it from zero, under another handle.
pub struct Counter {
    pub handle: u64,
    pub cause: Dropped,
    pub packets: u64,
}

/// Asks over netlink, since `nft` would load every set element first.
pub fn read() -> io::Result<Vec<Counter>> {
    let number = |attribute: Attributes<'_>| attribute.bytes().try_into().ok().map(u64::from_be_bytes);
    Request::new(libc::NFT_MSG_GETRULE, libc::NFPROTO_INET, &[(nfta::TABLE, &terminated(TABLE))]).dump(|_, rule| {
        let cause = drop_cause(&rule.get(nfta::RULE_CHAIN).text())?;
        let counter =
            rule.get(nfta::RULE_EXPRESSIONS).each().find(|it| it.get(nfta::EXPRESSION_NAME).text() == "counter")?;
        let packets = number(counter.get(nfta::EXPRESSION_DATA).get(nfta::COUNTER_PACKETS))?;
        Some(Counter { handle: number(rule.get(nfta::RULE_HANDLE))?, cause, packets })
    })
}
