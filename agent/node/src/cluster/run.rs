//! Joins the watches and the writers.

use anyhow::Result;
use berth_api::client;
use futures::{FutureExt, StreamExt, stream};
use kube::Client;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{command::ApiCommand, listener::Listener, watches};
use crate::{
    blocks::api::BlockApi,
    claims::api::ClaimApi,
    health::{report::Report, reporter::Reporter},
};

pub struct Cluster {
    client: Client,
    node_name: String,
    /// Whether berth routes between nodes, and so may clear `NetworkUnavailable`.
    routes: bool,
}

impl Cluster {
    /// Reads the client's settings. It sends nothing yet.
    pub async fn new(node_name: String, routes: bool) -> Result<Self> {
        let cure = "run in a pod, set KUBECONFIG, or give --pod-cidr to run without a cluster";
        // Watches and writes back off by themselves, and say so. The client's retries would hide a throttle for minutes.
        let (client, _) = client::new(client::Options { context: None, retries: false, cure }).await?;
        Ok(Self { client, node_name, routes })
    }

    pub(crate) fn client(&self) -> Client {
        self.client.clone()
    }

    /// Runs for ever.
    pub async fn run(
        self,
        listener: &impl Listener,
        mut commands: UnboundedReceiver<ApiCommand>,
        reports: UnboundedReceiver<Report>,
    ) {
        let Self { client, node_name, routes } = self;
        let reporter = Reporter::new(client.clone(), &node_name, routes);
        let (blocks, claims) = (BlockApi::new(client.clone(), &node_name), ClaimApi::new(client.clone(), &node_name));
        let commands = stream::poll_fn(|context| commands.poll_recv(context));
        let obey = commands.for_each_concurrent(None, async |command| match command {
            ApiCommand::Take { ticket, key, pod } => claims.take(ticket, &key, &pod, listener).await,
            ApiCommand::Write { claim, version, what } => claims.queue_write(claim, version, what),
            ApiCommand::Offer(offer) => blocks.capacity.offer(offer),
            ApiCommand::Blocks(requests) => blocks.set_requests(requests),
        });
        // A podCIDR must not serve pods before it is known which of its addresses a pool has allocated.
        let nodes =
            claims.allocations_listed().then(|()| watches::nodes(&client, &node_name, listener, &reporter, &blocks));
        tokio::join!(
            obey,
            nodes,
            claims.run(listener),
            blocks.run(&claims.restore, listener),
            watches::config(&client, listener),
            watches::pods(&client, &node_name, listener, &reporter, &blocks),
            reporter.run(reports, listener)
        );
    }
}
