//! Reads the counters of the rules in berth's table that drop packets.

use std::io;

use berth_proto::status::Dropped;

use crate::{
    nfnetlink::{Request, terminated},
    nft::{TABLE, drop_cause},
    nft_attributes as nfta,
};

/// A rule's counter. Writing the rule anew starts it from zero, under another handle.
pub struct Counter {
    pub handle: u64,
    pub cause: Dropped,
    pub packets: u64,
}

pub fn read() -> io::Result<Vec<Counter>> {
    Request::new(libc::NFT_MSG_GETRULE, libc::NFPROTO_INET, &[(nfta::TABLE, &terminated(TABLE))]).dump(|_, rule| {
        let cause = drop_cause(&rule.get(nfta::RULE_CHAIN).text())?;
        let counter =
            rule.get(nfta::RULE_EXPRESSIONS).each().find(|it| it.get(nfta::EXPRESSION_NAME).text() == "counter")?;
        let packets = counter.get(nfta::EXPRESSION_DATA).get(nfta::COUNTER_PACKETS).long()?;
        Some(Counter { handle: rule.get(nfta::RULE_HANDLE).long()?, cause, packets })
    })
}
