//! A namespace with pods and policies, and checks of who reaches whom.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::time::Duration;

use berth_dataplane::drops::read_denied;
use berth_proto::network_policy::Direction;
use berth_tests::cluster::{Member, Rig, pod_on};
use berth_tests::lab::{Call, Connection, Echo, Family, Netns, Pod, Protocol, wait_for};
use serde_json::{Value, json};

pub const PORT: u16 = 8080;

/// A Kubernetes namespace. Its policies go when it is dropped.
pub struct Team<'a> {
    pub rig: &'a Rig<2>,
    pub name: &'static str,
}

/// A pod with the label `app`. It serves at [`PORT`] from before its ADD.
pub struct App<'a> {
    pub sandbox: Pod,
    pub member: &'a Member,
    pub path: String,
    pub add: Call,
    pub server: Echo,
}

pub fn app(name: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"app": name}}})
}

impl<'a> Team<'a> {
    pub fn new(rig: &'a Rig<2>, name: &'static str) -> Self {
        rig.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        rig.create(&format!("/api/v1/namespaces/{name}/serviceaccounts"), &json!({"metadata": {"name": "default"}}));
        Self { rig, name }
    }

    pub fn pods(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.name)
    }

    fn policies(&self) -> String {
        format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.name)
    }

    /// Creates or replaces a policy for the pods with this `app`.
    pub fn policy(&self, selected: &str, mut spec: Value) {
        spec["podSelector"] = app(selected)["podSelector"].take();
        let object = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": selected}, "spec": spec});
        let path = format!("{}/{selected}?fieldManager=test&force=true", self.policies());
        let (code, answer) = self.rig.request("PATCH", &path, "apply-patch+yaml", &object).unwrap();
        assert!(code < 300, "{answer}");
    }

    /// Lets only `client` reach `server`, and waits until both nodes have the policy.
    pub fn admit(&self, server: &str, client: &str) {
        self.policy(server, json!({"ingress": [{"from": [app(client)]}]}));
        self.wait_known();
    }

    /// Until both agents enforce as many policies as there are.
    pub fn wait_known(&self) {
        let all = self.rig.get("/apis/networking.k8s.io/v1/networkpolicies")["items"].as_array().unwrap().len();
        for member in &self.rig.nodes {
            member.agent().wait_status("the agent to have the policies", |status| {
                status["networkPolicy"]["policies"] == all && status.condition("NetworkPolicy").0 == "True"
            });
        }
    }

    /// A Pod object that is bound to a node, for [`Team::prepare`].
    pub fn object(&self, node: usize, name: &str, label: &str) -> Value {
        let mut object = pod_on(name, &self.rig.nodes[node].object.name);
        object["spec"]["nodeName"] = self.rig.nodes[node].object.name.as_str().into();
        object["metadata"]["labels"] = json!({"app": label});
        object
    }

    /// Prepares the ADD of a pod whose object need not exist.
    pub fn sandbox(&self, node: usize, name: &str, uid: &str) -> App<'a> {
        let (sandbox, member) = (Pod { name: name.into(), ..Pod::new() }, &self.rig.nodes[node]);
        let arguments = format!("K8S_POD_NAMESPACE={};K8S_POD_NAME={name};K8S_POD_UID={uid}", self.name);
        let add = member.node.cni("ADD", &sandbox).env("CNI_ARGS", &arguments).annotation("a", "b");
        let server = Echo::start_on(&sandbox, SocketAddr::new(Family::V6.unspecified(), PORT));
        App { sandbox, member, path: format!("{}/{name}", self.pods()), add, server }
    }

    pub fn prepare(&self, node: usize, object: &Value) -> App<'a> {
        let metadata = &self.rig.create(&self.pods(), object)["metadata"];
        self.sandbox(node, metadata["name"].as_str().unwrap(), metadata["uid"].as_str().unwrap())
    }

    /// Starts a pod whose `app` is its name, up to any hyphen.
    pub fn start(&self, node: usize, name: &str) -> App<'a> {
        self.prepare(node, &self.object(node, name, name.split('-').next().unwrap())).started(|add| add)
    }

    pub fn relabel(&self, pod: &App, label: &str) {
        self.rig.merge(&pod.path, &json!({"metadata": {"labels": {"app": label}}}));
    }

    fn denied(&self) -> u64 {
        let of =
            |member: &Member, direction| member.node.enter(|| read_denied(direction)).unwrap().map_or(0, |it| it.1);
        self.rig.nodes.iter().flat_map(|member| Direction::BOTH.map(|direction| of(member, direction))).sum()
    }

    /// Whether a node has counted a denial, and the client has heard nothing at all.
    fn is_denied(&self, client: &Netns, protocol: Protocol, server: SocketAddr) -> bool {
        let before = self.denied();
        let outcome = Connection::over(protocol.socket(client, server).unwrap(), server, Duration::from_millis(30));
        let is_silence = |error: std::io::Error| {
            [std::io::ErrorKind::TimedOut, std::io::ErrorKind::WouldBlock].contains(&error.kind())
        };
        outcome.is_err_and(is_silence) && self.denied() > before
    }

    #[track_caller]
    pub fn wait_denied_at(&self, client: &Netns, server: SocketAddr) {
        for protocol in Protocol::BOTH {
            wait_for(&format!("{protocol:?} to {server} to be dropped"), || self.is_denied(client, protocol, server));
        }
    }

    #[track_caller]
    pub fn wait_denied(&self, client: &Netns, server: &App) {
        server.addresses().into_iter().for_each(|address| self.wait_denied_at(client, address));
    }

    /// Not one packet may get through.
    #[track_caller]
    pub fn assert_denied(&self, client: &Netns, server: &App) {
        let before = server.server.sources();
        self.wait_denied(client, server);
        assert_eq!(server.server.sources(), before, "a packet got through");
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        _ = self.rig.request("DELETE", &self.policies(), "", &Value::Null);
    }
}

