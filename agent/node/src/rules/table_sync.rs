//! Holds the table that berth wants, and decides when to read the kernel's and what to write to it.
//!
//! While the kernel's table is known to be right, a change of members is written without reading anything. Otherwise
//! a full sync reads the table, writes the difference, and reads it back.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_dataplane::nft::{
    EgressPart, EgressRules, Layout, Listing, Members, PolicyPart, PrefixCounts, Rules, Scope, Transaction,
};
use berth_proto::{
    condition::State,
    kernel::{Element, Member, Set, note},
    reason::Reason,
};

use super::{
    effects::{Effect, Snapshot, Timer},
    messages::PolicyUpdate,
};
use crate::repair::{RateLimiter, contested};

/// After the kernel has refused a change.
const RETRY: Duration = Duration::from_secs(1);

pub struct TableSync {
    rules: Rules,
    members: Members,
    /// None if the table must have no prefix sets, which the first release does not know.
    prefix_counts: Option<PrefixCounts>,
    /// The changes to `members` that the kernel lacks. Empty while `is_stale`.
    changes: BTreeMap<Member, bool>,
    /// An error if it could not be compiled.
    policy: Result<PolicyPart, String>,
    egress: Result<EgressPart, String>,
    /// Whether the egress rules are about to go, which leaves flows that were sent to a gateway untranslated.
    is_ending_egress: bool,
    /// Like `changes`, for `policy` and `egress`.
    policy_changes: Transaction,
    /// Whether the changes that are waiting could stop a flow that the fast path carries.
    revokes_leases: bool,
    /// Whether berth has changes of its own that need a full sync.
    is_stale: bool,
    /// Whether someone else may have touched the table.
    is_suspect: bool,
    /// The generation at which the table was last read and found right.
    verified_at: Option<u32>,
    phase: Phase,
    repairs: RateLimiter,
}

/// The answer that a sync is waiting for.
enum Phase {
    Idle,
    WritingMembers,
    Reading,
    Writing { sync: FullSync, present: Option<Listing>, method: Method },
    ReadingBack(FullSync),
}

struct FullSync {
    wanted: Listing,
    /// What someone else did to the table, if this is a repair.
    drift: Option<String>,
}

/// From the gentlest. If the kernel refuses one, the next is tried.
#[derive(Clone, Copy)]
enum Method {
    Difference,
    Refill,
    Replace,
}

/// How a sync ended well.
#[derive(Clone, Copy, PartialEq)]
pub enum Synced {
    Members,
    Table,
}

impl TableSync {
    /// Other nodes' members stay as they are in the `present` table until they are known.
    pub fn new(rules: Rules, present: Option<&Listing>, prepares_rollback: bool) -> Self {
        let layout = present.filter(|_| !prepares_rollback).map_or_else(Layout::default, Listing::layout);
        let serves_pods = matches!(rules.scope, Scope::Pods { .. });
        let egress = present.filter(|_| serves_pods).map(EgressPart::within).unwrap_or_default();
        let mut sync = Self {
            rules: Rules { layout, has_egress: !egress.is_empty(), ..rules },
            egress: Ok(egress),
            is_ending_egress: false,
            members: Members::new(),
            prefix_counts: (!prepares_rollback).then(PrefixCounts::default),
            changes: BTreeMap::new(),
            policy: Ok(present.filter(|_| serves_pods).map(PolicyPart::within).unwrap_or_default()),
            policy_changes: Transaction::default(),
            revokes_leases: false,
            is_stale: true,
            is_suspect: true,
            verified_at: None,
            phase: Phase::Idle,
            repairs: RateLimiter::default(),
        };
        for set in [Set::Pods, Set::Nodes, Set::Claims, Set::Stable] {
            present.and_then(|it| it.members(set)).into_iter().for_each(|members| sync.replace(set, members));
        }
        sync
    }

    /// Whether the kernel has accepted every change so far.
    pub fn is_written(&self) -> bool {
        !self.is_stale && !self.has_changes() && matches!(self.phase, Phase::Idle)
    }

    fn has_changes(&self) -> bool {
        !self.changes.is_empty() || !self.policy_changes.is_empty()
    }

    fn clear_changes(&mut self) {
        (self.changes, self.policy_changes, self.revokes_leases) = Default::default();
    }

