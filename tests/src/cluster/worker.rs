//! A node with containerd, a kubelet and kube-proxy.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use berth_image::Image;
use serde_json::{Value, json};

use super::host::print_tail;
use super::objects::BUSYBOX;
use super::{CLUSTER_PATIENCE, ControlPlane, Daemon, Host, POD_RANGES, kubernetes};
use crate::lab::{Family, Node, Run, Status, http, wait_for, wait_within};

/// kube-proxy's mode.
#[derive(Clone, Copy, Debug)]
pub enum Proxy {
    Iptables,
    Nftables,
}

pub struct Worker {
    pub name: String,
    daemons: Vec<Daemon>,
    /// With its arguments.
    kubelet: Mutex<Option<(Daemon, String)>>,
    pub host: Host,
}

impl Worker {
    /// Starts the runtime, with Debian's plugins in place and no network configured.
    pub(super) fn boot(name: String, node: Node) -> Self {
        let host = Host::boot(&name, node);
        fs::create_dir_all(host.file("/opt/cni/bin")).expect("the host's /opt is writable");
        for plugin in ["bandwidth", "host-local", "loopback", "portmap", "ptp"] {
            let copied = fs::copy(format!("/usr/lib/cni/{plugin}"), host.file(&format!("/opt/cni/bin/{plugin}")));
            copied.expect("containernetworking-plugins is installed");
        }
        let config = format!(
            r#"version = 2
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{BUSYBOX}"
            restrict_oom_score_adj = true # lowering it takes CAP_SYS_RESOURCE, which sandboxes may lack
            disable_apparmor = true # profiles would be loaded into the machine's kernel
            [plugins."io.containerd.grpc.v1.cri".cni]
            bin_dir = "/opt/cni/bin"
            conf_dir = "/etc/cni/net.d"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            privileged_without_host_devices = true"#
        );
        host.write("/etc/containerd.toml", config);
        let daemons = vec![host.daemon("containerd", "--config /etc/containerd.toml")];
        let worker = Self { name, daemons, kubelet: Mutex::default(), host };
        wait_for("containerd", || worker.file("/run/containerd/containerd.sock").exists());
        worker.load_image(&busybox_image(&worker.dir));
        worker
    }

    pub(super) fn join(&mut self, control_plane: &ControlPlane, proxy: Proxy, has_pod_cidrs: bool) {
        let (name, pki) = (&self.name, &control_plane.pki);
        // The blocks that the lab's router expects, where a controller would hand them out in any order.
        let blocks = has_pod_cidrs.then(|| Family::BOTH.map(|family| self.block(family).to_string()));
        control_plane.create("/api/v1/nodes", &json!({"metadata": {"name": name}, "spec": {"podCIDRs": blocks}}));

        let addresses = Family::BOTH.map(|family| self.ip(family).to_string());
        let kubeconfig = pki.issue(name, &format!("/O=system:nodes/CN=system:node:{name}"), &addresses);
        let mut config = kubelet_config();
        config["authentication"] = json!({"x509": {"clientCAFile": pki.folder().join("ca.crt")}});
        config["tlsCertFile"] = json!(kubeconfig.with_extension("crt"));
        config["tlsPrivateKeyFile"] = json!(kubeconfig.with_extension("key"));
        self.write("/etc/kubelet.json", config.to_string());
        let kubelet = format!(
            "--config /etc/kubelet.json --kubeconfig {} --node-ip {}",
            kubeconfig.display(),
            addresses.join(",")
        );
        // The size of the conntrack table is the machine's, and stays.
        let kube_proxy = format!(
            "--kubeconfig {} --proxy-mode {} --cluster-cidr {} --conntrack-max-per-core 0 --oom-score-adj 0",
            pki.issue(&format!("{name}-proxy"), "/CN=system:kube-proxy", &[]).display(),
            format!("{proxy:?}").to_lowercase(),
            POD_RANGES.join(",")
        );
        self.start_kubelet(kubelet);
        self.daemons.push(self.host.daemon(kubernetes("kube-proxy"), &kube_proxy));
    }

