//! Reads the counters that show lost packets: those of berth's rules, and conntrack's.

use std::io;

use berth_proto::{egress::EgressDrop, network_policy::Direction, status::Dropped};
use strum::VariantArray;

use crate::{
    netfilter,
    nfnetlink::{Request, terminated},
    nft::{DENIED_CHAINS, SNAT_COUNTERS, TABLE, drop_cause, egress_drop_chain},
    nft_attributes as nfta,
};

/// A rule's counter. Writing the rule anew starts it from zero, under another handle.
pub struct Counter<Cause = Dropped> {
    pub handle: u64,
    pub cause: Cause,
    pub packets: u64,
}

pub fn read() -> io::Result<Vec<Counter>> {
    counters(None, |chain, handle, packets| Some(Counter { handle, cause: drop_cause(chain)?, packets }))
}

pub fn read_egress() -> io::Result<Vec<Counter<EgressDrop>>> {
    let read = |&cause| {
        counters(Some(&egress_drop_chain(cause)), |_, handle, packets| Some(Counter { handle, cause, packets }))
    };
    Ok(EgressDrop::VARIANTS.iter().map(read).collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The handle of the rule that counts what network policy denies, and its count. None while there are no policies.
pub fn read_denied(direction: Direction) -> io::Result<Option<(u64, u64)>> {
    Ok(counters(Some(DENIED_CHAINS[direction as usize]), |_, handle, packets| Some((handle, packets)))?.pop())
}

/// For each of `snatAddresses`: how many connections have left under it, and how many packets have come to it.
pub fn read_snat() -> io::Result<Vec<[u64; 2]>> {
    let [connections, replies] = SNAT_COUNTERS.map(|chain| counters(Some(chain), |_, _, packets| Some(packets)));
    Ok(connections?.into_iter().zip(replies?).map(Into::into).collect())
}

/// How many first packets conntrack has dropped because their connection would have had another's addresses and ports.
/// That is what happens when NAT finds no free port.
pub fn read_nat_failures() -> crate::socket::Result<u64> {
    const GET_STATS_CPU: i32 = 4;
    const INSERT_FAILED: u16 = 9;
    let kind = netfilter::kind(libc::NFNL_SUBSYS_CTNETLINK, GET_STATS_CPU);
    let counts = netfilter::open()?.dump(kind, &netfilter::body(0, &[]), |it| netfilter::number(it, INSERT_FAILED))?;
    Ok(counts.into_iter().map(u64::from).sum())
}

/// `pick` gets each counting rule's chain, handle and packets, in one chain or in all.
fn counters<T>(chain: Option<&str>, pick: impl Fn(&str, u64, u64) -> Option<T>) -> io::Result<Vec<T>> {
    let (table, chain) = (terminated(TABLE), chain.map(terminated));
    let names: Vec<_> =
        [(nfta::TABLE, &table[..])].into_iter().chain(chain.as_deref().map(|it| (nfta::RULE_CHAIN, it))).collect();
    Request::new(libc::NFT_MSG_GETRULE, libc::NFPROTO_INET, &names).dump(|_, rule| {
        let counter =
            rule.get(nfta::RULE_EXPRESSIONS).each().find(|it| it.get(nfta::EXPRESSION_NAME).text() == "counter")?;
        let packets = counter.get(nfta::EXPRESSION_DATA).get(nfta::COUNTER_PACKETS).long()?;
        pick(&rule.get(nfta::RULE_CHAIN).text(), rule.get(nfta::RULE_HANDLE).long()?, packets)
    })
}
