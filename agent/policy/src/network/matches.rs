//! Turns rules that have the same action into few lookups, so that a connection costs the same under many policies.
//!
//! While the rules are few, each selector has a set of its own, which all pods share. Beyond that they are merged into
//! sets that belong to this list of rules, which costs memory and saves time.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_proto::net::Family;

use super::{
    model::{Peer, PodSelector, PortRange, Ports, Profile, Rule},
    program::Region,
    ranges::{Ranges, after, before},
    sets::{Contents, PodTerm},
};

/// So many lookups cost less than a merge is worth.
const FEW: usize = 8;
/// So many ranges of ports are compared one by one.
const INLINE_PORTS: usize = 2;
/// The kernel takes long to fill a larger set of concatenated ranges.
const MAX_REGIONS: usize = 4096;

/// In order. None matches every protocol.
type Numbers = Option<Vec<PortRange>>;

/// It holds if the connection is in all of `sets` and has one of `ports`.
pub(super) struct Match {
    pub sets: Vec<Contents>,
    pub ports: Option<PortRange>,
}

/// Matches of which one holds exactly if one of the rules does. `server` is the pod, if the rules are for its ingress.
pub(super) fn of_rules(rules: &[&Rule], server: Option<&Profile>) -> Vec<Match> {
    let by_peer = ports_by_peer(rules, server);
    let is_broad = |peer: &Peer| matches!(peer, Peer::Pods(selector) if !selector.pods.is_narrow());
    let (is_crowded, broad) = (by_peer.len() > FEW, by_peer.keys().filter(|peer| is_broad(peer)).count());
    let (mut matches, mut fixed, mut merged) = (Vec::new(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for (peer, ports) in by_peer {
        match peer {
            Peer::Addresses(ranges) => fixed.entry(ports).or_default().extend(ranges.iter()),
            Peer::Nodes(selector) => matches.extend(with_ports(Some(Contents::Nodes(selector.clone())), &ports)),
            Peer::Pods(selector) => {
                let term = PodTerm { selector: selector.clone(), within: None, ports: None };
                // A merge would copy the members of a selector that may match most of the cluster.
                if is_crowded && (!is_broad(peer) || broad > FEW) {
                    merged.entry(ports).or_default().push(term);
                } else {
                    matches.extend(with_ports(Some(Contents::Pods([term].into())), &ports));
                }
            }
        }
    }
    matches.extend(of_pods(merged));
    matches.extend(of_addresses(fixed.into_iter().map(|(ports, all)| (Ranges::union(all), ports)).collect()));
    matches.extend(server.is_none().then(|| of_named_ports(rules)).into_iter().flatten());
    matches
}

fn ports_by_peer<'a>(rules: &[&'a Rule], server: Option<&Profile>) -> BTreeMap<&'a Peer, Numbers> {
    let mut by_peer = BTreeMap::<_, Numbers>::new();
    for rule in rules {
        for peer in &rule.peers {
            match (by_peer.entry(peer).or_insert(Some(Vec::new())), &rule.ports) {
                (Some(all), Some(ports)) => all.extend(ports.at(server)),
                (all, _) => *all = None,
            }
        }
    }
    by_peer.retain(|_, ports| ports.as_ref().is_none_or(|it| !it.is_empty()));
    by_peer.values_mut().flatten().for_each(PortRange::merge);
    by_peer
}

fn with_ports(peers: Option<Contents>, ports: &Numbers) -> Vec<Match> {
    let sets = || Vec::from_iter(peers.clone());
    match ports {
        None => vec![Match { sets: sets(), ports: None }],
        Some(few) if few.len() <= INLINE_PORTS => {
            few.iter().map(|it| Match { sets: sets(), ports: Some(*it) }).collect()
        }
        Some(many) => {
            let anywhere = Ranges::everything();
            let regions = anywhere.iter().flat_map(|range| many.iter().map(move |it| region(range, Some(*it))));
            vec![Match { sets: [sets(), vec![Contents::Fixed(regions.collect())]].concat(), ports: None }]
        }
    }
}

fn region((first, last): (IpAddr, IpAddr), ports: Option<PortRange>) -> Region {
    Region { first, last, ports }
}