    pub(super) fn start_kubelet(&self, arguments: String) {
        let daemon = self.host.daemon(kubernetes("kubelet"), &arguments);
        *self.kubelet.lock().unwrap_or_else(PoisonError::into_inner) = Some((daemon, arguments));
    }

    /// Kills the kubelet and starts it again. Its pods keep running.
    pub fn restart_kubelet(&self) {
        let mut kubelet = self.kubelet.lock().unwrap_or_else(PoisonError::into_inner);
        let (daemon, arguments) = kubelet.take().expect("the worker has joined");
        drop(daemon);
        *kubelet = Some((self.host.daemon(kubernetes("kubelet"), &arguments), arguments));
    }

    /// Imports an OCI archive.
    #[track_caller]
    pub fn load_image(&self, archive: &Path) {
        fs::copy(archive, self.file("/var/lib/import.tar")).expect("the image can be copied");
        let mut import = self.program("ctr");
        import.args(["--namespace", "k8s.io", "images", "import", "/var/lib/import.tar"]);
        self.inside(|| import.run());
    }

    /// Networks this node's pods with Debian's ptp and host-local. It adds no route to other nodes.
    pub fn install_ptp(&self) {
        self.set_sysctl("ipv4/ip_forward", "1");
        self.set_sysctl("ipv6/conf/all/forwarding", "1");
        let ranges = Family::BOTH.map(|family| json!([{"subnet": self.block(family).to_string()}]));
        let ipam = json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
        let list = json!({"cniVersion": "1.0.0", "name": "ptp", "plugins": [{"type": "ptp", "ipam": ipam}]});
        self.write("/etc/cni/net.d/50-ptp.conflist", list.to_string());
    }

    /// Waits until this node's agent shows a status that satisfies `wanted`, and returns it.
    #[track_caller]
    pub fn wait_status(&self, what: &str, wanted: impl Fn(&Status) -> bool) -> Status {
        wait_within(CLUSTER_PATIENCE, &format!("{what} on {}", self.name), || {
            let (_, body) = http(&self.netns, 9742, "GET", "/status", None).ok()?;
            Some(Status(serde_json::from_str::<Value>(&body).ok()?)).filter(&wanted)
        })
    }

    pub(super) fn print_pod_logs(&self) {
        let children = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let logs = children(self.dir.join("var/log/pods")).flat_map(children).flat_map(children);
        logs.filter(|log| log.metadata().is_ok_and(|file| file.len() > 0)).for_each(|log| print_tail(&log, 40));
    }
}

impl Deref for Worker {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// What a kubelet needs in order to run on a [`Host`], and to answer soon.
pub(super) fn kubelet_config() -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "failSwapOn": false,
        "oomScoreAdj": 0,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        // Naming one signal drops those for the disk, which is the machine's and may be nearly full.
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        // By default readiness takes ten seconds to show, and a ConfigMap volume a minute.
        "nodeStatusUpdateFrequency": "2s",
        "nodeStatusReportFrequency": "5m",
        "syncFrequency": "3s",
    })
}

/// Serves as sandbox and as workload. It idles, and ends at once on SIGTERM, which a process 1 must ask for.
fn busybox_image(folder: &Path) -> PathBuf {
    let mut image = Image::new(BUSYBOX, &["sh", "-c", "trap exit TERM; sleep 86400 & wait"]);
    image.program("/usr/bin/busybox", Path::new("/bin/busybox")).expect("busybox is installed");
    for applet in std::process::Command::new("/bin/busybox").arg("--list").run().lines().filter(|a| *a != "busybox") {
        image.link(&format!("/usr/bin/{applet}"), "busybox");
    }
    let archive = folder.join("busybox.tar");
    image.write(&archive).expect("the node's folder is writable");
    archive
}
