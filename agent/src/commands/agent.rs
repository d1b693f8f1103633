//! `berth agent`: joins the node, its listeners and the cluster.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use berth_ctl::location::MetricsAddress;
use berth_dataplane::process;
use berth_node::{
    Board, Node, Part,
    cluster::{self, Cluster},
    cni_install::Installer,
    http::{self, connections::accept_all},
    routing::peers::View,
    server,
};
use berth_proto::{
    condition::State,
    reason::Reason,
    status::{Drift, Settings},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot, watch},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::agent_args::{Args, LogFormat};

const MAX_SOCKET_CLIENTS: usize = 512;
const MAX_HTTP_CLIENTS: usize = 64;
/// Veths are deleted side by side, since each mostly waits.
const MAX_SLOW_CALLS: usize = 32;
const INSTALL_POLL: Duration = Duration::from_millis(500);
const LISTEN_RETRY: Duration = Duration::from_secs(2);

pub fn run(args: Args) -> Result<()> {
    process::spare_memory();
    start_logs(args.log_level, args.log_format);
    // An agent that had lost a thread would look healthy and do nothing.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(MAX_SLOW_CALLS).build()?;
    let outcome = runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            outcome = serve(args) => outcome,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    });
    // Stopping is the same as crashing, which the next start must handle anyway.
    runtime.shutdown_background();
    outcome
}

pub(super) fn start_logs(level: Level, format: LogFormat) {
    let libraries = if level == Level::TRACE { Level::DEBUG } else { Level::ERROR };
    let filter = Targets::new().with_target("berth", level).with_default(libraries);
    let registry = tracing_subscriber::registry().with(filter);
    let layer = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    match format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}

async fn serve(args: Args) -> Result<()> {
    let pods = args.pods()?;
    let cluster = match args.in_cluster() {
        true => Some(Cluster::new(args.node_name()?, !args.no_node_routes).await?),
        false => None,
    };
    let _claim = process::claim_node()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), masquerade_only = args.masquerade_only, "starting");
    let (to_cluster, reports) = mpsc::unbounded_channel();
    let board = Board::new(cluster.is_some().then_some(to_cluster));
    board.edit(|status| (status.node, status.settings) = (args.node_name().unwrap_or_default(), settings(&args)));
    board.read_drops();
    board.set_pending("start-up", Some("reconciling the store with the kernel".into()));

    // In ip-masq-agent's place there may be no writable folder and no free port, and masquerading needs neither.
    fn optional<T>(listener: Result<T>, args: &Args) -> Result<Option<T>> {
        match listener {
            Err(error) if args.masquerade_only => {
                tracing::warn!("{error:#}; carrying on without it");
                Ok(None)
            }
            listener => listener.map(Some),
        }
    }
    let http = TcpListener::bind(args.listen).await.with_context(|| format!("cannot listen on {}", args.listen));
    if let Some(listener) = optional(http, &args)? {
        let router = http::router(Arc::new(board.clone()));
        tokio::spawn(accept_all(MAX_HTTP_CLIENTS, listener, move |stream, _| http::serve(router.clone(), stream)));
    }
    let node_address = watch::Sender::new(pods.iter().flat_map(|pods| &pods.view).find_map(own_address));
    match args.metrics_listen {
        None => {}
        Some(MetricsAddress::Fixed(address)) => _ = tokio::spawn(serve_metrics(address, board.clone())),
        Some(MetricsAddress::OfNode(port)) => {
            let cure = match cluster {
                Some(_) => "wait for its cloud provider, or give --metrics-listen an address",
                None => {
                    "this agent reads no Node, so restart its pod once the Node has one, \
                         or give --metrics-listen an address"
                }
            };
            tokio::spawn(serve_metrics_on_node(node_address.subscribe(), port, cure, board.clone()));
        }
    }

    let (started, node) = oneshot::channel();
    let (masquerade, runtime, shared) = (args.masquerade(), tokio::runtime::Handle::current(), board.clone());
    berth_node::spawn("start-up", move || Ok(_ = started.send(Node::start(shared, masquerade, pods, runtime))))?;
    let node = node.await??;
    if let Some(listener) = optional(server::bind(&args.location.socket), &args)? {
        let node = node.clone();
        let serve = move |stream, reprieve: http::connections::Reprieve| {
            server::serve(node.clone(), stream, move || reprieve.grant())
        };
        tokio::spawn(accept_all(MAX_SOCKET_CLIENTS, listener, serve));
    }
    if args.cni_bin_dir.is_some() || args.cni_conf_dir.is_some() {
        board.set_pending("plugin", Some("not installed yet".into()));
        let (installer, board) =
            (Installer::new(args.cni_bin_dir, args.cni_conf_dir, args.location.socket), board.clone());
        berth_node::spawn("installer", move || keep_installed(installer, &board))?;
    }
    board.set_pending("start-up", None);
    if let Some(cluster) = cluster {
        cluster.run(&ClusterListener { node, node_address }, reports).await;
    }
    std::future::pending().await
}