/// One set for each list of ports. If those are many, the ports move into one set of addresses and ports.
fn of_pods(by_ports: BTreeMap<Numbers, Vec<PodTerm>>) -> Vec<Match> {
    let (mut matches, mut endpoints, is_crowded) = (Vec::new(), Vec::new(), by_ports.len() > INLINE_PORTS);
    let count = |ranges: &[PortRange]| ranges.iter().map(|it| usize::from(it.last - it.first) + 1).sum::<usize>();
    for (ports, terms) in by_ports {
        match ports {
            Some(ranges) if is_crowded && count(&ranges) <= FEW => {
                let ports = Some(Ports { ranges, named: Vec::new() });
                endpoints.extend(terms.into_iter().map(|term| PodTerm { ports: ports.clone(), ..term }));
            }
            _ => matches.extend(with_ports(Some(Contents::Pods(terms.into())), &ports)),
        }
    }
    if !endpoints.is_empty() {
        matches.extend(with_ports(Some(Contents::Pods(endpoints.into())), &None));
    }
    matches
}

fn of_addresses(mut clauses: Vec<(Ranges, Numbers)>) -> Vec<Match> {
    let mut matches = Vec::new();
    if let Some(regions) = (clauses.len() > FEW / 2).then(|| disjoint(&clauses)).flatten() {
        clauses.retain(|(_, ports)| ports.is_none());
        matches.push(Match { sets: vec![Contents::Fixed(regions)], ports: None });
    }
    for (ranges, ports) in clauses {
        let regions = || Contents::Fixed(ranges.iter().map(|range| region(range, None)).collect());
        matches.extend(with_ports((ranges != Ranges::everything()).then(regions), &ports));
    }
    matches
}

/// The union of the clauses that have ports, in regions that do not overlap, as the kernel demands. None if too many.
fn disjoint(clauses: &[(Ranges, Numbers)]) -> Option<Vec<Region>> {
    // At each address, the clauses that start (true) and those that have just ended (false).
    let mut edges = BTreeMap::<IpAddr, Vec<(usize, bool)>>::new();
    for (at, (ranges, _)) in clauses.iter().enumerate() {
        for (first, last) in ranges.iter() {
            edges.entry(first).or_default().push((at, true));
            after(last).into_iter().for_each(|next| edges.entry(next).or_default().push((at, false)));
        }
    }
    let (mut regions, mut open, mut edges) = (Vec::new(), BTreeSet::new(), edges.into_iter().peekable());
    while let Some((first, changes)) = edges.next() {
        changes.into_iter().for_each(|(at, starts)| _ = if starts { open.insert(at) } else { open.remove(&at) });
        let family = Family::of(first);
        let next = edges.peek().map(|(next, _)| *next).filter(|next| family.has(*next));
        let last = next.map_or(family.everything().broadcast(), before);
        let mut ports: Vec<_> = open.iter().flat_map(|at| clauses[*at].1.iter().flatten().copied()).collect();
        if regions.len() + ports.len() > MAX_REGIONS {
            return None;
        }
        PortRange::merge(&mut ports);
        regions.extend(ports.into_iter().map(|ports| region((first, last), Some(ports))));
        if next.is_none() {
            open.clear();
        }
    }
    Some(regions)
}

/// An egress rule's named port has another number at each destination.
fn of_named_ports(rules: &[&Rule]) -> Vec<Match> {
    let mut terms = BTreeSet::new();
    for (rule, ports) in rules.iter().filter_map(|rule| Some((rule, rule.ports.as_ref()?))) {
        for peer in rule.peers.iter().filter(|_| !ports.named.is_empty()) {
            let (selector, within) = match peer {
                Peer::Pods(selector) => (selector.clone(), None),
                Peer::Addresses(ranges) => (PodSelector::all().into(), Some(ranges.clone())),
                Peer::Nodes(_) => continue,
            };
            let ports = Some(Ports { ranges: Vec::new(), named: ports.named.clone() });
            terms.insert(PodTerm { selector, within, ports });
        }
    }
    let terms = Vec::from_iter(terms);
    let sets = terms.chunks(if terms.len() > FEW { terms.len() } else { 1 });
    sets.map(|terms| Match { sets: vec![Contents::Pods(terms.into())], ports: None }).collect()
}