    pub fn update_policy(&mut self, update: PolicyUpdate) {
        let whole = match (update, &mut self.policy) {
            (PolicyUpdate::Off, Ok(part)) if part.is_empty() => return,
            (PolicyUpdate::Off, _) => Ok(PolicyPart::default()),
            (PolicyUpdate::Whole(rules, delta), _) => PolicyPart::new(rules, &delta),
            (PolicyUpdate::Change(..), Err(_)) => return,
            (PolicyUpdate::Change(delta, revokes_leases), Ok(part)) => match part.apply(&delta) {
                Ok(_) if self.is_stale => return,
                Ok(changes) => {
                    self.revokes_leases |= revokes_leases;
                    return self.policy_changes.append(changes);
                }
                Err(error) => Err(error),
            },
        };
        (self.policy, self.is_stale) = (whole.map_err(|error| format!("{error:#}")), true);
        self.clear_changes();
    }

    pub fn update_egress(&mut self, rules: Option<&EgressRules>, revokes_leases: bool) {
        let new = rules.map_or_else(|| Ok(EgressPart::default()), |rules| EgressPart::new(self.rules.scope, rules));
        match self.egress.as_ref().ok().zip(new.as_ref().ok()).and_then(|(old, new)| old.change_to(new)) {
            Some(_) if self.is_stale => {}
            Some(changes) => {
                self.revokes_leases |= revokes_leases;
                self.policy_changes.append(changes);
            }
            None => {
                self.is_stale = true;
                self.clear_changes();
            }
        }
        self.is_ending_egress |= self.rules.has_egress && rules.is_none();
        (self.egress, self.rules.has_egress) = (new.map_err(|error| format!("{error:#}")), rules.is_some());
    }

    pub fn policy(&self) -> Option<&PolicyPart> {
        self.policy.as_ref().ok()
    }

    pub fn exempt(&self) -> Vec<(IpAddr, IpAddr)> {
        let range = |it: &Element| if let Element::Range(first, last) = it { Some((*first, *last)) } else { None };
        self.members.get(&Set::Exempt).into_iter().flatten().filter_map(range).collect()
    }

    pub fn edit_rules(&mut self, edit: impl FnOnce(&mut Rules)) {
        let before = self.rules.clone();
        edit(&mut self.rules);
        if self.rules != before {
            self.is_stale = true;
            self.clear_changes();
        }
    }

    pub fn change(&mut self, changes: BTreeMap<Member, bool>) {
        for ((set, element), add) in changes {
            let elements = self.members.entry(set).or_default();
            let is_new = if add { elements.insert(element.clone()) } else { elements.remove(&element) };
            if is_new {
                self.see_change((set, element), add);
            }
        }
        self.follow_counts();
    }

    pub fn replace(&mut self, set: Set, elements: BTreeSet<Element>) {
        let old = self.members.remove(&set).unwrap_or_default();
        for element in old.symmetric_difference(&elements) {
            self.see_change((set, element.clone()), elements.contains(element));
        }
        self.members.insert(set, elements);
        self.follow_counts();
    }

    fn see_change(&mut self, member: Member, add: bool) {
        self.prefix_counts.iter_mut().for_each(|counts| counts.count(member.0, &member.1, add));
        if !self.is_stale {
            note(&mut self.changes, member, add);
        }
    }

    /// A prefix set stays once it is there, so that a cluster at the limit does not move its members to and fro.
    fn follow_counts(&mut self) {
        let crowded: Vec<_> = self.prefix_counts.iter().flat_map(PrefixCounts::crowded).collect();
        self.edit_rules(|rules| rules.layout.0.extend(crowded));
    }

    /// Notes another program's transaction, unless the last reading already showed it. None is one of unknown time.
    /// Returns whether the table must be read.
    pub fn suspect(&mut self, generation: Option<u32>) -> bool {
        let was_read = generation.zip(self.verified_at).is_some_and(|(it, read)| read.wrapping_sub(it) < u32::MAX / 2);
        self.is_suspect |= !was_read;
        !was_read
    }

    pub fn start(&mut self, out: &mut Vec<Effect>) -> Option<Synced> {
        // Without the uplinks, the first write would empty the set that the last agent left.
        let has_fast_path = matches!(self.rules.scope, Scope::Pods { offload: Some(_), .. });
        if has_fast_path && !self.members.contains_key(&Set::Uplinks) {
            return None;
        }
        if self.is_stale || self.is_suspect {
            self.phase = Phase::Reading;
            out.push(Effect::ReadTable);
        } else if !self.has_changes() {
            return Some(Synced::Members);
        } else {
            self.phase = Phase::WritingMembers;
            let revokes_leases = mem::take(&mut self.revokes_leases) || !self.changes.is_empty();
            let mut transaction = Transaction::of_members(mem::take(&mut self.changes), &self.rules.layout);
            transaction.append(mem::take(&mut self.policy_changes));
            out.push(Effect::Write(transaction));
            out.extend(revokes_leases.then_some(Effect::RevokeLeases));
        }
        None
    }

