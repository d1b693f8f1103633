//! Where the watches and the writers deliver, and the way that they make a request.

use std::time::Duration;

use anyhow::Result;
use berth_api::watch::Notices;
use berth_proto::notice::{Notice, Topic, Watched};

use super::event::ClusterEvent;
use crate::{egress::messages::EgressEvent, network_policy::messages::Seen, routing::messages::PeerTraits};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub trait Listener {
    fn see(&self, event: ClusterEvent);
    /// Comes before the same Node's event. None for a Node that has gone.
    fn see_traits(&self, _name: &str, _traits: Option<PeerTraits>) {}
    /// Comes before the same Pod's event.
    fn see_own_pods(&self, _seen: Seen) {}
    /// The controller of one of this node's Pods, as `KIND/NAME`.
    fn see_owner(&self, _pod_uid: String, _owner: String) {}
    fn see_egress(&self, _event: EgressEvent) {}
    /// The config's files, by name. There are none if the ConfigMap is missing.
    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String);
    /// What is wrong with one use of the API, or None once it works again.
    fn notify(&self, topic: Topic, notice: Option<Notice>);

    fn notify_of_watch(&self, kind: Watched, Notices { interruption, unreadable, .. }: Notices) {
        self.notify(Topic::Watch(kind), interruption.map(Notice::new));
        self.notify(Topic::Unreadable(kind), unreadable.map(Notice::new));
    }
}

/// An object that has gone or changed needs no write: the watch brings that, and the node decides again.
pub async fn write<T>(call: impl Future<Output = kube::Result<T>>) -> Result<()> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await? {
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

/// The same for a write that carries a UID, to which the API server answers 422 once the object has been replaced.
pub async fn write_unless_replaced<T>(call: impl Future<Output = kube::Result<T>>) -> Result<()> {
    let call = async {
        match call.await {
            Err(kube::Error::Api(status)) if status.code == 422 => Ok(()),
            outcome => outcome.map(drop),
        }
    };
    write(call).await
}
