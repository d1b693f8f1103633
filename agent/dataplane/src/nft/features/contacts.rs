//! The rules that note which claimed addresses this node has had connections with.
//!
//! When a claim is released, only those nodes need to search their conntrack table for its address.

use berth_proto::{kernel::Set, net::Family};

use crate::nft::{
    model::{Chain, Table, contacts_name},
    syntax::{address, in_set, remember, rule, snat_chain},
};

/// A nat chain sees only a connection's first packet, and only until another has translated it.
const CONTACTS: Chain = snat_chain("contacts", 80);

/// As long as conntrack keeps an idle TCP connection by default.
const SECONDS: u32 = 5 * 24 * 3600;

pub(super) fn add_to(table: &mut Table) {
    for family in Family::BOTH {
        table.add_learning_set(contacts_name(family), family, SECONDS);
        let note = |end| [in_set(end, Set::Claims, family), remember(address(family, end), &contacts_name(family))];
        table.append(CONTACTS, ["saddr", "daddr"].map(|end| rule("a connection with a claimed address", note(end))));
    }
}
