//! `berth agent`.

use std::io;

use anyhow::Result;
use berth_dataplane::process;
use berth_node::{agent::Agent, cluster::Cluster};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use super::agent_args::{Args, LogFormat};

/// For the status, `berth explain`, conntrack flushes and name lookups.
const MAX_SLOW_CALLS: usize = 16;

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
    let agent = Agent {
        node_name: args.node_name().unwrap_or_default(),
        masquerade: args.masquerade(),
        pods,
        cluster,
        socket: args.location.socket,
        listen: args.listen,
        metrics: args.metrics_listen,
        cni_bin_dir: args.cni_bin_dir,
        cni_conf_dir: args.cni_conf_dir,
    };
    agent.run().await
}