    pub fn on_read(&mut self, read: Result<Snapshot, String>, now: Instant, out: &mut Vec<Effect>) -> Option<Synced> {
        let outcome = match mem::replace(&mut self.phase, Phase::Idle) {
            Phase::ReadingBack(sync) => read.and_then(|snapshot| self.verify(sync, snapshot, now, out)).map(Some),
            _ => read.and_then(|snapshot| self.compare(snapshot, now, out)),
        };
        outcome.unwrap_or_else(|why| self.fail(why, now, out))
    }

    pub fn on_written(&mut self, result: Result<(), String>, now: Instant, out: &mut Vec<Effect>) -> Option<Synced> {
        match (mem::replace(&mut self.phase, Phase::Idle), result) {
            (Phase::Writing { sync, .. }, Ok(())) => {
                self.phase = Phase::ReadingBack(sync);
                out.push(Effect::ReadTable);
            }
            (Phase::Writing { sync, present, method }, Err(why)) => match method {
                Method::Difference => self.write(sync, present, Method::Refill, out),
                Method::Refill => self.write(sync, present, Method::Replace, out),
                Method::Replace => return self.fail(why, now, out),
            },
            (_, Ok(())) => return Some(Synced::Members),
            (_, Err(_)) => {
                self.is_stale = true;
                return self.start(out);
            }
        }
        None
    }

    fn compare(&mut self, snapshot: Snapshot, now: Instant, out: &mut Vec<Effect>) -> Result<Option<Synced>, String> {
        let rest = self.rules.table().compile(&self.members).map_err(|error| format!("{error:#}"))?;
        let wanted = self.policy.as_ref()?.join(self.egress.as_ref()?.join(rest));
        let Some(difference) = difference(&snapshot, &wanted) else { return Ok(Some(self.settle(&snapshot))) };
        let is_planned = self.is_stale || self.has_changes();
        if !is_planned {
            if let Err(due) = self.repairs.admit(now) {
                out.extend([Effect::Schedule(Timer::Sync, due), self.show(contested(&difference))]);
                return Ok(None);
            }
            out.push(self.show(State::no(Reason::RulesMissing, &difference)));
        }
        out.push(Effect::SaveCounters);
        let sync = FullSync { wanted, drift: (!is_planned).then_some(difference) };
        self.write(sync, snapshot.listing, Method::Difference, out);
        Ok(None)
    }

    fn write(&mut self, sync: FullSync, present: Option<Listing>, method: Method, out: &mut Vec<Effect>) {
        let (transaction, method) = match (&present, method) {
            (Some(present), Method::Difference) => (Transaction::difference(present, &sync.wanted), method),
            (Some(present), Method::Refill) => (Transaction::refill(present, &sync.wanted), method),
            _ => (Transaction::replace(&sync.wanted), Method::Replace),
        };
        out.extend([Effect::Write(transaction), Effect::RevokeLeases]);
        self.phase = Phase::Writing { sync, present, method };
    }

    fn verify(
        &mut self,
        sync: FullSync,
        snapshot: Snapshot,
        now: Instant,
        out: &mut Vec<Effect>,
    ) -> Result<Synced, String> {
        if let Some(left) = difference(&snapshot, &sync.wanted) {
            // What is left is someone else's doing, so the next sync is a repair, and is paced as one.
            (self.is_suspect, self.is_stale, self.verified_at) = (true, false, None);
            self.clear_changes();
            out.push(Effect::Schedule(Timer::Sync, now));
            return Err(format!("the table was written, but {left}"));
        }
        if mem::take(&mut self.is_ending_egress) || self.is_suspect {
            out.push(Effect::RestartFlows { exempt: self.exempt() });
        }
        out.extend(sync.drift.map(Effect::CountRepair));
        Ok(self.settle(&snapshot))
    }

    fn settle(&mut self, snapshot: &Snapshot) -> Synced {
        (self.is_stale, self.is_suspect, self.verified_at) = (false, false, Some(snapshot.generation));
        self.clear_changes();
        Synced::Table
    }

    fn fail(&self, why: String, now: Instant, out: &mut Vec<Effect>) -> Option<Synced> {
        let state = State::no(Reason::RulesFailed, why);
        out.extend([Effect::Schedule(Timer::Sync, now + RETRY), self.show(state), Effect::ReleaseMemory]);
        None
    }

    /// A refused change leaves the table before it in force, and pods may go on starting.
    pub fn show(&self, state: State) -> Effect {
        Effect::ShowRules { in_force: state.holds || !self.is_suspect, state }
    }
}

fn difference(snapshot: &Snapshot, wanted: &Listing) -> Option<String> {
    match &snapshot.listing {
        None => Some("the table inet berth is missing".into()),
        Some(listing) => listing.difference(wanted),
    }
}
