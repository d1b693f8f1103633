//! berth's ways to the API server where a proxy is set. The real kubectl must take the same ones.

use std::ffi::OsStr;
use std::fs;
use std::net::SocketAddr;
use std::process::{Command, Output};

use berth_tests::cluster::{ControlPlane, MadeUpNode, Rig};
use berth_tests::lab::{Family, Run, binary};
use serde_json::{Value, json};

use crate::proxy_server::ProxyServer;
use crate::support::bound;

const NAME: &str = "api.berth.test";
const KUBECONFIG: &str = "/run/proxied.conf";

/// The kubeconfig's `server` and `proxy-url`, the environment, and the request that the proxy should get, if any.
/// `{ip}` is the API server's address, `{name}` its name, and `{proxy}` the proxy's address.
const CASES: [(&str, &str, &str, &str); 26] = [
    ("https://{ip}:6443", "", "HTTPS_PROXY=http://{proxy}", "http {ip}:6443"),
    ("https://{ip}:6443", "", "HTTPS_PROXY= https_proxy={proxy}/", "http {ip}:6443"),
    ("https://{ip}:6443", "", "HTTP_PROXY={proxy} ALL_PROXY={proxy}", ""),
    ("https://{ip}:6443", "", "HTTPS_PROXY=http://me:p%40ss@{proxy}", "http {ip}:6443 Basic bWU6cEBzcw=="),
    ("https://{ip}:6443", "", "HTTPS_PROXY=http://me:p@ss@{proxy}", "http {ip}:6443 Basic bWU6cEBzcw=="),
    ("https://{ip}:6443", "", "HTTPS_PROXY=socks5://{proxy}", "socks5 {ip}:6443"),
    ("https://{name}:6443", "", "HTTPS_PROXY=socks5://me:p%40ss@{proxy}", "socks5 {name}:6443 me:p@ss"),
    ("https://{ip}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=other,{ip},", ""),
    ("https://{ip}:6443", "", "HTTPS_PROXY={proxy} no_proxy={ip}/24", ""),
    ("https://{ip}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY={ip}:6443", ""),
    ("https://{ip}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY={ip}:443,10.0.0.0/8,,", "http {ip}:6443"),
    ("https://{ip}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=other,*", ""),
    ("https://{ip}:6443", "", "HTTPS_PROXY=http://[bad NO_PROXY={ip}", ""),
    ("https://{name}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY={name}", ""),
    ("https://{name}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=Berth.Test", ""),
    ("https://{name}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=.berth.test", ""),
    ("https://{name}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=*.berth.test:6443", ""),
    ("https://{name}:6443", "", "HTTPS_PROXY={proxy} NO_PROXY=.{name},th.test,{name}:443,{ip}", "http {name}:6443"),
    // The harness's `kubectl proxy`.
    ("http://127.0.0.1:8001", "", "HTTPS_PROXY={proxy} HTTP_PROXY={proxy}", ""),
    ("http://localhost:8001", "", "HTTPS_PROXY={proxy} HTTP_PROXY={proxy}", ""),
    ("https://{ip}:6443", "http://{proxy}", "", "http {ip}:6443"),
    ("https://{ip}:6443", "http://{proxy}", "NO_PROXY=*", "http {ip}:6443"),
    ("https://{ip}:6443", "socks5://{proxy}", "HTTPS_PROXY=http://{proxy}", "socks5 {ip}:6443"),
    ("https://{ip}:6443", "socks5://me:word@{proxy}", "", "socks5 {ip}:6443 me:word"),
    ("https://127.0.0.1:6443", "http://{proxy}", "", "http 127.0.0.1:6443"),
    ("https://{ip}:6443", "", "", ""),
];

fn start_proxy(api: &ControlPlane) -> ProxyServer {
    ProxyServer::start(&api.host, SocketAddr::new(api.host.ip(Family::V4), 6443))
}

