//! Checks the ranges that were given, and finds room for the others.

use std::net::Ipv4Addr;

use berth_proto::list;
use ipnet::Ipv4Net;

use super::{
    request::{Blocks, Purpose, Request},
    space::{PRIVATE, Space, Taken, length_for, size},
};

/// Where kubeadm puts the Services, and so where people look for them.
const USUAL_SERVICES: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 0);

/// What a range must hold.
#[derive(Clone, Copy)]
pub struct Need {
    pub purpose: Purpose,
    pub count: u64,
    /// The addresses that each of `count` takes.
    pub each: u64,
    pub reserved: u64,
    /// The longest prefix that it may have.
    pub longest: u8,
}

impl Need {
    pub fn serves(&self, cidr: Ipv4Net) -> u64 {
        size(cidr.prefix_len()).saturating_sub(self.reserved) / self.each
    }

    fn length(&self) -> Result<u8, String> {
        let addresses = self.count * self.each + self.reserved;
        length_for(addresses).map(|length| length.min(self.longest)).ok_or_else(|| {
            format!(
                "the pods of {} need {addresses} addresses, more than IPv4 has; lower --pods-per-node or --headroom, or use --blocks growing",
                self.purpose.count(self.count)
            )
        })
    }

    fn check(&self, cidr: Ipv4Net) -> Result<(), String> {
        let (name, length) = (self.purpose.name(), self.length()?);
        match cidr.prefix_len() <= length {
            true => Ok(()),
            false if self.serves(cidr) >= self.count => {
                Err(format!("--{name}-range {cidr} must be a /{length} or larger"))
            }
            false => Err(format!(
                "--{name}-range {cidr} serves {}, and the plan needs {}; give a /{length} or larger",
                self.purpose.count(self.serves(cidr)),
                self.count
            )),
        }
    }
}

/// The given ranges first, then the others from the largest down, so that a small one never splits a large gap.
pub fn place(request: &Request, needs: &[Need; 4]) -> Result<[Ipv4Net; 4], String> {
    let (mut cidrs, mut open) = ([None::<Ipv4Net>; 4], Vec::new());
    for (need, given) in needs.iter().zip(request.given) {
        let Some(cidr) = given else {
            open.push((need.length()?, need.purpose));
            continue;
        };
        need.check(cidr)?;
        let overlaps = |other: &Ipv4Net| other.contains(&cidr) || cidr.contains(other);
        let used = request.in_use.iter().find(|it| overlaps(it)).map(|it| format!("{it}, which is in use"));
        let mut earlier =
            Purpose::ALL.into_iter().zip(cidrs).filter_map(|(other, net)| Some((other, net.filter(overlaps)?)));
        if let Some(what) =
            used.or_else(|| earlier.next().map(|(other, net)| format!("--{}-range {net}", other.name())))
        {
            return Err(format!(
                "--{}-range {cidr} overlaps {what}; leave it out to have a free one chosen",
                need.purpose.name()
            ));
        }
        cidrs[need.purpose as usize] = Some(cidr);
    }
    open.sort_by_key(|(length, _)| *length);
    for (length, purpose) in open {
        let taken = Taken::new(request.in_use.iter().copied().chain(cidrs.into_iter().flatten()));
        let is_apart = purpose == Purpose::Pods && !request.pods_within.is_empty();
        let spaces = if is_apart { &request.pods_within } else { &request.within };
        let usual = Ipv4Net::new_assert(USUAL_SERVICES, length);
        // Follow kubeadm's habit only in the default spaces: in a narrower one it could split the only large gap.
        let usual = (purpose == Purpose::Services && *spaces == PRIVATE).then(|| taken.first_free(&[usual], length));
        let found = usual.flatten().or_else(|| taken.first_free(spaces, length));
        cidrs[purpose as usize] = Some(found.ok_or_else(|| no_room(request, purpose, length, spaces, &taken))?);
    }
    Ok(cidrs.map(Option::unwrap_or_default))
}

fn no_room(request: &Request, purpose: Purpose, length: u8, spaces: &[Ipv4Net], taken: &Taken) -> String {
    let mut remedies = vec!["give more space with --within".to_owned()];
    if purpose == Purpose::Pods {
        let roomy = Space::OFFERED.into_iter().filter(|(_, net)| taken.first_free(&[*net], length).is_some());
        remedies = roomy.map(|(_, net)| format!("try --pods-within {net}")).collect();
        remedies.extend((request.blocks == Blocks::Fixed).then(|| "use --blocks growing".into()));
        remedies.push("lower --pods-per-node or --headroom".into());
    }
    let spaces = list(spaces.iter().take(8));
    format!("no /{length} for the {} range is free in {spaces}; {}", purpose.name(), remedies.join(", or "))
}
