//! berth against a real API server, with no kubelet: the tests play that part.

use std::ops::Deref;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use serde_json::json;

use super::{ControlPlane, Daemon, MadeUpNode, claiming, manifest, pod_on};
use crate::lab::{Agent, Call, Launch, Node, POLICY, Pod, wait_some};

/// The control plane's number on the lab's link. The numbers below it are for members.
const CONTROL_PLANE: u8 = 4;

/// An API server that has berth's manifest, a controller if one was started, and `N` nodes with agents.
pub struct Rig<const N: usize = 0> {
    pub nodes: [Member; N],
    /// Set it to `None` to stop the controller.
    pub controller: Option<Daemon>,
    pub api: ControlPlane,
}

/// A lab node, its agent and its Node object.
pub struct Member {
    agent: Mutex<Agent>,
    client: OnceLock<Pod>,
    pub object: MadeUpNode,
    pub node: Node,
}

impl Rig {
    /// With `deploy/berth.yaml`.
    pub fn start() -> Self {
        Self::start_with(&manifest("berth.yaml"))
    }

    pub fn start_with(manifest: &Path) -> Self {
        let api = ControlPlane::start(Node::joining(&Node::shared_link(), CONTROL_PLANE, |_| {}));
        api.apply_file(manifest);
        Self { nodes: [], controller: None, api }
    }

    /// Adds a ready node for each name, with a Node object that has podCIDRs, and with a [client](Member::client).
    pub fn with_nodes<const N: usize>(self, names: [&str; N]) -> Rig<N> {
        let rig = self.with_agents(names, |api, object, launch| {
            object.create(api);
            launch.start()
        });
        rig.nodes.iter().for_each(|member| _ = member.client());
        rig
    }

    /// Adds a node for each name, and leaves it to `start` to start the agent and to create the Node object.
    pub fn with_agents<const N: usize>(
        self,
        names: [&str; N],
        start: impl Fn(&ControlPlane, &MadeUpNode, Launch) -> Agent,
    ) -> Rig<N> {
        assert!(N < CONTROL_PLANE.into(), "too many nodes");
        let Self { controller, api, .. } = self;
        api.set_masquerade_config(POLICY);
        let nodes = std::array::from_fn(|index| {
            let node = Node::joining(&api.host.outside, index as u8 + 1, |_| {});
            let object = MadeUpNode::of(names[index], &node);
            let agent = Mutex::new(start(&api, &object, api.agent(&node, &object.name)));
            Member { agent, client: OnceLock::new(), object, node }
        });
        Rig { nodes, controller, api }
    }
}

impl<const N: usize> Rig<N> {
    pub fn with_controller(mut self) -> Self {
        self.controller = Some(self.api.controller());
        self
    }

    /// Creates a Pod object that names `claims`, and prepares its sandbox's ADD.
    pub fn prepare(&self, member: &Member, claims: &str) -> (Pod, Call) {
        let pod = Pod::new();
        let mut object = claiming(pod_on(&pod.name, &member.object.name), claims);
        object["spec"]["nodeName"] = member.object.name.as_str().into();
        self.api.create_pod(&object);
        let call = member.node.cni("ADD", &pod).annotation("berth.dev/claim", claims);
        (pod, call)
    }

    /// Starts a pod that names `claims`.
    #[track_caller]
    pub fn add(&self, member: &Member, claims: &str) -> Pod {
        let (pod, call) = self.prepare(member, claims);
        Pod { result: call.run_until_decided().ok(), ..pod }
    }

    /// The message with which a new pod on `claims` is refused.
    #[track_caller]
    pub fn refusal(&self, member: &Member, claims: &str, code: u64) -> String {
        self.prepare(member, claims).1.run_until_decided().error(code)
    }
}

impl<const N: usize> Deref for Rig<N> {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.api
    }
}

impl Member {
    pub fn agent(&self) -> MutexGuard<'_, Agent> {
        self.agent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An ordinary pod that stays. The first call starts it.
    pub fn client(&self) -> &Pod {
        self.client.get_or_init(|| self.node.add_pod())
    }

    /// Like a kubelet, tries again if the node is full or not ready, as on a slow machine it may be.
    #[track_caller]
    pub fn add_pod(&self) -> Pod {
        let pod = Pod::new();
        let add = || Some(self.node.cni("ADD", &pod).run().json).filter(|result| result["code"].is_null());
        Pod { result: wait_some("the pod's ADD", add), ..pod }
    }

    pub fn register_without_pod_cidrs(&self, api: &ControlPlane) {
        api.create("/api/v1/nodes", &json!({"metadata": {"name": self.object.name}}));
        self.object.report_addresses(api);
    }

    /// berth's routes, of both families.
    pub fn routes(&self) -> String {
        self.node.sh("ip route show table all proto 98; ip -6 route show table all proto 98")
    }
}
