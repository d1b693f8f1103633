//! Serves IPAMClaims by way of IPClaims, one per family.

use berth_api::{
    crd::{Address, IPAMClaim, IPAMClaimStatus, IPClaim, IPClaimSpec, IPClass, IpFamily, OwnerPod, ReclaimPolicy},
    names,
    objects::MetadataExt,
};
use berth_proto::{
    condition::{ALLOCATED, State},
    net::Family,
    reason::Reason,
};

use super::{
    generated,
    snapshot::{Snapshot, no_default_class},
};
use crate::{
    cache::facts::generated_for,
    kind::Kind,
    write::{PlannedWrite, Precondition},
};

pub const IPS_ALLOCATED: &str = "IPsAllocated";
/// The role under which an IPAMClaim's network appears in a scope.
const NETWORK_ROLE: &str = "network";

pub fn plan(snapshot: &Snapshot, ipam: &IPAMClaim, writes: &mut Vec<PlannedWrite>) {
    let metadata = &ipam.metadata;
    let names = Family::BOTH.map(|family| names::backing_claim(metadata.name(), family));
    let present = names.iter().filter_map(|name| snapshot.objects.claims.get(metadata.namespace(), name));
    let own: Vec<_> = present.filter(|it| generated_for(it).is_some_and(|it| it.uid == metadata.uid())).collect();
    // One that no pod has named may be meant for another network's plugin.
    let is_named = snapshot.users(metadata.namespace(), &names[0]).iter().any(|user| user.is_indirect);
    match (metadata.is_deleting(), metadata.has_finalizer()) {
        (true, true) if own.is_empty() => writes.push(PlannedWrite::set_finalizer(Kind::IpamClaim, metadata, false)),
        (false, false) if is_named => writes.push(PlannedWrite::set_finalizer(Kind::IpamClaim, metadata, true)),
        (false, true) => serve(snapshot, ipam, &own, writes),
        _ => {}
    }
}

/// The names and specs of the claims that it needs. Once it has addresses, it keeps exactly those.
pub fn backing(snapshot: &Snapshot, ipam: &IPAMClaim) -> Vec<(String, IPClaimSpec)> {
    let network = &ipam.spec.network;
    let listed =
        Family::BOTH.map(|family| snapshot.newest_class(family, |class| class.spec.networks.contains(network)));
    let classes =
        if listed == [None, None] { Family::BOTH.map(|family| snapshot.default_class(family)) } else { listed };
    let has_addresses = ipam.ips().next().is_some();
    let claim = |(family, class): (Family, Option<&IPClass>)| {
        let address = ipam.ips().map(|ip| ip.addr()).find(|address| family.has(*address));
        let spec = IPClaimSpec {
            class_name: class.and_then(|class| class.metadata.name.clone()),
            ip_family: Some(family.pick(IpFamily::IPv4, IpFamily::IPv6)),
            address: address.map(|address| Address(address.into())),
            scope: (!network.is_empty()).then(|| (NETWORK_ROLE.into(), network.clone())).into_iter().collect(),
            reclaim_policy: Some(ReclaimPolicy::Delete),
        };
        let is_needed = if has_addresses { address.is_some() } else { class.is_some() };
        is_needed.then(|| (names::backing_claim(ipam.metadata.name(), family), spec))
    };
    Family::BOTH.into_iter().zip(classes).filter_map(claim).collect()
}

fn serve(snapshot: &Snapshot, ipam: &IPAMClaim, own: &[&IPClaim], writes: &mut Vec<PlannedWrite>) {
    let (metadata, wanted) = (&ipam.metadata, backing(snapshot, ipam));
    let (namespace, key) = (metadata.namespace(), Kind::IpamClaim.key_of(metadata));
    let mut is_whole = true;
    for (name, spec) in wanted.iter().filter(|(name, _)| !own.iter().any(|claim| claim.metadata.name() == name)) {
        is_whole = false;
        if snapshot.objects.claims.get(namespace, name).is_none() {
            let claim = IPClaim {
                metadata: generated::metadata(namespace, name, Kind::IpamClaim, metadata.name(), metadata.uid()),
                spec: spec.clone(),
                status: None,
            };
            writes.push(
                PlannedWrite::create(Kind::Claim, &claim)
                    .only_if(key.clone(), Precondition::Live(metadata.uid().into())),
            );
        }
    }
    // A claim's class is immutable, so one that is still unbound is replaced when the classes change.
    let is_wanted =
        |claim: &IPClaim| wanted.iter().any(|(name, spec)| name == claim.metadata.name() && *spec == claim.spec);
    for claim in own.iter().filter(|it| it.address().is_none() && !it.metadata.is_deleting() && !is_wanted(it)) {
        is_whole = false;
        writes.push(PlannedWrite::delete(Kind::Claim, &claim.metadata));
    }
    if is_whole {
        writes.extend(status(snapshot, ipam, own));
    }
}

/// None while its claims are on their way.
fn state(own: &[&IPClaim]) -> Option<State> {
    if own.is_empty() {
        let why = no_default_class("either family").message;
        return Some(State::no(Reason::NoDefaultClass, format!("no class lists the IPAMClaim's network, and {why}")));
    }
    if own.iter().all(|claim| claim.address().is_some()) {
        return Some(State::yes(Reason::SuccessfulAllocation, "its addresses are allocated"));
    }
    let mut conditions = own.iter().filter_map(|claim| claim.status.as_ref()?.conditions.get(ALLOCATED));
    let refusal = conditions.find(|condition| !condition.holds() && condition.reason != Reason::SiblingRefused)?;
    let reason = match refusal.reason() {
        Some(Reason::PoolExhausted) => Reason::SubnetExhausted,
        Some(Reason::AddressTaken) => Reason::IPAddressConflict,
        other => other.unwrap_or(Reason::InternalError),
    };
    Some(State::no(reason, &refusal.message))
}

fn status(snapshot: &Snapshot, ipam: &IPAMClaim, own: &[&IPClaim]) -> Option<PlannedWrite> {
    let (metadata, state) = (&ipam.metadata, state(own)?);
    let mut status: IPAMClaimStatus = ipam.status.clone().unwrap_or_default();
    if state.holds {
        let with_length = |claim: &&IPClaim| {
            let (address, length) = (claim.address()?.0, claim.status.as_ref()?.pool_prefix_length);
            Some(format!("{}/{}", address.addr(), length.unwrap_or(address.prefix_len())))
        };
        status.ips = own.iter().filter_map(with_length).collect();
    }
    status.owner_pod = own.iter().find_map(|claim| claim.holder()).map(|it| OwnerPod { name: it.pod_name.clone() });
    status.conditions.0.retain(|condition| condition.kind == IPS_ALLOCATED);
    status.conditions.set(IPS_ALLOCATED, &state, snapshot.now);
    if ipam.status.as_ref() == Some(&status) {
        return None;
    }
    let mut write = PlannedWrite::status(Kind::IpamClaim, metadata, status);
    // With no claim behind it, nothing else says why.
    if own.is_empty() {
        write = write.warn(Kind::IpamClaim.key_of(metadata), metadata.uid(), Reason::NoDefaultClass, &state.message);
        for user in
            snapshot.users(metadata.namespace(), &names::backing_claim(metadata.name(), Family::V4)).iter().take(8)
        {
            let pod = Kind::Pod.key(metadata.namespace(), &user.pod.identity.name);
            let message = format!("the IPAMClaim {} has no address: {}", metadata.name(), state.message);
            write = write.warn(pod, &user.pod.uid, Reason::ErrorAllocatingPod, &message);
        }
    }
    Some(write)
}
