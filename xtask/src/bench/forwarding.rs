//! The CPU cost of traffic, against the baseline, a bridge and a bare veth pair.

use anyhow::Result;
use berth_tests::lab::{Family, Protocol};

use super::Measure;
use super::host::Network;
use super::report::{Row, Spread, Target};
use super::route::{Path, Route};
use super::work::Work;

pub fn measures() -> Vec<Measure> {
    use {Path::*, Work::*};
    let (tcp, udp) = (RoundTrips(Protocol::Tcp), RoundTrips(Protocol::Udp));
    let local = [Masqueraded, PodToPod, Service];
    let groups = [
        (vec![udp, tcp], local.to_vec(), Family::V4, 1.35),
        (vec![Bulk], local.to_vec(), Family::V4, 1.2),
        (vec![tcp, Bulk], vec![Direct, Vxlan], Family::V4, 1.0),
        (vec![tcp, Bulk], vec![Masqueraded, PodToPod], Family::V6, 1.0),
        (vec![tcp], vec![ManyServices], Family::V4, 1.0),
        (vec![Connections], vec![Masqueraded, Service, ManyServices], Family::V4, 1.0),
    ];
    let mut all = Vec::new();
    for (works, paths, family, least) in groups {
        for (work, path) in works.into_iter().flat_map(|work| paths.iter().map(move |path| (work, *path))) {
            let name = format!("{}, {}{}", work.name(), path.name(), family.pick("", ", IPv6"));
            all.push(Measure::new(name, move || measure(work, path, family, least)));
        }
    }
    all
}

fn measure(work: Work, path: Path, family: Family, least: f64) -> Result<Row> {
    let [berth, baseline, bridge] =
        [Network::Berth, Network::Baseline, Network::Bridge].map(|network| Route::through(network, path, family));
    let routes = [berth, baseline, bridge, Route::bare(family)];
    let (costs, share) = routes[0].watching(|| work.costs(&routes));
    let [berth, baseline, bridge, bare] = costs?;
    Ok(Row {
        berth: format!("{}, {share}", work.rate(&berth)),
        baseline: work.rate(&baseline),
        over_bridge: Some(Spread::of_ratios(&bridge, &berth)),
        over_bare: Some(Spread::of_ratios(&berth, &bare)),
        ..Row::new(Spread::of_ratios(&baseline, &berth), Target::AtLeast(least))
    })
}
