//! The rules for EgressPolicies.
//!
//! A pod's plan is looked at in three stages: before routing, to steer a packet to its gateway; at source NAT; and after
//! that, to check the result. The check alone is enough to keep a wrong source off the wire. It drops the packet if the
//! route is missing, the grant has run out, or the connection began under another plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_policy::{
    egress::{Outcome, Plan},
    network::{Region, SetShape},
};
use berth_proto::{
    digest,
    egress::{EgressAddress, EgressDrop, number_bits},
    hex,
    kernel::{BERTH_ID, Set},
    net::{Family, number},
};
use nftables::{
    expr::{
        FibFlag,
        MetaKey::{Iifname, Mark, Oifname},
    },
    types::NfHook,
};
use strum::VariantArray;

use super::{
    gateway::{any_device, declare_grants, grants},
    masquerade::TRANSLATE,
};
use crate::nft::{
    model::{Chain, Rule, Table},
    set_elements::SetElement,
    settings::{EgressRules, TunnelRules},
    syntax::{
        Statement, accept, address, any_pod, counter, ct, ct_status, discard, dispatch, field, filter_chain, goto,
        goto_named, has_bits, in_set, is, is_local, is_not, jump, keep_source, log, masked, meta, named_set, next_hop,
        per_second, pod, rule, set, snat, snat_chain, transport_bits, with_bits,
    },
};

/// Starts the name of every chain, set and map that depends on the policies.
pub(in crate::nft) const PREFIX: &str = "egress_";
pub(crate) const WRONG_SOURCE_LOG_GROUP: u32 = BERTH_ID + 2;

/// Accepts all but a pod's own connections to the outside.
const OUTBOUND_ONLY: Chain = Chain("outbound_only", None);
/// The last chain before the routing decision, and the first after it.
const STEER: Chain = filter_chain("egress_steer", NfHook::Prerouting, 1001);
const UNMARK: Chain = filter_chain("egress_unmark", NfHook::Forward, -1001);
/// Ahead of other programs' masquerade.
const NAT: Chain = snat_chain("egress_nat", 85);
const CHECK: Chain = filter_chain("egress_check", NfHook::Postrouting, 200);
const MASQUERADED: Chain = Chain("egress_check_masqueraded", None);
const KEPT: Chain = Chain("egress_check_kept", None);
const SOLICITATIONS: Chain = Chain("egress_solicitations", None);

#[derive(Clone, Copy, PartialEq, VariantArray)]
enum Stage {
    Steer,
    Nat,
    Check,
}

impl Stage {
    /// From the name of a pod's veth, or of an address's device, to its chain.
    fn map(self) -> &'static str {
        ["egress_steer_by_device", "egress_nat_by_device", "egress_check_by_device"][self as usize]
    }

    fn chain(self, subject: &str) -> String {
        format!("{}_{subject}", [STEER, NAT, CHECK][self as usize].0)
    }
}

/// The part that looks into the sets of pods and claims, whose layout changes with their size.
pub(super) fn add_frame(table: &mut Table) {
    let mut tests = vec![
        ("not from a pod", is_not(meta(Iifname), any_pod())),
        ("a reply", is(ct("direction"), "reply")),
        ("for a Service", ct_status("dnat")),
    ];
    for set in [Set::Local, Set::Pods, Set::Claims, Set::Nodes] {
        tests.extend(Family::BOTH.map(|family| ("for a pod or a node", in_set("daddr", set, family))));
    }
    tests.push(("for this node", is_local(FibFlag::Daddr)));
    table.append(OUTBOUND_ONLY, tests.into_iter().map(|(why, test)| rule(why, [test, accept()])));
}

/// `logs` is whether the kernel can tell the agent of a connection that has the wrong source.
pub(in crate::nft) fn add_policies(table: &mut Table, rules: &EgressRules, tunnel: Option<TunnelRules>, logs: bool) {
    add_hooks(table, tunnel);
    add_checks(table, logs);
    for family in Family::BOTH {
        let own = rules.addresses.iter().filter(|it| it.family() == family).map(|it| it.address);
        add_ranges(
            table,
            all_addresses(family),
            family,
            BTreeSet::from_iter(own).into_iter().map(|it| (it, it)),
            false,
        );
    }
    table.append(SOLICITATIONS, rules.addresses.iter().filter(|it| it.address.is_ipv6()).map(guard_solicitations));
    rules.addresses.iter().for_each(|address| add_address(table, *address, tunnel));

    let ids: BTreeMap<_, _> = rules.pods.iter().map(|(veth, plan)| (veth, (id_of(plan), &**plan))).collect();
    let plans: BTreeMap<_, _> = ids.values().map(|(id, plan)| (id, *plan)).collect();
    let destinations = plans.values().flat_map(|plan| &plan.0).map(|step| (&step.destinations.id, &step.destinations));
    for (id, destinations) in BTreeMap::from_iter(destinations) {
        for family in Family::BOTH {
            let ranges = destinations.ranges().filter(|(first, _)| family.has(*first));
            add_ranges(table, destination_set(id, family), family, ranges, true);
        }
    }
    for &stage in Stage::VARIANTS {
        plans.iter().for_each(|(id, plan)| table.add_chain(&stage.chain(id), None, steps(plan, stage)));
        let pods = ids.iter().map(|(veth, (id, _))| ((*veth).clone(), id.clone()));
        let devices = rules.addresses.iter().filter(|_| stage != Stage::Steer).map(|it| (it.device(), it.device()));
        let jumps = pods.chain(devices).map(|(device, id)| SetElement::Jump(device.into(), stage.chain(&id).into()));
        table.add_map(stage.map(), BTreeSet::from_iter(jumps).into_iter().collect());
    }
}

