//! Says on an egress address's claim that this node serves it. Without that word, the controller tries another node.

use std::{collections::BTreeSet, net::IpAddr};

use berth_proto::{condition::State, reason::Reason};

use super::{
    Claims,
    messages::{ClaimWrite, Holder},
};
use crate::{
    cluster::command::ApiCommand,
    state::{context::Context, effect::Effect},
};

impl Claims {
    pub fn set_served(&mut self, served: BTreeSet<IpAddr>, cx: &mut Context) {
        self.served = served;
        self.confirm_served(cx);
    }

    pub(super) fn confirm_served(&mut self, cx: &mut Context) {
        let Some(this_node) = &self.this_node else { return };
        for (claim, facts) in self.served.iter().flat_map(|address| self.index.of_address(*address)) {
            let is_own =
                facts.hold.as_ref().is_some_and(|hold| hold.holder() == Holder::Gateway && hold.node == *this_node);
            let request = (facts.version, Some(true));
            if is_own && !facts.programmed && self.requested.insert(claim.clone(), request) != Some(request) {
                let state = State::yes(Reason::InSync, format!("node {} is its gateway", this_node.name));
                let what = ClaimWrite::Show(state, serde_json::Value::Null);
                cx.emit(Effect::Api(ApiCommand::Write { claim: claim.clone(), version: facts.version, what }));
            }
        }
    }
}
