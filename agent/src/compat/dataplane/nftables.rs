use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use berth_dataplane::nft::{self as today, Transaction, TunnelRules, Writer};
pub use berth_dataplane::nft::{Members, drop_cause, generation, set_name};
use berth_policy::masquerade::Translation;
use berth_proto::{
    digest,
    kernel::{Element, Member, Set},
};

/// The default of `--fast-path-mark`, for rules that name no mark.
const USUAL_MARK: u32 = 0x1000;

#[deprecated = "kept only for older programs"]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything { ipv6: bool },
    Pods { offload: Option<u32>, tunnel_port: Option<u16> },
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub scope: Scope,
    pub translation: Translation,
    pub snat: Vec<IpAddr>,
}

impl Rules {
    fn compile(&self, members: &Members) -> Result<today::Listing> {
        let Self { scope, translation, snat } = self.clone();
        let scope = match scope {
            Scope::Everything { ipv6 } => today::Scope::Everything { ipv6 },
            Scope::Pods { offload, tunnel_port } => {
                let tunnel = tunnel_port.map(|port| TunnelRules { port, mark: offload.unwrap_or(USUAL_MARK) });
                today::Scope::Pods { offload, tunnel, probes: false }
            }
        };
        today::Rules {
            scope,
            translation,
            snat,
            own_addresses: Vec::new(),
            layout: today::Layout::default(),
            has_egress: false,
        }
        .table()
        .compile(members)
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default)]
pub struct Listing {
    today: today::Listing,
    pub fingerprint: [u8; 16],
    pub snat: Vec<IpAddr>,
}

impl Listing {
    forward! { &self fn members(set: Set) -> Option<BTreeSet<Element>>; }

    pub fn difference(&self, rules: &Rules, members: &Members) -> Option<String> {
        rules.compile(members).map_or_else(|error| Some(format!("{error:#}")), |wanted| self.today.difference(&wanted))
    }
}

#[deprecated = "kept only for older programs"]
pub fn read() -> Result<Option<Listing>> {
    Ok(today::read()?.map(|today| {
        // The fingerprint leaves out the sets, which are printed before the chains.
        let text = today.to_string();
        let chains = text.split_once("\n\tchain ").map_or("", |(_, chains)| chains);
        Listing { fingerprint: digest(&[chains.as_bytes()]), snat: today.snat.clone(), today }
    }))
}

#[deprecated = "kept only for older programs"]
pub fn write(rules: &Rules, members: &Members, present: Option<&Listing>) -> Result<()> {
    let (writer, wanted) = (Writer::open()?, rules.compile(members)?);
    match present.map(|present| writer.commit(&Transaction::refill(&present.today, &wanted))) {
        Some(Ok(())) => Ok(()),
        Some(Err(_)) | None => writer.commit(&Transaction::replace(&wanted)),
    }
}

#[deprecated = "kept only for older programs"]
pub fn write_elements(changes: &BTreeMap<Member, bool>) -> Result<()> {
    Writer::open()?.commit(&Transaction::of_members(changes.clone(), &today::Layout::default()))
}

/// The first release's bit. Today's rules give such a connection a whole mark of its own.
#[deprecated = "kept only for older programs"]
pub fn reset_bit(mark: u32) -> u32 {
    mark.rotate_left(1)
}

pub mod monitor {
    use berth_dataplane::{nft::monitor as today, socket::Result};

    #[deprecated = "kept only for older programs"]
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Commit {
        pub generation: Option<u32>,
        pub touched_ours: bool,
        pub touched_rivals: bool,
    }

    #[deprecated = "kept only for older programs"]
    pub struct Monitor(today::Monitor);

    impl Monitor {
        pub fn open() -> Result<Self> {
            today::Monitor::open().map(Self)
        }

        pub fn wait(&mut self) -> Result<Vec<Commit>> {
            let old = |today::Commit { generation, touched_ours, touched_host_firewall, .. }| Commit {
                generation,
                touched_ours,
                touched_rivals: touched_host_firewall,
            };
            Ok(self.0.wait()?.into_iter().map(old).collect())
        }
    }
}
