use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use berth_ipam::supply::{self as today, Settings};
use berth_proto::net::Family;
use ipnet::IpNet;

use super::ledger::{Ledger, Load};

#[deprecated = "kept only for older programs"]
pub struct Facts<'a> {
    pub load: Load,
    pub families: &'a BTreeSet<Family>,
    pub unwanted: &'a BTreeSet<IpNet>,
    pub advertised: Option<u64>,
}

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default)]
pub struct Decision {
    pub capacity: u64,
    pub lacking: BTreeMap<Family, u64>,
    pub sated: BTreeSet<Family>,
    pub ripe: Vec<IpNet>,
}

#[deprecated = "kept only for older programs"]
pub struct Supply(today::Supply);

impl Supply {
    pub fn new(settings: Settings) -> Self {
        Self(today::Supply::new(settings))
    }

    pub fn decide(&mut self, ledger: &mut Ledger, facts: &Facts, now: Instant) -> Decision {
        let Facts { load, families, unwanted, advertised } = *facts;
        let facts = today::Facts { load: load.into(), families, unwanted, advertised };
        let it = ledger.change(|ledger| self.0.decide(ledger, &facts, now));
        Decision { capacity: it.capacity, lacking: it.lacking, sated: it.has_headroom, ripe: it.releasable }
    }
}
