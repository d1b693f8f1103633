use std::{
    collections::BTreeMap,
    mem::take,
    sync::{Arc, Mutex, PoisonError},
};

use berth_node::{health::StatusRegistry, http};
use berth_policy::masquerade::Policy;
use berth_proto::{
    attachment::PodRef,
    explain::{Explanation, Question},
    notice::{self, Notice, Topic},
    wire::Failure,
};
use futures::future::BoxFuture;
use tokio::sync::mpsc::UnboundedSender;

use super::relay::Relay;
use crate::compat::{
    model::{
        condition::State,
        status::{Drift, Meters, Report, Status, Tally},
    },
    status::Source,
};

#[deprecated = "kept only for older programs"]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Rules,
    Sysctls,
    Tunnel,
    Routes,
    Programs,
    Plugin,
    Peers,
    OldChain,
}

#[deprecated = "kept only for older programs"]
#[derive(Clone)]
pub struct Board {
    pub(super) today: StatusRegistry,
    pub(super) relay: Option<Relay>,
    /// The caller's notices by their source. The registry has them all under one topic.
    notices: Arc<Mutex<BTreeMap<&'static str, Vec<String>>>>,
}

impl Board {
    pub fn new(reports: Option<UnboundedSender<Report>>) -> Self {
        let (relay, reports) = reports.map(Relay::start).unzip();
        let board = Self { today: StatusRegistry::new(reports), relay, notices: Arc::default() };
        board.flush();
        board
    }

    fn flush(&self) {
        self.relay.iter().for_each(Relay::flush);
    }

    forward! {
        &self
        fn pending() -> Vec<String>;
        fn is_only_pending(name: &str) -> bool;
        fn set_pending(name: &'static str, why: Option<String>);
        fn stuck() -> Vec<String>;
        fn policy() -> Option<Arc<Policy>>;
        fn count(count: impl FnOnce(&mut Tally));
        fn stop_counting(ifindex: u32);
        fn read_drops();
    }

    pub fn status(&self) -> Status {
        self.today.status().into()
    }

    pub fn meters(&self) -> Meters {
        self.today.meters().into()
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Status)) {
        self.today.edit(|today| {
            let mut status = take(today).into();
            edit(&mut status);
            *today = status.into();
        });
    }

    pub fn set_part(&self, part: Part, state: State) {
        let part = match part {
            Part::Rules => notice::Part::Rules,
            Part::Sysctls => notice::Part::Sysctls,
            Part::Tunnel => notice::Part::Tunnel,
            Part::Routes => notice::Part::Routes,
            Part::Programs => notice::Part::Programs,
            Part::Plugin => notice::Part::Plugin,
            Part::Peers => notice::Part::Peers,
            Part::OldChain => notice::Part::OldChain,
        };
        self.today.set_part(part, state.into());
        self.flush();
    }

    pub fn set_notices(&self, source: &'static str, notices: Vec<String>) {
        let mut all = self.notices.lock().unwrap_or_else(PoisonError::into_inner);
        all.insert(source, notices);
        self.today.set_notices(Topic::Unknown, all.values().flatten().map(Notice::new).collect());
    }

    pub fn repaired(&self, pod: Option<&PodRef>, drift: &Drift) {
        self.today.repaired(pod, drift);
        self.flush();
    }
}

impl Source for Board {
    fn status(&self) -> Status {
        self.status()
    }

    fn meters(&self) -> Meters {
        self.meters()
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        self.policy()
    }

    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>> {
        http::Source::explain(&self.today, question)
    }

    fn stuck(&self) -> Vec<String> {
        self.stuck()
    }

    fn pending(&self) -> Vec<String> {
        self.pending()
    }
}
