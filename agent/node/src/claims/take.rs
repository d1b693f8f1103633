//! An ADD's way to its claims' addresses: take the holds, see them in the watch, and wait for their routes.

use berth_proto::{
    attachment::Key,
    wire::{Add, Code, Failure},
};
use ipnet::IpNet;

use super::{
    Claims, Take,
    messages::{ClaimFacts, ClaimName, Hold},
};
use crate::{
    attachments::messages::{NotAdmitted, Wait},
    cluster::command::ApiCommand,
    routing::messages::RoutingCommand,
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
};

impl Claims {
    /// What the pod's claims give it, once this node holds them all.
    pub fn take(&mut self, add: &Add, cx: &mut Context) -> Result<Vec<IpNet>, NotAdmitted> {
        let Add { key, sandbox, requested, .. } = add;
        let Some(pod) = sandbox.pod.clone().filter(|_| !self.is_standalone) else {
            let why = "claims and classes need a Kubernetes pod and an agent in a cluster";
            return Err(Code::INVALID_CONFIG.because(why).into());
        };
        if let Some(address) = requested.first() {
            let why = format!("the pod names claims and also requests {address}; set the claim's spec.address instead");
            return Err(Code::INVALID_CONFIG.because(why).into());
        }
        let take = self.takes.entry(key.clone()).or_insert_with(|| {
            self.last_ticket += 1;
            cx.emit(Effect::Api(ApiCommand::Take { ticket: self.last_ticket, key: key.clone(), pod }));
            Take { ticket: self.last_ticket, outcome: None, is_routed: None }
        });
        let (ticket, is_routed, taken) = (take.ticket, take.is_routed, take.outcome.clone().ok_or(Wait::Take)??);
        let held = taken.iter().map(|(name, version)| self.confirm(key, name, *version));
        let held = held.collect::<Result<Vec<_>, _>>()?;
        let (nets, with_rules): (Vec<_>, _) =
            (held.iter().map(|it| it.net).collect(), held.iter().any(|it| !it.masquerade));
        if is_routed.is_none() {
            self.takes.entry(key.clone()).and_modify(|take| take.is_routed = Some(false));
            cx.emit(Effect::Routing(RoutingCommand::Barrier { ticket, with_rules }));
            // This node's pods may have talked to the address while it was elsewhere.
            nets.iter().for_each(|net| cx.signal(Signal::Stale(*net)));
        }
        if is_routed == Some(true) { Ok(nets) } else { Err(Wait::Barrier.into()) }
    }

    /// A watch keeps the order of writes, so once it shows this hold it has shown every earlier one. Of two nodes
    /// that take the same address in two scopes, the later therefore sees the other.
    fn confirm(&self, key: &Key, name: &ClaimName, version: u64) -> Result<&ClaimFacts, NotAdmitted> {
        let seen = self.index.get(name).filter(|facts| facts.version >= version);
        let (facts, node) = seen.zip(self.this_node.clone()).ok_or(Wait::ClaimWatch)?;
        if facts.hold != Some(Hold { node, key: key.clone() }) {
            return Err(Code::TRY_LATER
                .because(format!("this node lost its hold on claim {name} while the pod was starting"))
                .into());
        }
        let Some((other, Hold { node, .. })) = self.index.overlapping_hold(name) else { return Ok(facts) };
        let why = format!(
            "{} of claim {name} overlaps claim {other} of another scope, which node {} holds; \
             the pod network can carry an address only once",
            facts.net, node.name
        );
        Err(Code::TAKEN.because(why).into())
    }

    pub(super) fn see_taken(&mut self, ticket: u64, outcome: Result<Vec<(ClaimName, u64)>, Failure>, cx: &mut Context) {
        if let Some(take) = self.takes.values_mut().find(|take| take.ticket == ticket) {
            take.outcome = Some(outcome);
            cx.signal(Signal::Wake(Wait::Take));
        }
    }

    pub fn pass_barrier(&mut self, ticket: u64, cx: &mut Context) {
        if let Some(take) = self.takes.values_mut().find(|take| take.ticket == ticket) {
            take.is_routed = Some(true);
            cx.signal(Signal::Wake(Wait::Barrier));
        }
    }

    pub fn end_take(&mut self, key: &Key) {
        self.takes.remove(key);
    }
}
