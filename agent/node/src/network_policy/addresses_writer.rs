//! Writes the condition by which other nodes learn a pod's addresses.

use std::time::Duration;

use berth_api::{backoff::Backoff, lenient::Api, names::ADDRESSES_CONDITION, objects::Pod, watch::Name};
use berth_proto::{
    list,
    notice::{Notice, Topic},
    reason::Reason,
};
use futures::{StreamExt, stream};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{
    messages::{AddressWrite, Input, Requests},
    shell::Handle,
};
use crate::cluster::listener::{Listener, write_unless_replaced};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// A node may start a hundred pods at once, and each is closed to its peers until its write is done.
const AT_ONCE: usize = 4;
/// Lets the ADD that caused a write be answered first, since that needs this thread too.
const DELAY: Duration = Duration::from_millis(10);

/// Runs for ever.
pub async fn run(client: &Client, mut requests: watch::Receiver<Requests>, machine: &Handle, listener: &impl Listener) {
    let (mut backoff, mut done) = (BACKOFF, Vec::new());
    loop {
        let mut writes = requests.borrow_and_update().writes.clone();
        // The machine may not have heard of the last round yet.
        done.retain(|serial| writes.values().any(|it| it.serial == *serial));
        writes.retain(|_, it| !done.contains(&it.serial));
        let attempts = stream::iter(&writes).map(async |(name, it)| write(client, name, it).await.map(|()| it.serial));
        let (mut outcomes, mut failure) = (attempts.buffer_unordered(AT_ONCE), None);
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(serial) => {
                    done.push(serial);
                    machine.send(Input::AddressesWritten(serial));
                }
                Err(error) => failure = Some(error),
            }
        }
        let (has_failed, pause) = (failure.is_some(), backoff.pause_after(failure.is_some()));
        let notice = failure.map(|error| {
            format!("cannot publish a pod's addresses, which other nodes need for network policy: {error}")
        });
        listener.notify(Topic::AddressWrites, notice.map(Notice::new));
        if !has_failed && requests.changed().await.is_err() {
            return;
        }
        sleep(if has_failed { pause } else { DELAY }).await;
    }
}

async fn write(client: &Client, name: &Name, AddressWrite { uid, addresses, .. }: &AddressWrite) -> anyhow::Result<()> {
    let (status, reason) = if addresses.is_empty() { ("False", Reason::Released) } else { ("True", Reason::Attached) };
    let condition = json!({
        "type": ADDRESSES_CONDITION, "status": status, "reason": reason.as_str(), "message": list(addresses),
        "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
    });
    // The UID keeps a late write off a successor of the same name.
    let patch = Patch::Strategic(json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}}));
    let pods = Api::<Pod>::namespaced(client.clone(), &name.namespace);
    write_unless_replaced(pods.patch_status(&name.name, &PatchParams::default(), &patch)).await
}