/// The sets of the rest of the table that those rules look into.
pub(in crate::nft) fn declare_foreign_sets(table: &mut Table) {
    [Set::Exempt, Set::Stable].into_iter().for_each(|set| table.add_set(set));
    Family::BOTH.into_iter().for_each(|family| declare_grants(table, family));
}

fn add_hooks(table: &mut Table, tunnel: Option<TunnelRules>) {
    let by_plan = |stage: Stage| rule("by the sender's plan", [dispatch(meta(Iifname), stage.map())]);
    let is_solicitation = is(field("icmpv6", "type"), "nd-neighbor-solicit");
    table.append(STEER, [rule("neighbour discovery", [is_solicitation, jump(SOLICITATIONS)])]);
    table.append(STEER, [rule("only what leaves the cluster", [jump(OUTBOUND_ONLY)]), by_plan(Stage::Steer)]);
    if let Some(TunnelRules { mark, .. }) = tunnel {
        let is_steered = [pod(Iifname), has_bits(meta(Mark), mark), has_bits(meta(Mark), number_bits(mark))];
        let unmark = set(meta(Mark), masked(meta(Mark), !(mark | number_bits(mark))));
        table.append(UNMARK, [rule("the mark was for routing alone", is_steered.into_iter().chain([unmark]))]);
    }
    for (chain, stage) in [(NAT, Stage::Nat), (CHECK, Stage::Check)] {
        let from_here = is_not(meta(Iifname), any_device());
        table.append(chain, [rule("only what leaves the cluster", [from_here, jump(OUTBOUND_ONLY)])]);
        table.append(chain, [rule("for a pod", [pod(Oifname), is_not(meta(Iifname), any_device()), accept()])]);
        let is_echo =
            |it: TunnelRules| [is(field("udp", "sport"), u32::from(it.port)), is_local(FibFlag::Saddr), accept()];
        table.append(chain, tunnel.map(|tunnel| rule("the controller's echo", is_echo(tunnel))));
        table.append(chain, [by_plan(stage)]);
    }
}

/// For pods that have no egress address, and the chains that drop.
fn add_checks(table: &mut Table, logs: bool) {
    let is_borrowed =
        |family| [is(address(family, "saddr"), named_set(&all_addresses(family))), drop_as(EgressDrop::WrongSource)];
    let borrowed = || Family::BOTH.map(|family| rule("no longer its address", is_borrowed(family)));
    table.append(
        CHECK,
        [rule("an address that has gone", [is(meta(Iifname), any_device()), drop_as(EgressDrop::NoGateway)])],
    );
    for (set, end) in [(Set::Exempt, "daddr"), (Set::Stable, "saddr")] {
        table.append(
            CHECK,
            Family::BOTH.map(|family| rule("may keep its source", [in_set(end, set, family), goto(KEPT)])),
        );
    }
    table.append(CHECK, [rule("by the masquerade config", [goto(MASQUERADED)])]);
    table.append(KEPT, borrowed().into_iter().chain([rule("not translated to an egress address", [accept()])]));
    let is_tracked = || is(ct("direction"), "original");
    let rules = [
        rule("masqueraded", [ct_status("snat"), goto(KEPT)]),
        rule("it began untranslated", [is_tracked(), drop_as(EgressDrop::WrongSource)]),
        rule("another program keeps it from conntrack", [accept()]),
    ];
    table.append(MASQUERADED, rules);
    for &cause in EgressDrop::VARIANTS {
        let report = [is_tracked(), per_second(1000, 1000), log(WRONG_SOURCE_LOG_GROUP, None)];
        let report =
            (logs && cause == EgressDrop::WrongSource).then(|| rule("the agent deletes its conntrack entry", report));
        table.add_chain(&drop_chain(cause), None, report.into_iter().chain([rule("dropped", [counter(), discard()])]));
    }
}

