//! An agent's writes to the API server. The real code decides each one, and anything may happen between its read and
//! its write.

use std::collections::VecDeque;

use berth_api::{
    crd::{Holder, IPClaim},
    names::NODE_BLOCK_NAMESPACE,
    objects::{MetadataExt, Node, Pod},
};
use berth_controller::testing::{self, ApiServer, Kind};
use berth_proto::{
    attachment::{Key, PodRef},
    wire::Code,
};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::{
    blocks::{
        api::writes,
        messages::{BlockEvent, BlockRequest, Offer, OwnNode},
    },
    claims::{
        api::holds,
        messages::{ClaimEvent, ClaimName, ClaimWrite},
    },
    cluster::{command::ApiCommand, event::ClusterEvent},
};

/// A request that is on its way. It may arrive after its sender has crashed.
pub enum Write {
    Create(testing::Key, Value),
    Status(Box<IPClaim>),
    Delete(testing::Key, String),
    PatchNode(String, Value),
}

impl Write {
    /// Returns the new version, unless there was a conflict.
    pub fn arrive(self, server: &mut ApiServer) -> Option<u64> {
        let has_uid = |key, uid: &str| server.get(key).is_some_and(|object| object["metadata"]["uid"] == uid);
        let object = match &self {
            Self::Create(key, object) => server.create(key, object.clone()),
            Self::Status(claim) => {
                let (key, version) = (Kind::Claim.key_of(&claim.metadata), claim.metadata.version());
                server.edit_at(&key, version, |object| object["status"] = json!(claim.status))
            }
            Self::Delete(key, uid) => has_uid(key, uid).then(|| server.delete(key))?,
            Self::PatchNode(name, patch) => {
                let key = Kind::Node.key("", name);
                let is_same = server.get(&key)?["metadata"]["uid"] == patch["metadata"]["uid"];
                is_same.then(|| server.patch(&key, patch))?
            }
        };
        Some(object?.version)
    }
}

struct Take {
    ticket: u64,
    key: Key,
    pod: PodRef,
    /// None until the claims have been read.
    unwritten: Option<VecDeque<IPClaim>>,
    taken: Vec<(ClaimName, u64)>,
}

#[derive(Clone, Copy)]
pub enum Task {
    Take,
    WriteClaim,
    Offer,
    Request,
    /// The oldest write arrives.
    Deliver,
}

impl Task {
    pub const ALL: [Self; 5] = [Self::Take, Self::WriteClaim, Self::Offer, Self::Request, Self::Deliver];
}

#[derive(Default)]
pub struct ApiWriter {
    takes: Vec<Take>,
    claim_writes: VecDeque<(ClaimName, u64, ClaimWrite)>,
    offer: Option<Offer>,
    requests: Vec<BlockRequest>,
    in_flight: VecDeque<Write>,
}

fn get_claim(server: &ApiServer, namespace: &str, name: &str) -> Option<IPClaim> {
    server.get(&Kind::Claim.key(namespace, name)).map(|object| object.decode().unwrap())
}

fn get_node(server: &ApiServer, name: &str) -> Option<Node> {
    server.get(&Kind::Node.key("", name)).map(|object| object.decode().unwrap())
}

impl ApiWriter {
    pub fn queue(&mut self, command: ApiCommand) {
        match command {
            ApiCommand::Take { ticket, key, pod } => {
                self.takes.push(Take { ticket, key, pod, unwritten: None, taken: Vec::new() });
            }
            ApiCommand::Write { claim, version, what } => self.claim_writes.push_back((claim, version, what)),
            ApiCommand::Offer(offer) => self.offer = Some(offer),
            ApiCommand::Blocks(requests) => self.requests = requests,
        }
    }

    /// The writes that may still arrive after a crash.
    pub fn into_late_writes(self) -> impl Iterator<Item = Write> {
        let takes = self.takes.into_iter().filter_map(|take| take.unwritten?.pop_front());
        self.in_flight.into_iter().chain(takes.map(|claim| Write::Status(claim.into())))
    }

    pub fn is_idle(&self) -> bool {
        self.takes.is_empty() && self.claim_writes.is_empty() && self.in_flight.is_empty()
    }

