//! etcd and the API server, and on request the controller manager and the scheduler.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::api::Api;
use super::objects::BUSYBOX;
use super::pki::Pki;
use super::{CLUSTER_PATIENCE, Daemon, Host, POD_RANGES, kubernetes};
use crate::lab::{Family, Launch, Netns, Node, Run, wait_within};

const PROXY_PORT: u16 = 8001;
const ETCD: &str = "--data-dir /var/lib/etcd --unsafe-no-fsync --logger zap";
const SERVICE_RANGES: &str = "10.96.0.0/16,fd00:96::/112";
const AGENT_ACCOUNT: &str = "system:serviceaccount:kube-system:berth";
const CONTROLLER_ACCOUNT: &str = "system:serviceaccount:kube-system:berth-controller";

/// A request that an agent or the controller made, from the API server's audit log.
#[derive(Debug)]
pub struct Request {
    pub verb: String,
    /// Such as `pods`; empty for a request that is about no resource.
    pub resource: String,
    /// The path and the query, percent-encoded.
    pub uri: String,
    /// The address that it came from.
    pub source: String,
    /// The HTTP status.
    pub code: u64,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !["get", "list", "watch"].contains(&self.verb.as_str())
    }
}

pub struct ControlPlane {
    api: Api,
    /// `None` while it is stopped.
    pub api_server: Option<Daemon>,
    etcd: Option<Daemon>,
    daemons: Vec<Daemon>,
    pub host: Host,
    pub(super) pki: Pki,
}

impl ControlPlane {
    /// Starts etcd and the API server on `node`. Nothing acts on the objects that they hold.
    pub fn start(node: Node) -> Self {
        let control_plane = Self::spawn(node);
        control_plane.wait_ready();
        control_plane
    }

