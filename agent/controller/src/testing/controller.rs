//! The real cache and plans, with every read and write of the API server a step that the caller chooses.

use berth_api::watch::Event;
use jiff::Timestamp;

use super::server::{ApiServer, Object};
use crate::{
    cache::{Cache, Cached, Contents, ForKind, Index, WorkQueue},
    kind::Kind,
    plan::{self, Planner},
    write::{Operation, Plan, PlannedWrite},
};

const PLANNERS: [Planner; 2] = [plan::addresses, plan::taints];
/// [`Controller::settle`] gives up after this many rounds in a row that leave as many writes to do.
const MAX_IDLE_ROUNDS: usize = 40;

/// It taints full nodes, as in a cluster without the admission policy.
pub struct Controller {
    cache: Cache,
    /// The version that each kind's watch has reached.
    positions: [u64; Kind::ALL.len()],
    pending: Vec<PlannedWrite>,
    verifies_plans: bool,
}

impl Controller {
    /// One that has just listed every kind.
    pub fn start(server: &ApiServer) -> Self {
        let positions = [0; Kind::ALL.len()];
        let mut controller = Self { cache: Cache::default(), positions, pending: Vec::new(), verifies_plans: false };
        controller.crash(server);
        controller
    }

    /// Makes it [`verify`](Self::verify) each plan, which is slow.
    pub fn verifying_plans(self) -> Self {
        Self { verifies_plans: true, ..self }
    }

    /// Loses its cache and its pending writes, and starts again.
    pub fn crash(&mut self, server: &ApiServer) {
        (self.cache, self.pending) = Default::default();
        self.cache.set_needs_taints(true);
        Kind::ALL.into_iter().for_each(|kind| self.relist(server, kind));
    }

    /// Lists one kind again, and so misses the changes that its watch had not yet brought.
    pub fn relist(&mut self, server: &ApiServer, kind: Kind) {
        kind.dispatch(Read { controller: self, server, most: None });
    }

    /// Takes up to `most` changes of one kind. It lists again if the server's log has moved on too far.
    pub fn watch(&mut self, server: &ApiServer, kind: Kind, most: usize) {
        kind.dispatch(Read { controller: self, server, most: Some(most) });
    }

    pub fn catch_up(&mut self, server: &ApiServer) {
        Kind::ALL.into_iter().for_each(|kind| self.watch(server, kind, usize::MAX));
    }

    #[cfg(test)]
    pub(crate) fn objects(&self) -> &crate::cache::Objects {
        self.cache.objects()
    }

    #[cfg(test)]
    pub(crate) fn queue(&mut self, writes: Vec<PlannedWrite>) {
        self.pending.extend(writes);
    }

    /// How many planned writes have not been sent.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Plans addresses and taints, and adds the writes to the pending ones. The real controller plans only when it
    /// has none, but a write that timed out may still arrive later.
    pub fn plan(&mut self, now: Timestamp) {
        let plans = self.plans(now, self.verifies_plans);
        self.pending.extend(plans.into_iter().flat_map(|plan| plan.writes));
    }

    /// Panics unless a whole plan, from a new index, gives the same writes as a plan of the work queue.
    pub fn verify(&mut self, now: Timestamp) {
        self.plans(now, true);
    }

    fn plans(&mut self, now: Timestamp, verifies: bool) -> [Plan; 2] {
        let (contents, queue) = self.cache.prepare();
        let plans = PLANNERS.map(|planner| planner(contents, queue, now));
        if verifies {
            let (index, mut everything) = (&Index::build(contents.objects), WorkQueue::everything(contents.objects));
            assert_eq!(contents.index, index, "the index has drifted");
            let whole = PLANNERS.map(|planner| planner(Contents { index, ..contents }, &mut everything, now));
            assert_eq!(plans, whole, "the work queue missed an object");
        }
        plans
    }

    /// Checks the precondition of one pending write, or else sends the write. Anything may happen between the two.
    /// `which` may be any number. With nothing pending, nothing happens.
    pub fn advance(&mut self, server: &mut ApiServer, which: usize) {
        let Some(at) = which.checked_rem(self.pending.len()) else { return };
        let mut write = self.pending.swap_remove(at);
        if let Some((key, precondition)) = write.precondition.take() {
            let is_met = precondition.is_met_by(server.get(&key).map(Object::text)).unwrap_or(false);
            self.pending.extend(is_met.then_some(write));
        } else if let Some(answer) = server.write(&write)
            && !matches!(write.operation, Operation::Delete { .. })
        {
            self.cache.apply_answer(write.key.kind, answer.text());
        }
    }

    /// Watches, plans and writes until the server stays as it is, and returns whether the last plan was empty.
    /// It is not if a write's precondition keeps failing, as for a claim that cannot be read.
    pub fn settle(&mut self, server: &mut ApiServer, now: Timestamp) -> bool {
        let (mut fewest, mut idle_rounds) = (usize::MAX, 0);
        loop {
            let (version, had_pending) = (server.version(), !self.pending.is_empty());
            self.catch_up(server);
            self.plan(now);
            let planned = self.pending.len();
            (fewest, idle_rounds) = if planned < fewest { (planned, 0) } else { (fewest, idle_rounds + 1) };
            assert!(idle_rounds < MAX_IDLE_ROUNDS, "the controller never comes to rest: {:#?}", self.pending);
            while !self.pending.is_empty() {
                self.advance(server, 0);
            }
            if server.version() == version && !had_pending {
                return planned == 0;
            }
        }
    }
}

struct Read<'a> {
    controller: &'a mut Controller,
    server: &'a ApiServer,
    /// None for a list.
    most: Option<usize>,
}

impl ForKind for Read<'_> {
    type Output = ();

    fn call<T: Cached>(self) {
        let Controller { cache, positions, .. } = self.controller;
        let position = &mut positions[T::KIND as usize];
        let Some((changes, most)) = self.server.changes(T::KIND, *position).zip(self.most) else {
            *position = self.server.version();
            cache.apply(Event::Listed(self.server.list(T::KIND, T::keep)));
            return;
        };
        for change in changes.take(most) {
            *position = change.object.version;
            cache.apply(change.event(T::keep));
        }
    }
}
