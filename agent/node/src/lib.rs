//! The running agent: one thread owns the node's state, and others do its slow work.

mod agenda;
mod annotations;
mod attach;
pub mod blocks;
mod board;
pub mod cluster;
pub mod cni_install;
mod damper;
pub mod diagnose;
mod fast_path;
pub mod holds;
pub mod http;
mod mender;
pub mod meters;
mod owner;
mod reconcile;
pub mod report;
pub mod routing;
pub mod rules;
pub mod server;
pub mod store;
mod thread;

use std::{
    os::fd::OwnedFd,
    path::PathBuf,
    sync::{Arc, mpsc},
};

use anyhow::{Context, Result};
use berth_dataplane::{
    fastpath,
    netlink::monitor::Monitor,
    nft::{Scope, TunnelRules},
    process,
};
use berth_policy::masquerade::Policy;
use berth_proto::{
    explain::{Explanation, Question},
    status::Status,
    wire::{Code, Failure, Request},
};
pub use board::{Board, Part};
use futures::future::BoxFuture;
pub use thread::spawn;
use tokio::sync::oneshot;

use crate::{
    meters::Meters,
    routing::peers::{TunnelMode, View},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPathMode {
    Auto,
    On,
    Off,
}

/// All that the agent does beyond masquerading.
pub struct Pods {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// What is known of the nodes at the start: everything when standalone, and nothing in a cluster.
    pub view: Vec<View>,
    pub fast_path_mode: FastPathMode,
    pub fast_path: fastpath::Settings,
    /// None leaves routing between nodes to something else.
    pub tunnel_mode: Option<TunnelMode>,
    pub tunnel_port: u16,
    pub route_protocol: u8,
    /// Whether to make only the routes and rules that the first release can remove.
    pub prepares_rollback: bool,
    pub mtu: Option<u32>,
    pub growth: berth_ipam::supply::Settings,
}

/// The way in to the agent's threads.
#[derive(Clone)]
pub struct Node {
    pub board: Board,
    owner: Option<mpsc::Sender<owner::Message>>,
    keeper: rules::Handle,
}

impl Node {
    /// Reconciles the store with the kernel, and starts the threads. Blocks, and must not run on
    /// a thread that an async runtime shares; `runtime` lends threads for slow kernel calls.
    pub fn start(
        board: Board,
        masquerade: rules::Config,
        pods: Option<Pods>,
        runtime: tokio::runtime::Handle,
    ) -> Result<Self> {
        let (to_keeper, keeper_inbox) = rules::channel();
        let mut node = Self { board: board.clone(), owner: None, keeper: to_keeper.clone() };
        let Some(pods) = pods else {
            let scope = Scope::Everything { ipv6: masquerade.options.ipv6 };
            rules::start(board, masquerade, scope, None, keeper_inbox, drop)?;
            return Ok(node);
        };

        let (to_owner, owner_inbox) = mpsc::channel();
        let (to_fast_path, fast_path_inbox) = mpsc::channel();
        node.owner = Some(to_owner.clone());
        // Subscribed before anything is read, so that no change falls between the two.
        let mut monitor = Monitor::open(pods.route_protocol)
            .context("cannot follow the kernel's changes; berth needs to run as root")?;
        let outboxes =
            owner::Outboxes { owner: to_owner.clone(), keeper: to_keeper.clone(), fast_path: to_fast_path, runtime };
        let mut owner = owner::Owner::open(&pods, board.clone(), outboxes)?;
        let fast_path = fast_path::Worker::load(&pods, board, to_keeper)?;
        owner.uses_clsact = fast_path.hook() == Some(fastpath::Hook::Clsact);
        owner.start(pods.view)?;

        let tunnel = pods.tunnel_mode.map(|_| TunnelRules { port: pods.tunnel_port, mark: pods.fast_path.mark });
        let scope = Scope::Pods { offload: fast_path.mark(), tunnel };
        let listener = node.clone();
        let on_event = move |event| {
            listener.tell_owner(match event {
                rules::Event::InForce(in_force) => owner::Message::Rules(in_force),
                rules::Event::BarrierPassed(ticket) => owner::Message::Fence(ticket),
                rules::Event::PolicyAccepted(policy) => owner::Message::GoodPolicy(policy),
            })
        };
        rules::start(node.board.clone(), masquerade, scope, owner.stored_policy(), keeper_inbox, on_event)?;
        spawn("owner", move || owner.run(&owner_inbox))?;
        spawn("fast-path", move || fast_path.run(&fast_path_inbox))?;
        spawn("netlink", move || {
            loop {
                to_owner.send(owner::Message::Changes(monitor.wait()?)).ok().context("the owner has stopped")?;
            }
        })?;
        process::release_memory();
        Ok(node)
    }

    pub fn see(&self, view: View) {
        self.tell_owner(owner::Message::View(view));
    }

    /// The ConfigMap's files, or none if there is no ConfigMap.
    pub fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.keeper.send(rules::Command::Config { files, version });
    }

    fn tell_owner(&self, message: owner::Message) {
        if let Some(owner) = &self.owner {
            _ = owner.send(message);
        }
    }

    async fn ask(&self, request: Request, namespace: Option<OwnedFd>) -> owner::Answer {
        let (reply, answer) = oneshot::channel();
        self.tell_owner(owner::Message::Request(request, namespace, reply));
        let no_owner = |_| -> Failure { Code::UNAVAILABLE.because("this agent only masquerades, and serves no pods") };
        answer.await.map_err(no_owner)?
    }
}

impl http::Source for Board {
    fn status(&self) -> Status {
        Board::status(self)
    }

    fn meters(&self) -> Meters {
        Board::meters(self)
    }

    fn policy(&self) -> Option<Arc<Policy>> {
        Board::policy(self)
    }

    fn explain(&self, question: Question) -> BoxFuture<'static, Result<Explanation, Failure>> {
        Box::pin(crate::diagnose::explain::answer(self.clone(), question))
    }

    fn stuck(&self) -> Vec<String> {
        Board::stuck(self)
    }

    fn pending(&self) -> Vec<String> {
        Board::pending(self)
    }
}
