//! An IPv4 cluster that real kubeadm makes, from images that are packed here. The harness plays systemd alone.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use berth_image::Image;
use serde_json::{Value, json};

use super::control_plane::drop_pod_ranges;
use super::objects::BUSYBOX;
use super::worker::kubelet_config;
use super::{Api, CLUSTER_PATIENCE, Daemon, POD_RANGES, Worker, kubernetes};
use crate::lab::{Family, Node, Run, wait_within};

const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";
const REPOSITORY: &str = "berth.test";
const TOKEN: &str = "abcdef.0123456789abcdef";
const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const CONFIG: &str = "/etc/kubeadm.yaml";
const PROXY_PORT: u16 = 8001;
/// These checks are about the machine, which the tests do not choose.
const IGNORED_CHECKS: [&str; 4] = ["Mem", "NumCPU", "Swap", "SystemVerification"];
/// Takes the place of `systemctl`, and notes when kubeadm asks for the kubelet.
const SYSTEMCTL: &str = "#!/bin/sh\n[ \"$1\" != restart ] || : > /run/kubelet.wanted\n";
/// What the unit file in Kubernetes' packages gives the kubelet, beside the flags that kubeadm writes.
const KUBELET_FLAGS: &str = "--bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf
    --kubeconfig /etc/kubernetes/kubelet.conf --config /var/lib/kubelet/config.yaml";

/// It has no network plugin, and no CoreDNS for want of an image.
pub struct Kubeadm {
    api: Api,
    _proxy: Daemon,
    /// `node1` and up. The first has the control plane, and the others are ready to [join](Kubeadm::join).
    pub nodes: Vec<Worker>,
}

impl Kubeadm {
    /// Prepares `N` nodes, and runs `kubeadm init` on the first.
    pub fn init<const N: usize>() -> Self {
        let machines = Node::several::<N>();
        drop_pod_ranges(&machines[0].outside);
        let nodes: Vec<_> = (1..).zip(machines).map(|(n, node)| Worker::boot(format!("node{n}"), node)).collect();
        nodes.iter().for_each(install_packages);
        let first = &nodes[0];
        first.write(CONFIG, init_config());
        // This etcd may be older than the one that kubeadm expects, and lack its /livez and /readyz.
        let probe = json!({"httpGet": {"path": "/health"}});
        let etcd = json!({"name": "etcd", "startupProbe": probe, "livenessProbe": probe, "readinessProbe": probe});
        first.write("/etc/kubeadm-patches/etcd.json", json!({"spec": {"containers": [etcd]}}).to_string());
        load_images(&nodes);
        run_with_kubelet(first, "init");

        let kubeconfig = first.dir.join("admin.conf");
        fs::copy(first.file(ADMIN_CONF), &kubeconfig).expect("kubeadm wrote a kubeconfig");
        let proxy =
            first.daemon(kubernetes("kubectl"), &format!("--kubeconfig {ADMIN_CONF} proxy --port {PROXY_PORT}"));
        let cluster = Self { api: Api::new(first.netns.clone(), kubeconfig, PROXY_PORT), _proxy: proxy, nodes };
        // Pods need the account. A join needs the signature, and would look for it only every five seconds.
        wait_within(CLUSTER_PATIENCE, "the controller manager's first work", || {
            let get = |path| cluster.request("GET", path, "", &Value::Null).ok().filter(|(code, _)| *code == 200);
            get("/api/v1/namespaces/default/serviceaccounts/default")?;
            let (_, info) = get("/api/v1/namespaces/kube-public/configmaps/cluster-info")?;
            info["data"].to_string().contains("jws-kubeconfig").then_some(())
        });
        cluster
    }

    /// Runs `kubeadm join` on a node, with these flags for its kubelet.
    pub fn join(&self, node: &Worker, kubelet_flags: &[(&str, &str)]) {
        let endpoint = format!("{}:6443", self.nodes[0].ip(Family::V4));
        let token = json!({"token": TOKEN, "apiServerEndpoint": endpoint, "unsafeSkipCAVerification": true});
        let config = json!({
            "apiVersion": API_VERSION,
            "kind": "JoinConfiguration",
            "discovery": {"bootstrapToken": token},
            "nodeRegistration": {"ignorePreflightErrors": IGNORED_CHECKS, "kubeletExtraArgs": flags(kubelet_flags)},
        });
        node.write(CONFIG, config.to_string());
        run_with_kubelet(node, "join");
    }

    /// Runs a shell command on a node, in `folder`, and returns its output. `kubectl` works on the first node.
    #[track_caller]
    pub fn shell(&self, node: &Worker, folder: &Path, line: &str) -> String {
        let mut command = shell(node, &format!("cd \"$FOLDER\"; {line}"));
        command.env("FOLDER", folder).env("KUBECONFIG", ADMIN_CONF);
        node.inside(|| command.run())
    }
}