impl App<'_> {
    #[track_caller]
    pub fn started(mut self, adjust: impl FnOnce(Call) -> Call) -> Self {
        self.sandbox.result = adjust(self.add.clone()).run().ok();
        self
    }

    pub fn addresses(&self) -> [SocketAddr; 2] {
        Family::BOTH.map(|family| SocketAddr::new(self.ip(family), PORT))
    }

    pub fn stop(&self) {
        self.member.node.del_pod(self);
    }

    pub fn attachment(&self) -> Value {
        self.member.agent().status().attachment(self).clone()
    }
}

impl Deref for App<'_> {
    type Target = Pod;

    fn deref(&self) -> &Pod {
        &self.sandbox
    }
}

/// Has the ADD ask for these addresses.
pub fn at(addresses: &[IpAddr]) -> impl FnOnce(Call) -> Call {
    move |add| add.runtime_config("ips", json!(addresses))
}

#[track_caller]
pub fn wait_allowed_at(client: &Netns, server: SocketAddr) {
    for protocol in [Protocol::Udp, Protocol::Tcp] {
        wait_for(&format!("{protocol:?} to reach {server}"), || {
            Connection::over(protocol.socket(client, server).unwrap(), server, Duration::from_millis(200)).is_ok()
        });
    }
}

#[track_caller]
pub fn wait_allowed(client: &Netns, server: &App) {
    server.addresses().into_iter().for_each(|address| wait_allowed_at(client, address));
}

/// UDP sends one datagram, so the very first packet must get through.
#[track_caller]
pub fn assert_allowed(client: &Netns, server: &App) {
    for (address, protocol) in server.addresses().into_iter().flat_map(|it| [(it, Protocol::Udp), (it, Protocol::Tcp)])
    {
        Connection::open(client, protocol, address).unwrap();
    }
}

pub fn has_policy_rules(member: &Member) -> bool {
    member.node.nft("list table inet berth").contains("policy_")
}
