use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use berth_dataplane::fastpath;
use berth_ipam::supply;
use berth_node::{
    routing::{messages::RoutingSettings, peers::TunnelMode},
    rules,
    settings::{FastPathMode, PodSettings, Standalone},
    start::NodeHandle,
};
use berth_proto::kernel::FIRST_RELEASE_PROTOCOL;
use tokio::runtime::Handle;

use super::board::Board;
use crate::compat::{cluster::Listener, model::peers::View};

#[deprecated = "kept only for older programs"]
pub struct Pods {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    pub view: Vec<View>,
    pub fast_path_mode: FastPathMode,
    pub fast_path: fastpath::Settings,
    pub tunnel_mode: Option<TunnelMode>,
    pub tunnel_port: u16,
    pub mtu: Option<u32>,
    pub growth: supply::Settings,
}

impl Pods {
    /// Also returns what `view` says beyond the settings.
    fn split(self) -> (PodSettings, Vec<View>) {
        let Self { state_dir, socket, view, fast_path_mode, fast_path, tunnel_mode, tunnel_port, mtu, growth } = self;
        let (mut standalone, mut rest) = (None, Vec::new());
        for view in view {
            let known = standalone.get_or_insert(Standalone { node: Default::default(), peers: BTreeMap::new() });
            match view {
                View::Local(facts) => known.node = facts,
                View::Peers(peers) => known.peers = peers,
                other => rest.push(other),
            }
        }
        // Routes and rules stay as the first release made them, which is what the other adapters can describe.
        let routing = RoutingSettings {
            tunnel_mode,
            tunnel_port,
            mark: fast_path.mark,
            prepares_rollback: true,
            mtu,
            export_table: None,
        };
        let route_protocol = FIRST_RELEASE_PROTOCOL;
        (
            PodSettings {
                state_dir,
                socket,
                standalone,
                fast_path_mode,
                fast_path,
                routing,
                route_protocol,
                growth,
                network_policy: None,
                has_egress_policy: false,
                history: None,
            },
            rest,
        )
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone)]
pub struct Node {
    pub board: Board,
    pub(super) today: NodeHandle,
}

impl Node {
    pub fn start(board: Board, masquerade: rules::Config, pods: Option<Pods>, runtime: Handle) -> Result<Self> {
        let (pods, rest) = pods.map(Pods::split).unzip();
        let api = board.relay.as_ref().map(|relay| relay.commands.clone());
        let node = Self { today: NodeHandle::start(board.today.clone(), masquerade, pods, api, runtime)?, board };
        rest.into_iter().flatten().for_each(|view| node.see(view));
        Ok(node)
    }

    pub fn see(&self, view: View) {
        self.today.see(view.into());
    }

    forward! { &self fn configure(files: Vec<(String, Vec<u8>)>, version: String); }
}

impl Listener for Node {
    fn see(&self, view: View) {
        self.see(view);
    }

    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.configure(files, version);
    }

    fn trouble(&self, source: &'static str, what: Option<String>) {
        self.board.set_notices(source, what.into_iter().collect());
    }
}