fn add_address(table: &mut Table, it: EgressAddress, tunnel: Option<TunnelRules>) {
    let (family, device) = (it.family(), it.device());
    // A packet that has these bits already stays unmarked, and the check drops it.
    let steer = tunnel.map(|TunnelRules { mark, .. }| {
        let is_free = is(masked(meta(Mark), number_bits(mark)), 0);
        rule(
            "to its gateway, if that is another node",
            [is_free, set(meta(Mark), with_bits(meta(Mark), it.mark(mark)))],
        )
    });
    table.add_chain(&Stage::Steer.chain(&device), None, steer);

    let is_steered = || is(next_hop(family), it.next_hop());
    let nat = [
        rule("its gateway translates it", [is_steered(), keep_source(family)]),
        rule("give it the egress address", [snat(Some(it.address), None, true)]),
    ];
    table.add_chain(&Stage::Nat.chain(&device), None, nat);

    let is_translated = || is(address(family, "saddr"), it.address);
    let check = [
        rule("it began translated", [is_steered(), ct_status("snat"), drop_as(EgressDrop::WrongSource)]),
        rule("on its way to the gateway", [is_steered(), accept()]),
        rule(
            "this node is the gateway",
            [is_translated(), is(address(family, "saddr"), named_set(&grants(family))), accept()],
        ),
        rule("this node has no grant", [is_translated(), drop_as(EgressDrop::NoGateway)]),
        rule("it began with another source", [drop_as(EgressDrop::WrongSource)]),
    ];
    table.add_chain(&Stage::Check.chain(&device), None, check);
}

/// Older versions of nft have no name for a solicitation's target, and cannot look a raw field up among addresses. So the
/// rule compares the target piece by piece, and makes the key from a constant.
fn guard_solicitations(it: &EgressAddress) -> Rule {
    let word = |at: u32| is(transport_bits(64 + 32 * at, 32), (number(it.address) >> (96 - 32 * at)) as u32);
    let key = with_bits(masked(address(Family::V6, "daddr"), Family::V6.address(0)), it.address);
    rule(
        "answered only under a grant",
        (0..4).map(word).chain([is_not(key, named_set(&grants(Family::V6))), discard()]),
    )
}

fn steps(plan: &Plan, stage: Stage) -> impl Iterator<Item = Rule> {
    plan.0.iter().flat_map(move |step| {
        Family::BOTH.map(|family| {
            let (purpose, action) = match (step.outcome(family), stage) {
                (Outcome::Translate(it), _) => ("Translate", goto_named(stage.chain(&it.device()))),
                (Outcome::NoAddress, _) => ("no address of this family", drop_as(EgressDrop::NoAddress)),
                (Outcome::PodUnknown, _) => ("a policy may select it", drop_as(EgressDrop::PodUnknown)),
                (_, Stage::Steer) => ("leaves from this node", accept()),
                (Outcome::Masquerade, Stage::Nat) => ("Masquerade", goto(TRANSLATE)),
                (Outcome::Masquerade, Stage::Check) => ("Masquerade", goto(MASQUERADED)),
                (Outcome::KeepSource, Stage::Nat) => ("KeepSource", keep_source(family)),
                (Outcome::KeepSource, Stage::Check) => ("KeepSource", goto(KEPT)),
            };
            rule(
                purpose,
                [is(address(family, "daddr"), named_set(&destination_set(&step.destinations.id, family))), action],
            )
        })
    })
}

/// A digest of all that its chains hold, so that a chain never changes under its name.
fn id_of(plan: &Plan) -> String {
    let text: String = plan.0.iter().map(|step| format!("{}{:?}", step.destinations.id, step.outcomes)).collect();
    hex(&digest::<8>(&[text.as_bytes()]))
}

fn add_ranges(
    table: &mut Table,
    name: String,
    family: Family,
    ranges: impl Iterator<Item = (IpAddr, IpAddr)>,
    has_ranges: bool,
) {
    let regions: Vec<_> = ranges.map(|(first, last)| Region { first, last, ports: None }).collect();
    table.add_region_set(name, SetShape { family, has_ranges, has_ports: false }, &regions);
}

fn all_addresses(family: Family) -> String {
    format!("{PREFIX}addresses{}", family.pick(4, 6))
}

fn destination_set(id: &str, family: Family) -> String {
    format!("{PREFIX}to{}_{id}", family.pick(4, 6))
}

/// The chain that counts and drops such packets.
pub(crate) fn drop_chain(cause: EgressDrop) -> String {
    format!("{PREFIX}drop_{}", <&str>::from(cause))
}

fn drop_as(cause: EgressDrop) -> Statement {
    goto_named(drop_chain(cause))
}
