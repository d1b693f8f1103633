//! The rules that count what leaves under each of `snatAddresses` and what comes back, to show one that is not routed here.

use std::net::IpAddr;

use berth_proto::net::Family;
use nftables::types::NfHook;

use super::masquerade::TRANSLATE;
use crate::nft::{
    model::{Chain, Table},
    syntax::{address, counter, filter_chain, is, is_family, rule},
};

/// Before NAT gives a reply its pod's address.
const REPLIES: Chain = filter_chain("snat_replies", NfHook::Prerouting, -250);

/// The chains that count the connections and the replies. Each has one counter for each address, in their order.
pub(crate) const SNAT_COUNTERS: [&str; 2] = [TRANSLATE.0, REPLIES.0];

pub(super) fn add_to(table: &mut Table, addresses: &[IpAddr]) {
    for &fixed in addresses {
        let family = Family::of(fixed);
        table.append(TRANSLATE, [rule("connections from a fixed address", [is_family(family), counter()])]);
        table.append(REPLIES, [rule("packets to a fixed address", [is(address(family, "daddr"), fixed), counter()])]);
    }
}