impl Deref for Kubeadm {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Kubeadm {
    fn drop(&mut self) {
        if thread::panicking() {
            self.nodes.iter().for_each(Worker::print_pod_logs);
        }
    }
}

fn shell(node: &Worker, script: &str) -> Command {
    let mut command = node.program("sh");
    command.args(["-ec", &format!("PATH=/opt/bin:$PATH; {script}")]);
    command
}

fn flags(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

/// Does what Kubernetes' packages and its install guide do to a node.
fn install_packages(node: &Worker) {
    node.write("/opt/bin/systemctl", SYSTEMCTL);
    fs::set_permissions(node.file("/opt/bin/systemctl"), fs::Permissions::from_mode(0o755)).expect("it is ours");
    for program in ["kubeadm", "kubectl", "kubelet"] {
        symlink(kubernetes(program), node.file(&format!("/opt/bin/{program}"))).expect("the host's /opt is writable");
    }
    // The machine may be a node itself.
    _ = fs::remove_dir_all(node.file("/etc/kubernetes"));
    node.provide_modules_folder();
    node.set_sysctl("ipv4/ip_forward", "1");
}

fn init_config() -> String {
    let version = Command::new(kubernetes("kubeadm")).args(["version", "-o", "short"]).run();
    let etcd = Command::new(kubernetes("etcd")).arg("--version").run();
    let etcd_version = etcd.split_whitespace().nth(2).expect("etcd prints its version first");
    let init = json!({
        "apiVersion": API_VERSION,
        "kind": "InitConfiguration",
        "bootstrapTokens": [{"token": TOKEN}],
        "nodeRegistration": {"ignorePreflightErrors": IGNORED_CHECKS},
        "patches": {"directory": "/etc/kubeadm-patches"},
        "skipPhases": ["addon/coredns"],
    });
    // A leader that a loaded machine keeps from renewing its lease would exit.
    let alone = ("leader-elect", "false");
    let manager =
        [alone, ("flex-volume-plugin-dir", "/var/lib/flexvolume"), ("kube-api-qps", "200"), ("kube-api-burst", "400")];
    let cluster = json!({
        "apiVersion": API_VERSION,
        "kind": "ClusterConfiguration",
        "kubernetesVersion": version.trim(),
        "imageRepository": REPOSITORY,
        "networking": {"podSubnet": POD_RANGES[0]},
        // RSA keys take seconds to make.
        "encryptionAlgorithm": "ECDSA-P256",
        "etcd": {"local": {"imageTag": etcd_version, "extraArgs": flags(&[("unsafe-no-fsync", "true")])}},
        "controllerManager": {"extraArgs": flags(&manager)},
        "scheduler": {"extraArgs": flags(&[alone])},
    });
    let proxy = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "nftables",
        // The size of the conntrack table is the machine's, and stays.
        "conntrack": {"maxPerCore": 0},
        "oomScoreAdj": 0,
    });
    let mut kubelet = kubelet_config();
    // Else kubeadm names systemd-resolved's file, since the stand-in for systemctl denies nothing.
    kubelet["resolvConf"] = "/etc/resolv.conf".into();
    [init, cluster, proxy, kubelet].map(|document| document.to_string()).join("\n---\n")
}

/// Gives each node the images that kubeadm would pull there.
fn load_images(nodes: &[Worker]) {
    let mut list = shell(&nodes[0], &format!("kubeadm config images list --config {CONFIG}"));
    for image in nodes[0].inside(|| list.run()).lines() {
        let name = image.rsplit('/').next().and_then(|tagged| tagged.split(':').next()).expect("an image's name");
        match name {
            "coredns" => {}
            "pause" => nodes.iter().for_each(|node| {
                let mut tag = shell(node, &format!("ctr --namespace k8s.io images tag {BUSYBOX} {image}"));
                node.inside(|| tag.run());
            }),
            _ => {
                let archive = pack(image, name, &nodes[0].dir);
                let users = if name == "kube-proxy" { nodes } else { &nodes[..1] };
                users.iter().for_each(|node| node.load_image(&archive));
            }
        }
    }
}

fn pack(name: &str, program: &str, folder: &Path) -> PathBuf {
    let (mut image, archive) = (Image::new(name, &[]), folder.join("image.tar"));
    image.program(&format!("/usr/bin/{program}"), &kubernetes(program)).expect("the program is installed");
    // conda-forge's builds need the dynamic loader, though ldd does not say so. `env` brings it along.
    image.program("/usr/bin/env", Path::new("/usr/bin/env")).expect("coreutils is installed");
    if program == "kube-proxy" {
        image.link("/usr/local/bin/kube-proxy", "/usr/bin/kube-proxy");
        image.program("/usr/sbin/nft", Path::new("/usr/sbin/nft")).expect("nftables is installed");
    }
    image.write(&archive).expect("the node's folder is writable");
    archive
}

/// Runs `kubeadm init` or `kubeadm join` to its end, and starts the kubelet when it asks.
fn run_with_kubelet(node: &Worker, verb: &str) {
    let mut command = shell(node, &format!("kubeadm {verb} --config {CONFIG}"));
    thread::scope(|scope| {
        let kubeadm = scope.spawn(|| node.inside(|| command.attempt(b"")));
        let is_wanted = || node.file("/run/kubelet.wanted").exists();
        wait_within(CLUSTER_PATIENCE, "kubeadm to ask for the kubelet", || {
            (is_wanted() || kubeadm.is_finished()).then_some(())
        });
        if is_wanted() {
            let file = fs::read_to_string(node.file("/var/lib/kubelet/kubeadm-flags.env")).expect("kubeadm wrote it");
            node.start_kubelet(format!("{KUBELET_FLAGS} {}", file.split('"').nth(1).unwrap_or_default()));
        }
        let output = kubeadm.join().expect("kubeadm can be run");
        if !output.status.success() {
            node.print_pod_logs();
            let [said, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
            panic!("kubeadm {verb} failed on {}:\n{said}\n{errors}", node.name);
        }
    });
}
