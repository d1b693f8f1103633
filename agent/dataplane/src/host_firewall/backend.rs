//! iptables' two backends.

use berth_proto::net::Family;

/// Where an iptables rule is kept. A node can have rules in both, and both act.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nft,
    Legacy,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nft => "nft",
            Self::Legacy => "legacy",
        }
    }

    /// The program that edits these rules.
    pub fn program(self, family: Family) -> String {
        format!("{}-{}", family.pick("iptables", "ip6tables"), self.name())
    }
}