fn settings(args: &Args) -> Settings {
    // JSON has no place for a path that is not UTF-8.
    let shown = |path: &PathBuf| std::path::absolute(path).unwrap_or_default().to_string_lossy().into_owned().into();
    let masquerade = args.masquerade();
    Settings {
        masquerade_only: args.masquerade_only,
        masq_config: masquerade.file.as_ref().map(shown),
        masq_chain: masquerade.old_chain,
        cni_conf_dir: args.cni_conf_dir.as_ref().map(shown),
    }
}

/// Pods must not go without a network for want of this port, so a failure is only a notice.
async fn serve_metrics(address: SocketAddr, board: Board) {
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => board.set_notices(
                "metrics",
                vec![format!("cannot serve metrics on {address}: {error}; free it, or change --metrics-listen")],
            ),
        }
        tokio::time::sleep(LISTEN_RETRY).await;
    };
    board.set_notices("metrics", Vec::new());
    let router = http::metrics_router(Arc::new(board));
    accept_all(MAX_HTTP_CLIENTS, listener, move |stream, _| http::serve(router.clone(), stream)).await;
}

/// Follows the Node from one address to the next.
async fn serve_metrics_on_node(mut node_address: watch::Receiver<Option<IpAddr>>, port: u16, cure: &str, board: Board) {
    loop {
        let address = *node_address.borrow_and_update();
        let serve = async {
            match address {
                Some(address) => serve_metrics((address, port).into(), board.clone()).await,
                None => board.set_notices(
                    "metrics",
                    vec![format!("cannot serve metrics on port {port} until the node has an address; {cure}")],
                ),
            }
            std::future::pending().await
        };
        tokio::select! {
            () = serve => {}
            Ok(()) = node_address.changed() => {}
        }
    }
}

fn own_address(view: &View) -> Option<IpAddr> {
    if let View::Local(facts) = view { facts.addresses.first().copied() } else { None }
}

fn keep_installed(mut installer: Installer, board: &Board) -> Result<()> {
    // The configuration makes the node Ready, so it waits until an ADD can succeed.
    while !board.is_only_pending("plugin") {
        std::thread::sleep(Duration::from_millis(50));
    }
    let mut was_installed = false;
    loop {
        let outcome = installer.ensure().map_err(|error| format!("{error:#}"));
        for path in outcome.iter().flatten() {
            match was_installed {
                true => board.repaired(None, &Drift { kind: "files", what: format!("the file {}", path.display()) }),
                false => tracing::info!("installed {}", path.display()),
            }
        }
        was_installed |= outcome.is_ok();
        let failure = outcome.err();
        board.set_part(
            Part::Plugin,
            failure.as_ref().map_or_else(State::in_sync, |why| State::no(Reason::PluginMissing, why)),
        );
        board.set_pending("plugin", failure);
        board.set_notices("conflist", installer.notices());
        std::thread::sleep(INSTALL_POLL);
    }
}

/// Passes what the watches learn to the node, and the Node's address to the metrics port.
struct ClusterListener {
    node: Node,
    node_address: watch::Sender<Option<IpAddr>>,
}

impl cluster::Listener for ClusterListener {
    fn see(&self, view: View) {
        if let Some(address) = own_address(&view) {
            self.node_address.send_if_modified(|known| known.replace(address) != Some(address));
        }
        self.node.see(view);
    }

    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.node.configure(files, version);
    }

    fn trouble(&self, source: &'static str, what: Option<String>) {
        self.node.board.set_notices(source, what.into_iter().collect());
    }
}
