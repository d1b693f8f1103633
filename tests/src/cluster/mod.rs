//! Real Kubernetes clusters on the lab's nodes, with no link to the machine's network.
//!
//! A [`Cluster`] runs etcd, the API server, the controller manager and the scheduler on one host, and
//! a kubelet, containerd and kube-proxy on each worker. A [`Rig`] has no kubelets, so it starts
//! sooner, and suits made-up objects and agents started by the lab. A [`Kubeadm`] cluster is made by kubeadm itself.
//! All end on drop, or with this process.
//!
//! ```no_run
//! use berth_tests::cluster::{Cluster, Proxy, pod_on};
//! use berth_tests::lab::{Echo, Family, Protocol, source_seen};
//!
//! let cluster = Cluster::start(&[Proxy::Nftables]);
//! cluster.install_berth();
//! let pod = cluster.run_pod(&pod_on("client", &cluster.workers[0].name));
//! let server = Echo::start(cluster.outside(), Family::V4.exempt());
//! assert_eq!(source_seen(&pod, Protocol::Tcp, server.address).unwrap().ip(), pod.ip(Family::V4));
//! ```

mod api;
mod cgroup;
mod control_plane;
mod egress;
mod fixed;
mod host;
mod kernel_writes;
mod kubeadm;
mod objects;
mod pki;
mod pod;
mod rig;
mod worker;

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

pub use api::{Api, items};
pub use control_plane::{ControlPlane, Request};
pub use egress::{EGRESS_POLICIES, Gateways, policy_path};
pub use fixed::{claim_path, claiming, partition, wait_cut_off};
pub use host::{Daemon, Host};
pub use kernel_writes::KernelWrites;
pub use kubeadm::Kubeadm;
pub use objects::{MASQUERADE_CONFIG, MadeUpNode, node_path, pod_on, pod_path};
pub use pod::Pod;
pub use rig::{Member, Rig};
pub use worker::{Proxy, Worker};

use crate::lab::{Netns, Node, binary, condition};

/// How long a cluster may take over anything. Kubernetes backs off, and starts slowly under load.
pub const CLUSTER_PATIENCE: Duration = Duration::from_secs(180);
/// The ranges that hold every node's blocks.
pub const POD_RANGES: [&str; 2] = ["10.244.0.0/16", "fd00:244::/32"];

/// A dual-stack cluster with no network plugin, so its nodes are not ready yet.
pub struct Cluster {
    pub workers: Vec<Worker>,
    pub control_plane: ControlPlane,
}

/// A cluster with a running pod on each of its `N` workers.
pub struct ClusterWithPods<const N: usize = 2> {
    pub pods: [Pod; N],
    pub cluster: Cluster,
}

impl Cluster {
    /// Starts a worker for each entry of `proxies`, three at most, named `node1` and up.
    pub fn start(proxies: &[Proxy]) -> Self {
        Self::boot(proxies, true)
    }

    /// [`Cluster::start`] with Nodes that have no podCIDRs.
    pub fn start_without_pod_cidrs(proxies: &[Proxy]) -> Self {
        Self::boot(proxies, false)
    }

    fn boot(proxies: &[Proxy], has_pod_cidrs: bool) -> Self {
        let [nodes @ .., last] = Node::several::<4>();
        assert!(proxies.len() <= nodes.len(), "at most {} workers", nodes.len());
        let mut control_plane = ControlPlane::spawn(last);
        let mut workers: Vec<_> =
            (1..).zip(nodes).zip(proxies).map(|((n, node), _)| Worker::boot(format!("node{n}"), node)).collect();
        control_plane.wait_ready();
        control_plane.start_controllers();
        for (worker, proxy) in workers.iter_mut().zip(proxies) {
            worker.join(&control_plane, *proxy, has_pod_cidrs);
        }
        for worker in &workers {
            control_plane.wait("the kubelet to report", &node_path(&worker.name), |node| {
                !condition(&node["status"], "Ready").0.is_empty()
            });
        }
        Self { workers, control_plane }
    }

    /// The nodes' router. It holds the lab's exempt and masqueraded addresses.
    pub fn outside(&self) -> &Netns {
        &self.control_plane.host.outside
    }

    /// Gives every worker the shipped image.
    pub fn load_berth_image(&self) {
        self.workers.iter().for_each(|worker| worker.load_image(&binary("berth-image.tar")));
    }

    /// Applies `deploy/berth.yaml` as it is shipped, and waits until every node is ready.
    #[track_caller]
    pub fn install_berth(&self) {
        self.load_berth_image();
        self.apply_file(&manifest("berth.yaml"));
        self.wait_rollout("berth");
        self.wait_nodes_ready();
    }

    #[track_caller]
    pub fn wait_nodes_ready(&self) {
        for worker in &self.workers {
            self.wait("the node to be ready", &node_path(&worker.name), |node| {
                condition(&node["status"], "Ready").0 == "True" && node["spec"]["taints"].is_null()
            });
        }
    }

    /// Waits until a DaemonSet in kube-system runs its current template, available, on every worker.
    #[track_caller]
    pub fn wait_rollout(&self, name: &str) {
        let path = format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}");
        self.wait("the DaemonSet to roll out", &path, |set| {
            let counts = ["updatedNumberScheduled", "numberAvailable"].map(|key| &set["status"][key]);
            set["status"]["observedGeneration"] == set["metadata"]["generation"]
                && counts.iter().all(|count| **count == self.workers.len())
        });
    }
}

impl Deref for Cluster {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.control_plane
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if thread::panicking() {
            self.workers.iter().for_each(Worker::print_pod_logs);
        }
    }
}

/// The path of a file in `deploy/`.
pub fn manifest(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(name)
}

/// The path of etcd or a Kubernetes program.
#[track_caller]
pub fn kubernetes(program: &str) -> PathBuf {
    let folder = std::env::var_os("BERTH_KUBERNETES_DIR");
    Path::new(&folder.expect("BERTH_KUBERNETES_DIR is set, as `cargo xtask test cluster` does")).join(program)
}
