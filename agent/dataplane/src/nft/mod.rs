//! berth's nftables table. The small [`arp_guard`] beside it is made by the same means.
//!
//! Each of the [`features`] adds its part to one [`model`]. That is compiled to a [`Listing`], which is also the form
//! in which the kernel's table is [`read`]. A [`Transaction`] is the difference between two listings.
//!
//! All of it goes over netlink. The `nft` program reads every table's sets before it writes, so its cost follows
//! what other programs own, and it crashes on some sets that a newer `nft` made.

pub mod arp_guard;
mod compile;
mod egress_part;
mod features;
mod instruction;
mod keys;
mod layout;
mod listing;
mod model;
pub mod monitor;
mod policy_part;
mod print;
mod read;
mod set_elements;
mod settings;
mod syntax;
mod transaction;
mod write;

pub use egress_part::EgressPart;
pub(crate) use features::egress::{WRONG_SOURCE_LOG_GROUP, drop_chain as egress_drop_chain};
pub(crate) use features::network_policy::{DENIED_CHAINS, DENIED_LOG_GROUP};
pub use features::{RESET_MARK, drop_cause};
pub(crate) use features::{SNAT_COUNTERS, probes_alone};
pub use layout::{Layout, PrefixCounts, PrefixSet};
pub use listing::Listing;
pub(crate) use model::TABLE;
pub(crate) use model::contacts_name;
pub use model::{Members, Table, set_name};
pub use policy_part::PolicyPart;
pub(crate) use read::{elements, prefix_sets};
pub use read::{generation, granted, read, read_beside};
pub use settings::{EgressRules, PolicyRules, Rules, Scope, TunnelRules};
pub use transaction::Transaction;
pub use write::Writer;