    pub(super) fn spawn(node: Node) -> Self {
        drop_pod_ranges(&node.outside);
        let host = Host::boot("control-plane", node);
        let address = host.ip(Family::V4).to_string();
        let pki = Pki::new(format!("https://{address}:6443"));
        pki.issue("apiserver", "/CN=kube-apiserver", &[address, "10.96.0.1".into()]);
        pki.issue("tokens", "/CN=service-account-tokens", &[]);
        let admin = pki.issue("admin", "/O=system:masters/CN=admin", &[]);
        let users = [AGENT_ACCOUNT, CONTROLLER_ACCOUNT];
        let audited = json!({"level": "Metadata", "users": users, "omitStages": ["RequestReceived"]});
        host.write(
            "/etc/audit.json",
            json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [audited]}).to_string(),
        );

        let etcd = Some(host.daemon(kubernetes("etcd"), ETCD));
        let proxy = format!("--kubeconfig {} proxy --port {PROXY_PORT}", admin.display());
        let daemons = vec![host.daemon(kubernetes("kubectl"), &proxy)];
        let api = Api::new(host.netns.clone(), admin, PROXY_PORT);
        let mut control_plane = Self { api, api_server: None, etcd, daemons, host, pki };
        control_plane.spawn_api_server();
        control_plane
    }

    fn spawn_api_server(&mut self) {
        let (pki, address) = (self.pki.folder().display(), self.host.ip(Family::V4));
        let arguments = format!(
            "--etcd-servers http://127.0.0.1:2379 --bind-address {address} --advertise-address {address}
             --tls-cert-file {pki}/apiserver.crt --tls-private-key-file {pki}/apiserver.key
             --client-ca-file {pki}/ca.crt --service-account-issuer https://kubernetes.default.svc
             --service-account-key-file {pki}/tokens.crt --service-account-signing-key-file {pki}/tokens.key
             --kubelet-client-certificate {pki}/admin.crt --kubelet-client-key {pki}/admin.key
             --kubelet-certificate-authority {pki}/ca.crt --kubelet-preferred-address-types InternalIP
             --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged
             --service-cluster-ip-range {SERVICE_RANGES} --feature-gates MutatingAdmissionPolicy=true
             --runtime-config admissionregistration.k8s.io/v1beta1=true
             --audit-policy-file /etc/audit.json --audit-log-path /var/log/audit.log"
        );
        self.api_server = Some(self.host.daemon(kubernetes("kube-apiserver"), &arguments));
    }

    fn wait_serving(&self) {
        wait_within(CLUSTER_PATIENCE, "the API server", || {
            let answers = |path| matches!(self.request("GET", path, "", &Value::Null), Ok((200, _)));
            ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"]
                .into_iter()
                .all(answers)
                .then_some(())
        });
    }

    pub(super) fn wait_ready(&self) {
        self.wait_serving();
        // Pods are refused until their account exists, and the controller manager may never run.
        self.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "default"}}));
    }

    /// Starts the API server again, killing it first if it runs. Every watch ends.
    pub fn restart_api_server(&mut self) {
        self.api_server = None;
        self.spawn_api_server();
        self.wait_serving();
    }

    /// Takes the snapshot that [`ControlPlane::restore_etcd`] goes back to.
    pub fn save_etcd(&self) {
        self.etcd_snapshot("save /var/lib/snapshot.db");
    }

    /// Restores etcd as its manual says, with the API server stopped meanwhile.
    pub fn restore_etcd(&mut self) {
        (self.api_server, self.etcd) = (None, None);
        fs::remove_dir_all(self.host.file("/var/lib/etcd")).expect("etcd has a folder");
        self.etcd_snapshot("restore /var/lib/snapshot.db --data-dir /var/lib/etcd");
        self.etcd = Some(self.host.daemon(kubernetes("etcd"), ETCD));
        self.restart_api_server();
    }

    fn etcd_snapshot(&self, arguments: &str) {
        let mut command = self.host.program(kubernetes("etcdctl"));
        command.arg("snapshot").args(arguments.split(' '));
        self.host.inside(|| command.run());
    }

    pub(super) fn start_controllers(&mut self) {
        let pki = self.pki.folder().display();
        let common = |name: &str| {
            let kubeconfig = self.pki.issue(name, &format!("/CN=system:{name}"), &[]);
            format!("--kubeconfig {} --leader-elect=false --secure-port 0", kubeconfig.display())
        };
        // The default rate limit makes the controllers take many seconds to get their accounts.
        let manager = format!(
            "{} --use-service-account-credentials --service-account-private-key-file {pki}/tokens.key
             --root-ca-file {pki}/ca.crt --flex-volume-plugin-dir /var/lib/flexvolume
             --kube-api-qps 200 --kube-api-burst 400 --node-monitor-period 1s",
            common("kube-controller-manager")
        );
        let scheduler = common("kube-scheduler");
        self.daemons.push(self.host.daemon(kubernetes("kube-controller-manager"), &manager));
        self.daemons.push(self.host.daemon(kubernetes("kube-scheduler"), &scheduler));
    }

    /// Prepares an agent on a lab node as the Node `name`, with the rights that `deploy/berth.yaml` grants.
    /// That manifest must have been applied.
    pub fn agent(&self, node: &Node, name: &str) -> Launch {
        let kubeconfig = self.agent_kubeconfig(name);
        node.agent().blocks(&[]).env("KUBECONFIG", &kubeconfig.to_string_lossy()).args(["--node-name", name])
    }

    /// With a token that names the node `name`, as a kubelet's would. Like that, it is bound to a Pod, which this
    /// makes, and so outlasts the Node.
    pub fn agent_kubeconfig(&self, name: &str) -> PathBuf {
        let (pods, pod) = ("/api/v1/namespaces/kube-system/pods", format!("berth-{name}"));
        if self.get(&format!("{pods}/{pod}")).is_null() {
            let containers = json!([{"name": "agent", "image": BUSYBOX}]);
            let spec =
                json!({"nodeName": name, "hostNetwork": true, "serviceAccountName": "berth", "containers": containers});
            self.create(pods, &json!({"metadata": {"name": pod}, "spec": spec}));
        }
        self.kubeconfig("berth", &json!({"apiVersion": "v1", "kind": "Pod", "name": pod}))
    }

    /// With a token of an account in kube-system that names no node.
    pub fn account_kubeconfig(&self, account: &str) -> PathBuf {
        self.kubeconfig(account, &Value::Null)
    }

    fn kubeconfig(&self, account: &str, bound_to: &Value) -> PathBuf {
        let request = json!({"spec": {"expirationSeconds": 86400, "boundObjectRef": bound_to}});
        let granted = self.create(&format!("/api/v1/namespaces/kube-system/serviceaccounts/{account}/token"), &request);
        self.pki.kubeconfig(&format!("{account}-{}", fastrand::u32(..)), json!({"token": granted["status"]["token"]}))
    }

    /// The API as the user of `kubeconfig`.
    pub fn acting_as(&mut self, kubeconfig: PathBuf) -> Api {
        let port = PROXY_PORT + u16::try_from(self.daemons.len()).expect("a few daemons");
        let proxy = format!("--kubeconfig {} proxy --port {port}", kubeconfig.display());
        self.daemons.push(self.host.daemon(kubernetes("kubectl"), &proxy));
        let api = Api::new(self.host.netns.clone(), kubeconfig, port);
        wait_within(CLUSTER_PATIENCE, "the proxy", || api.request("GET", "/version", "", &Value::Null).ok());
        api
    }

    /// Every request so far by the agents' service account, oldest first.
    pub fn agent_requests(&self) -> Vec<Request> {
        self.requests(AGENT_ACCOUNT)
    }

    /// The same for the controller's.
    pub fn controller_requests(&self) -> Vec<Request> {
        self.requests(CONTROLLER_ACCOUNT)
    }

    fn requests(&self, account: &str) -> Vec<Request> {
        let log = fs::read_to_string(self.host.file("/var/log/audit.log")).unwrap_or_default();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let entries = entries.filter(|entry| entry["user"]["username"] == account);
        // A watch is logged when it starts and again when it ends.
        let once = entries.filter(|entry| (entry["verb"] == "watch") == (entry["stage"] == "ResponseStarted"));
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        once.map(|entry| Request {
            verb: text(&entry["verb"]),
            resource: text(&entry["objectRef"]["resource"]),
            uri: text(&entry["requestURI"]),
            source: text(&entry["sourceIPs"][0]),
            code: entry["responseStatus"]["code"].as_u64().unwrap_or_default(),
        })
        .collect()
    }
}

impl Deref for ControlPlane {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

/// Like a real network, the router must not make up for routes that nodes lack.
pub(super) fn drop_pod_ranges(router: &Netns) {
    let [v4, v6] = POD_RANGES;
    router.sh(&format!("ip rule add iif lan to {v4} blackhole; ip -6 rule add iif lan to {v6} blackhole"));
}
