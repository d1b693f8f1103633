//! `berth controller`.

use std::time::Duration;

use anyhow::Result;
use berth_controller::{Api, Controller, Election, Options};
use berth_ctl::cluster::block_on;
use berth_node::settings::MetricsAddress;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    agent::start_logs,
    agent_args::{LogFormat, metrics_address},
    controller_http,
};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth controller
  berth controller --leader-elect=false --log-level debug")]
pub struct Args {
    /// Elect one leader, and keep the other replicas on standby. If false, replicas only repeat each other's work.
    #[arg(long, env = "BERTH_LEADER_ELECT", value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    leader_elect: bool,

    /// The namespace of the Lease object for leader election.
    #[arg(long, env = "BERTH_LEASE_NAMESPACE", value_name = "NAME", default_value = "kube-system")]
    lease_namespace: String,

    /// How long a standby replica waits to take over after the leader stops renewing the Lease.
    #[arg(long, env = "BERTH_LEASE_SECONDS", value_name = "SECONDS", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=3600))]
    lease_seconds: u16,

    /// Taint a node while it has no free pod address, unless the admission policy that makes pods request
    /// berth.dev/ip is in force. If false, the controller removes these taints.
    #[arg(long, env = "BERTH_TAINT_FULL_NODES", value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    taint_full_nodes: bool,

    /// Taint a node while its agent is down. If false, the controller removes these taints.
    #[arg(long, env = "BERTH_TAINT_DOWN_AGENTS", value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set)]
    taint_down_agents: bool,

    /// Before a rollback: remove the taint berth.dev/agent-down, which the previous release would leave on the Nodes.
    #[arg(long, env = "BERTH_PREPARE_ROLLBACK")]
    prepare_rollback: bool,

    /// Where to serve /metrics, /healthz and /readyz. With []:PORT, listen on every address.
    #[arg(long, env = "BERTH_LISTEN", value_name = "ADDRESS:PORT", value_parser = metrics_address)]
    listen: Option<MetricsAddress>,

    /// The format of the logs, which go to standard error.
    #[arg(long, env = "BERTH_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,

    /// The lowest level to log: error, warn, info, debug or trace.
    #[arg(long, env = "BERTH_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
}

pub fn run(args: &Args) -> Result<()> {
    start_logs(args.log_level, args.log_format);
    block_on(async {
        let api = &Api::new().await?;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
        // Two replicas on one node have the same host name and process id.
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = format!("{}_{:x}", host.trim(), jiff::Timestamp::now().as_nanosecond());
        let duration = Duration::from_secs(args.lease_seconds.into());
        let mut election = args.leader_elect.then(|| Election::new(api, &args.lease_namespace, identity, duration));
        let taints_down_agents = args.taint_down_agents && !args.prepare_rollback;
        let options = Options { taints_full_nodes: args.taint_full_nodes, taints_down_agents };
        let controller = &Controller::new(options);
        let outcome = tokio::select! {
            outcome = serve(api, election.as_mut(), controller) => outcome,
            outcome = controller_http::serve(args.listen, controller) => outcome,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        };
        if let Some(election) = election {
            election.resign().await;
        }
        outcome
    })
}

async fn serve(api: &Api, election: Option<&mut Election>, controller: &Controller) -> Result<()> {
    let Some(election) = election else { return controller.lead(api).await };
    loop {
        election.win().await;
        tokio::select! {
            outcome = controller.lead(api) => return outcome,
            () = election.keep() => {}
        }
    }
}