    /// One step of a task. `seen` is the Node as the agent's watch shows it.
    pub fn work(
        &mut self,
        task: Task,
        server: &mut ApiServer,
        node_name: &str,
        seen: &OwnNode,
        rng: &mut Rng,
    ) -> Option<ClusterEvent> {
        match task {
            Task::Take => return self.take(rng.choice(0..self.takes.len())?, server, node_name),
            Task::Deliver => _ = self.in_flight.pop_front()?.arrive(server),
            _ if self.in_flight.len() > 2 => {}
            Task::WriteClaim => {
                let (name, version, what) = self.claim_writes.pop_front()?;
                let mut claim = get_claim(server, &name.namespace, &name.name)?;
                claim.holder().filter(|_| claim.metadata.version() == version)?;
                holds::write(&mut claim, &what, server.now);
                self.in_flight.push_back(Write::Status(claim.into()));
            }
            Task::Offer => {
                let patch = writes::node_patch(self.offer.as_ref()?, seen)?;
                self.in_flight.push_back(Write::PatchNode(node_name.into(), patch));
            }
            Task::Request => return self.request(&rng.choice(&self.requests)?.clone(), server, node_name),
        }
        None
    }

    fn take(&mut self, at: usize, server: &mut ApiServer, node_name: &str) -> Option<ClusterEvent> {
        let take = &mut self.takes[at];
        let has_failed = match take.unwritten.as_mut().map(VecDeque::pop_front) {
            None => {
                take.unwritten = Some(read_claims(take, server, node_name).unwrap_or_default());
                take.unwritten.as_ref()?.is_empty().then_some(true)?
            }
            Some(Some(claim)) => {
                let name =
                    ClaimName { namespace: claim.metadata.namespace().into(), name: claim.metadata.name().into() };
                let version = Write::Status(claim.into()).arrive(server);
                take.taken.extend(version.map(|version| (name, version)));
                version.is_none().then_some(true)?
            }
            Some(None) => false,
        };
        let Take { ticket, taken, .. } = self.takes.swap_remove(at);
        let outcome = if has_failed { Err(Code::TRY_LATER.because("not free")) } else { Ok(taken) };
        Some(ClusterEvent::Claims(ClaimEvent::Taken { ticket, outcome }))
    }

    fn request(&mut self, request: &BlockRequest, server: &ApiServer, node_name: &str) -> Option<ClusterEvent> {
        let key = |name| Kind::Claim.key(NODE_BLOCK_NAMESPACE, name);
        match request {
            BlockRequest::Ask { name, class, node_uid } => {
                let claim = writes::new_claim(name, class, node_name, node_uid);
                self.in_flight.push_back(Write::Create(key(name), json!(claim)));
            }
            BlockRequest::Take { name, .. } | BlockRequest::Show { name, .. } | BlockRequest::Return { name, .. } => {
                let mut claim = get_claim(server, NODE_BLOCK_NAMESPACE, name)?;
                if writes::change_status(&mut claim, request, node_name, server.now) {
                    self.in_flight.push_back(Write::Status(claim.into()));
                } else if let BlockRequest::Return { uid, .. } = request {
                    self.in_flight.push_back(Write::Delete(key(name), uid.clone()));
                }
            }
            BlockRequest::Recount { ticket } => {
                let need = |pod: Pod| pod.need().filter(|_| pod.node_name() == Some(node_name));
                let (pods, _) = server.list(Kind::Pod, need).into_parts(|it| (it.namespace, it.name));
                let node = OwnNode::of(&get_node(server, node_name)?);
                return Some(ClusterEvent::Blocks(BlockEvent::Recounted { ticket: *ticket, node, pods }));
            }
        }
        None
    }
}

/// The pod's claims as they are to be written. None if it cannot have them all.
fn read_claims(Take { key, pod, .. }: &Take, server: &ApiServer, node_name: &str) -> Option<VecDeque<IPClaim>> {
    let object: Pod = server.get(&Kind::Pod.key(&pod.namespace, &pod.name))?.decode().unwrap();
    let node = get_node(server, node_name).filter(|_| object.metadata.uid() == pod.uid)?;
    let holder = Holder {
        node_name: node_name.into(),
        node_uid: node.metadata.uid().into(),
        container_id: key.container_id.clone(),
        ifname: key.ifname.clone(),
        pod_name: pod.name.clone(),
        pod_uid: pod.uid.clone(),
    };
    let take = |name: String| {
        let mut claim = get_claim(server, &pod.namespace, &name)?;
        holds::check(&claim, &holder, &node).ok()?;
        holds::take(&mut claim, &holder, server.now);
        Some(claim)
    };
    object.wants().unwrap().claim_names(&object.identity()).into_iter().map(take).collect()
}
