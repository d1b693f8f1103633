//! Other programs' firewall rules that bear on berth's, in nftables and in legacy iptables.
//!
//! Everything here blocks, needs only NET_ADMIN, and runs no program.

mod chains;
mod forward;
mod legacy;
mod nft;
mod old_chain;
mod own;
mod rule;
mod walk;

use berth_proto::net::Family;
pub use chains::{Chains, service};
pub use forward::dropping_chains;
pub use old_chain::{OldChain, every_old_chain, old_chains, retire};
pub use own::{delete_own_table, own_families};
pub use walk::Packet;

use crate::nft::TABLE as OWN_TABLE;

/// Where an iptables rule is kept. A node can have rules in both, and both act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    fn name(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }

    /// The program that edits these rules.
    fn program(self, family: Family) -> String {
        format!("{}-{}", family.pick("iptables", "ip6tables"), self.name())
    }
}
