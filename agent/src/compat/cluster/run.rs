use anyhow::Result;
use berth_node::{
    cluster::{self as today, event::ClusterEvent},
    health::report,
};
use berth_proto::notice::{Notice, Topic, Watched};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::compat::model::{condition::tag, peers::View, status::Report};

#[deprecated = "kept only for older programs"]
pub trait Listener {
    fn see(&self, view: View);
    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String);
    fn trouble(&self, source: &'static str, what: Option<String>);
}

#[deprecated = "kept only for older programs"]
pub struct Cluster(today::Cluster);

impl Cluster {
    pub async fn new(node_name: String, routes: bool) -> Result<Self> {
        today::Cluster::new(node_name, routes).await.map(Self)
    }

    /// Today's cluster takes commands and reports on a channel each.
    pub async fn run(self, listener: &impl Listener, mut reports: UnboundedReceiver<Report>) {
        let ((to_api, commands), (to_reporter, sorted)) = (unbounded_channel(), unbounded_channel());
        let sort = async {
            while let Some(report) = reports.recv().await {
                _ = to_reporter.send(match report {
                    Report::Order(order) => {
                        _ = to_api.send((*order).into());
                        continue;
                    }
                    Report::Node(conditions) => report::Report::Node(conditions.into()),
                    Report::Pod { pod, addresses, conditions } => {
                        report::Report::Pod { pod, addresses, conditions: conditions.into() }
                    }
                    Report::Warning { pod, reason, message } => {
                        let (reason, message) = tag(reason, message);
                        report::Report::Warning { pod, reason, message }
                    }
                });
            }
        };
        let listener = OldListener(listener);
        tokio::join!(sort, self.0.run(&listener, commands, sorted));
    }
}

struct OldListener<'a, L>(&'a L);

impl<L: Listener> today::listener::Listener for OldListener<'_, L> {
    fn see(&self, event: ClusterEvent) {
        self.0.see(event.into());
    }

    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.0.configure(files, version);
    }

    fn notify(&self, topic: Topic, notice: Option<Notice>) {
        self.0.trouble(source(topic), notice.map(|notice| notice.to_string()));
    }
}

fn source(topic: Topic) -> &'static str {
    let names = |kind| match kind {
        Watched::Nodes => ("Nodes", "unreadable Nodes"),
        Watched::Pods => ("Pods", "unreadable Pods"),
        Watched::ConfigMap => ("the ConfigMap", "unreadable ConfigMap"),
        Watched::Classes => ("IPClasses", "unreadable IPClasses"),
        Watched::Claims => ("IPClaims", "unreadable IPClaims"),
        Watched::Allocations => ("IPAllocations", "unreadable IPAllocations"),
        _ => ("cluster", "cluster"),
    };
    match topic {
        Topic::Watch(kind) => names(kind).0,
        Topic::Unreadable(kind) => names(kind).1,
        Topic::StatusWrites => "writes",
        Topic::ClaimWrites => "claim writes",
        Topic::BlockWrites => "block claims",
        Topic::CapacityWrites => "capacity",
        Topic::ConfigMapKey => "ConfigMap keys",
        _ => "cluster",
    }
}
