//! The support archive.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use berth_tests::lab::{Node, POLICY, Run};
use serde_json::{Value, json};

use crate::support::{berth, name};

const SECRET: &str = "planted-secret";

#[test]
fn the_bundle_holds_the_nodes_state_and_none_of_the_planted_secrets() {
    let node = Node::new();
    let (folder, kubeconfig) = (node.dir.join("net.d"), node.dir.join("net.d/calico-kubeconfig"));
    fs::create_dir(&folder).unwrap();
    fs::write(&kubeconfig, json!({"users": [{"name": "a", "user": {"token": SECRET}}]}).to_string()).unwrap();
    let rival = json!({"plugins": [{"type": "calico", "policy": {"k8s_auth_token": SECRET}, "etcd_key": SECRET}]});
    fs::write(folder.join("00-calico.conflist"), rival.to_string()).unwrap();
    fs::write(folder.join("50-broken.conf"), format!("{{\"token\": \"{SECRET}")).unwrap();
    node.write_config(format!("# {SECRET}\n{POLICY}password: {SECRET}\n"));
    node.sh(&format!("ip link set eth0 alias {SECRET}"));
    node.nft(&format!(
        "table inet wall {{ chain gate {{ type filter hook forward priority 0; drop comment \"{SECRET}\"; }}; }}"
    ));
    let environment = [("KUBECONFIG", kubeconfig.to_str().unwrap()), ("BERTH_TOKEN", SECRET), ("HTTPS_PROXY", SECRET)];
    let mut agent = environment.iter().fold(node.agent(), |launch, (key, value)| launch.env(key, value)).start();
    let pod =
        node.add_pod_with(|call| call.annotation("example.com/token", SECRET).cni_arg(&format!("TOKEN={SECRET}")));

    let file = node.dir.join("bundle.tar.gz");
    let bundle = |path: &str| berth(&node, &["doctor", "--bundle", path]).envs(environment).attempt(b"");
    let untar = |archive: &[u8], arguments: &[&str]| {
        let output = Command::new("tar").args(["-z", "-f", "-"]).args(arguments).attempt(archive);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let to_file = bundle(file.to_str().unwrap());
    assert_eq!(to_file.status.code(), Some(1), "a bundle does not hide the faults");
    assert!(String::from_utf8_lossy(&to_file.stdout).contains("00-calico.conflist (calico)"));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let piped = bundle("-").stdout;
    agent.kill();
    for (archive, has_status) in [(fs::read(&file).unwrap(), true), (piped, true), (bundle("-").stdout, false)] {
        assert_eq!(untar(&archive, &["-t"]).contains("berth-bundle/status.json"), has_status);
        let all = untar(&archive, &["-xO"]);
        assert!(!all.contains(SECRET), "{all}");
        for words in [&*name(&pod), "chain postrouting", "192.0.2.11/24", "nf_conntrack_max", "inet wall gate"] {
            assert!(all.contains(words), "{words}: {all}");
        }
        let report: Value = serde_json::from_str(&untar(&archive, &["-xO", "berth-bundle/doctor.json"])).unwrap();
        assert_eq!(report["faults"], if has_status { 2 } else { 3 });
    }

    let refused = bundle(node.dir.join("missing/bundle.tar.gz").to_str().unwrap());
    assert!(
        refused.stdout.is_empty() && String::from_utf8_lossy(&refused.stderr).contains("cannot write"),
        "{refused:?}"
    );
}
