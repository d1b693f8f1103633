//! The node's side of its blocks in the API: it watches their classes, advertises the capacity and writes their claims.

mod capacity;
pub mod writes;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_api::{
    backoff::Backoff,
    crd::{IPClaim, IPClass},
    lenient::{Api, Lenient},
    names::NODE_BLOCK_NAMESPACE,
    objects::{MetadataExt, Node, Pod},
    watch::{Event, Watch},
};
use berth_proto::{
    net::Family,
    notice::{Notice, Topic, Watched},
};
use jiff::Timestamp;
use kube::{
    Client,
    api::{DeleteParams, PostParams, Preconditions},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use self::capacity::Advertiser;
use super::messages::{BlockClass, BlockEvent, BlockRequest, OwnNode};
use crate::{
    claims::api::restore::Restore,
    cluster::{
        event::ClusterEvent,
        listener::{Listener, write},
    },
};

/// After this time, a write that is still wanted is made again.
const REPEAT: Duration = Duration::from_secs(5);
/// Its first pause also follows a success, so that a fight with another writer stays cheap.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), REPEAT);
const RECOUNT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct BlockApi {
    client: Client,
    node_name: String,
    pub capacity: Advertiser,
    requests: watch::Sender<Vec<BlockRequest>>,
}

impl BlockApi {
    pub fn new(client: Client, node_name: &str) -> Self {
        let capacity = Advertiser::new(client.clone(), node_name);
        Self { client, node_name: node_name.into(), capacity, requests: watch::Sender::default() }
    }

    pub fn set_requests(&self, requests: Vec<BlockRequest>) {
        self.requests.send_replace(requests);
    }

    /// Runs for ever.
    pub async fn run(&self, restore: &RefCell<Restore>, listener: &impl Listener) {
        tokio::join!(self.watch_classes(listener), self.capacity.run(listener), self.make_requests(restore, listener));
    }

    async fn watch_classes(&self, listener: &impl Listener) {
        let mut marked = BTreeMap::new();
        let keep =
            |class: IPClass| BlockClass::of(&class).map(|it| (class.metadata.creation_timestamp.map(|at| at.0), it));
        let each = |event: Event<(Option<Timestamp>, (Family, BlockClass))>| {
            match event {
                Event::Listed(listing) => listing.replace(&mut marked),
                Event::Changed { name, object: Some(class), .. } => _ = marked.insert(name, class),
                Event::Changed { name, object: None, .. } => _ = marked.remove(&name),
                Event::Notices(notices) => return listener.notify_of_watch(Watched::Classes, notices),
                _ => return,
            }
            // Of a family's classes, the newest wins.
            let mut classes: Vec<(Option<Timestamp>, (Family, BlockClass))> = marked.values().cloned().collect();
            classes.sort_by_key(|(created, _)| *created);
            listener.see(ClusterEvent::Blocks(BlockEvent::Classes(classes.into_iter().map(|(_, it)| it).collect())));
        };
        Watch::all(self.client.clone()).run(keep, each).await;
    }

    async fn make_requests(&self, restore: &RefCell<Restore>, listener: &impl Listener) {
        let (mut wanted, mut done, mut backoff) = (self.requests.subscribe(), Vec::new(), BACKOFF);
        loop {
            let requests = wanted.borrow_and_update().clone();
            done.retain(|request| requests.contains(request));
            let mut failure = None;
            for request in requests {
                if !done.contains(&request) && self.requests.borrow().contains(&request) {
                    match self.make_request(&request, restore, listener).await {
                        Ok(()) => done.push(request),
                        Err(error) => failure = Some(error),
                    }
                }
            }
            let notice = failure.map(|error| format!("cannot get or return a block, and will try again: {error}"));
            listener.notify(Topic::BlockWrites, notice.clone().map(Notice::new));
            let pause = backoff.pause_after(notice.is_some());
            if notice.is_some() {
                sleep(pause).await;
            } else if timeout(REPEAT, wanted.changed()).await.is_err() {
                done.clear();
            }
        }
    }

    async fn make_request(
        &self,
        request: &BlockRequest,
        restore: &RefCell<Restore>,
        listener: &impl Listener,
    ) -> anyhow::Result<()> {
        if let BlockRequest::Take { name, .. } = request {
            restore.borrow().check_block(name, Instant::now()).map_err(anyhow::Error::msg)?;
        }
        let claims = Api::<IPClaim>::namespaced(self.client.clone(), NODE_BLOCK_NAMESPACE);
        match request {
            BlockRequest::Ask { name, class, node_uid } => {
                let claim = Lenient(writes::new_claim(name, class, &self.node_name, node_uid));
                write(claims.create(&PostParams::default(), &claim)).await
            }
            BlockRequest::Take { name, .. } | BlockRequest::Show { name, .. } | BlockRequest::Return { name, .. } => {
                write(self.change_claim(&claims, name, request)).await
            }
            BlockRequest::Recount { ticket } => timeout(RECOUNT_TIMEOUT, self.recount(*ticket, listener)).await?,
        }
    }

    async fn change_claim(&self, claims: &Api<IPClaim>, name: &str, request: &BlockRequest) -> kube::Result<()> {
        let mut claim = claims.get(name).await?;
        if writes::change_status(&mut claim, request, &self.node_name, Timestamp::now()) {
            claims.replace_status(name, &PostParams::default(), &claim).await?;
        }
        if let BlockRequest::Return { uid, .. } = request
            && claim.metadata.uid() == uid
        {
            let preconditions = Preconditions { uid: Some(uid.clone()), resource_version: None };
            claims.delete(name, &DeleteParams::default().preconditions(preconditions)).await?;
        }
        Ok(())
    }

    async fn recount(&self, ticket: u64, listener: &impl Listener) -> anyhow::Result<()> {
        // The Node first: a pod that was bound under a higher capacity is then in the list.
        let Some(node) = Api::<Node>::all(self.client.clone()).get_opt(&self.node_name).await? else { return Ok(()) };
        let own = Watch::all(self.client.clone()).fields(&format!("spec.nodeName={}", self.node_name));
        let (pods, unreadable) = own.list(|pod: Pod| pod.need()).await?.into_parts(|it| (it.namespace, it.name));
        // An unreadable pod may be owed an address.
        if unreadable.is_empty() {
            listener.see(ClusterEvent::Blocks(BlockEvent::Recounted { ticket, node: OwnNode::of(&node), pods }));
        }
        Ok(())
    }
}