/// Runs on the host, which knows the API server's name, and with none of the machine's own proxy settings.
fn attempt(api: &ControlPlane, program: &OsStr, arguments: &str, environment: &str) -> Output {
    let mut command: Command = api.host.program(program);
    command.args(arguments.split(' ')).env("KUBECONFIG", KUBECONFIG);
    command.envs(environment.split(' ').filter_map(|setting| setting.split_once('=')));
    api.host.inside(|| command.attempt(b""))
}

pub fn commands_take_the_way_that_kubectl_takes(api: &ControlPlane) {
    let (proxy, ip) = (start_proxy(api), api.host.ip(Family::V4).to_string());
    let hosts = fs::read_to_string(api.host.file("/etc/hosts")).unwrap();
    api.host.write("/etc/hosts", format!("{hosts}{ip} {NAME}\n"));
    let mut config: Value = serde_json::from_str(&api.kubectl("config view --flatten -o json").run()).unwrap();
    let (kubectl, berth) = (api.kubectl(""), binary("berth"));
    let inventory = (berth.as_os_str(), "inventory");
    let fill = |text: &str| text.replace("{ip}", &ip).replace("{name}", NAME).replace("{proxy}", &proxy.address());
    for (index, case @ (server, proxy_url, environment, expected)) in CASES.into_iter().enumerate() {
        let cluster = &mut config["clusters"][0]["cluster"];
        (cluster["server"], cluster["proxy-url"]) = (fill(server).into(), fill(proxy_url).into());
        cluster["tls-server-name"] = ip.as_str().into();
        api.host.write(KUBECONFIG, config.to_string());
        let uninstall = (index == 0).then_some((berth.as_os_str(), "uninstall --dry-run --context test"));
        for (program, arguments) in [(kubectl.get_program(), "get --raw /api"), inventory].into_iter().chain(uninstall)
        {
            let output = attempt(api, program, arguments, &fill(environment));
            assert!(output.status.success(), "{arguments}, {case:?}: {output:?}");
            assert_eq!(proxy.take_requests().join(", "), fill(expected), "{arguments}, {case:?}");
        }
    }

    // The namespace is the test's own, and nothing listens on that port.
    for (url, words) in [
        ("http://me:secret@127.0.0.1:9", ["the proxy http://127.0.0.1:9/ from HTTPS_PROXY", "NO_PROXY", "refused"]),
        ("ftp://me:secret@127.0.0.1:9", ["HTTPS_PROXY is not a proxy's URL", "http://", "socks5://"]),
    ] {
        let output = attempt(api, inventory.0, inventory.1, &format!("HTTPS_PROXY={url}"));
        let told = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && words.iter().all(|it| told.contains(it)), "{told}");
        assert!(!told.contains("secret"), "{told}");
    }
}

pub fn the_controller_and_the_agent_work_through_a_proxy(Rig { api, controller, .. }: &mut Rig) {
    *controller = None;
    let (proxy, server) = (start_proxy(api), format!("{}:6443", api.host.ip(Family::V4)));
    let (kubeconfig, berth) = (api.account_kubeconfig("berth-controller"), binary("berth"));
    let environment = format!("KUBECONFIG={} HTTPS_PROXY={}", kubeconfig.display(), proxy.address());
    let controller =
        api.host.daemon("env", &format!("{environment} {} controller --leader-elect=false", berth.display()));
    api.add_class("proxied", "10.251.0.0/24", json!({}));
    bound(api, "proxied", "proxied");
    drop(controller);
    assert_eq!(proxy.take_requests(), [format!("http {server}")]);

    let (proxy, node) = (start_proxy(api), MadeUpNode { name: "proxied".into(), ..MadeUpNode::remote(99) });
    node.create(api);
    let launch = api.agent(&api.host, &node.name).env("HTTPS_PROXY", &format!("socks5://{}", proxy.address()));
    let _agent = launch.env("NO_PROXY", "other").spawn();
    api.wait("the agent to report", &node.path(), |node| node["status"].to_string().contains("berth.dev/Allocated"));
    assert_eq!(proxy.take_requests(), [format!("socks5 {server}")]);
}
