//! Which address families the flags ask for.

use berth_ipam::sizing::Purpose;
use berth_proto::net::Family;
use ipnet::IpNet;

use super::Args;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Families {
    Ipv4,
    Ipv6,
    /// Both.
    #[value(alias = "dual-stack")]
    Dual,
}

/// Whether to plan IPv4, and whether IPv6. A range that the plan would ignore is refused.
pub fn chosen(args: &Args) -> Result<[bool; 2], String> {
    let count = |nets: &[IpNet], family: Family| nets.iter().filter(|net| family.has(net.addr())).count();
    let named = [&args.given()[..], &[&args.within, &args.pods_within]].concat().concat();
    let is_planned = |family: Family| match &args.ip_families[..] {
        [] => count(&named, family) > 0 || (named.is_empty() && family == Family::V4),
        chosen => chosen.contains(&Families::Dual) || chosen.contains(&family.pick(Families::Ipv4, Families::Ipv6)),
    };
    if let Some(net) = named.iter().find(|net| !is_planned(Family::of(net.addr()))) {
        return Err(format!("{net} is of a family that --ip-families leaves out; give --ip-families dual"));
    }
    if count(&args.control_plane_range, Family::V6) > 0 {
        return Err("--control-plane-range takes only an IPv4 range; put an IPv6 one in --in-use".into());
    }
    for family in Family::BOTH {
        if let Some((purpose, _)) = Purpose::ALL.into_iter().zip(args.given()).find(|(_, nets)| count(nets, family) > 1)
        {
            return Err(format!("--{}-range takes one {family} range", purpose.name()));
        }
        if count(&args.pod_range, family) > 0 && count(&args.pods_within, family) > 0 {
            return Err(format!("for {family}, --pods-within cannot be used with --pod-range"));
        }
    }
    Ok(Family::BOTH.map(is_planned))
}
