//! What decides the members of a set.

use std::{net::IpAddr, sync::Arc};

use berth_proto::net::Family;

use super::{
    directory::Directory,
    labels::Selector,
    model::{PodSelector, PortRange, Ports, Profile, Workload},
    program::{Region, SetShape},
    ranges::Ranges,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PodTerm {
    pub selector: Arc<PodSelector>,
    /// Leaves out the addresses beyond these.
    pub within: Option<Ranges>,
    /// Each port makes a member of its own, so these must be few.
    pub ports: Option<Ports>,
}

#[derive(Clone, Debug)]
pub(super) enum Contents {
    /// Disjoint, and in order.
    Fixed(Vec<Region>),
    /// All have ports, or none has.
    Pods(Arc<[PodTerm]>),
    Nodes(Selector),
}

#[derive(Clone, Debug)]
pub(super) struct SetSpec {
    pub family: Family,
    pub contents: Contents,
}

fn only(address: IpAddr, ports: Option<PortRange>) -> Region {
    Region { first: address, last: address, ports }
}

impl PodTerm {
    /// The pod must be one that the selector matches.
    fn add_members(&self, pod: &Profile, address: IpAddr, members: &mut Vec<Region>) {
        match &self.ports {
            _ if self.within.as_ref().is_some_and(|ranges| !ranges.contains(address)) => {}
            None => members.push(only(address, None)),
            Some(ports) => {
                let each = |it: PortRange| (it.first..=it.last).map(move |port| PortRange::one(it.protocol, port));
                members.extend(ports.at(Some(pod)).flat_map(each).map(|port| only(address, Some(port))));
            }
        }
    }
}

fn in_order(mut members: Vec<Region>) -> Vec<Region> {
    members.sort_unstable();
    members.dedup();
    members
}

impl SetSpec {
    /// None if the set could never have a member of this family.
    pub fn new(family: Family, contents: &Contents) -> Option<Self> {
        let mut contents = contents.clone();
        if let Contents::Fixed(regions) = &mut contents {
            regions.retain(|region| family.has(region.first));
            regions.first()?;
        }
        Some(Self { family, contents })
    }

    pub fn shape(&self) -> SetShape {
        let (has_ports, has_ranges) = match &self.contents {
            Contents::Fixed(regions) => (regions.iter().any(|it| it.ports.is_some()), true),
            Contents::Pods(terms) => (terms.iter().any(|it| it.ports.is_some()), false),
            Contents::Nodes(_) => (false, false),
        };
        SetShape { family: self.family, has_ports, has_ranges }
    }

    pub fn members(&self, directory: &Directory) -> Vec<Region> {
        let mut members = Vec::new();
        match &self.contents {
            Contents::Fixed(regions) => members.clone_from(regions),
            Contents::Nodes(selector) => {
                members.extend(
                    directory.node_addresses(selector).filter(|it| self.family.has(*it)).map(|it| only(it, None)),
                );
            }
            Contents::Pods(terms) => {
                for term in terms.iter() {
                    for (pod, addresses) in directory.selected(&term.selector) {
                        let own = addresses.iter().filter(|address| self.family.has(**address));
                        own.for_each(|address| term.add_members(pod, *address, &mut members));
                    }
                }
            }
        }
        in_order(members)
    }

    pub fn selects(&self, pod: Option<Workload>) -> bool {
        let Contents::Pods(terms) = &self.contents else { return false };
        pod.is_some_and(|pod| terms.iter().any(|term| term.selector.matches(pod)))
    }

    /// The members that one pod's address gives the set, in order.
    pub fn members_for(&self, pod: Option<Workload>, address: IpAddr) -> Vec<Region> {
        let mut members = Vec::new();
        if let (Contents::Pods(terms), Some(pod), true) = (&self.contents, pod, self.family.has(address)) {
            let matching = terms.iter().filter(|term| term.selector.matches(pod));
            matching.for_each(|term| term.add_members(pod.profile, address, &mut members));
        }
        in_order(members)
    }
}
