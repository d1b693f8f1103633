//! How `kubectl berth` chooses its cluster, and what it needs of kubectl.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_tests::cluster::{ControlPlane, claim_path, kubernetes};
use berth_tests::lab::{Run, Scratch};
use serde_json::{Value, json};

use crate::uninstall::agent_pod;
use crate::{assert_says, plugin, said};

pub fn local_commands_use_the_chosen_kubeconfig_and_context_and_need_no_kubectl(api: &ControlPlane) {
    api.wait("the kind to be served", "/apis/berth.dev/v1alpha1/ipallocations", Value::is_object);
    let folder = Scratch::new();
    let mut config: Value = serde_json::from_str(&api.kubectl("config view --flatten -o json").run()).unwrap();
    (config["contexts"][0]["name"], config["current-context"]) = ("chosen".into(), "another".into());
    let [file, missing] = ["with:colon", "missing"].map(|name| folder.join(name));
    for path in [&file, &folder.join("plain")] {
        fs::write(path, config.to_string()).unwrap();
    }
    let run = |arguments: &str, kubeconfig: &Path, must_succeed| {
        let mut command = plugin(api, arguments);
        said(command.arg("--kubeconfig").arg(kubeconfig).env("KUBECONFIG", &missing).env("PATH", ""), must_succeed)
    };
    assert_says(&run("--context chosen inventory", &file, true), &["No allocations"]);
    assert_says(&run("--context chosen uninstall --dry-run", &file, true), &["This removes berth"]);
    assert_says(&run("--context chosen -n shop release web", &file, false), &["shop/web has no allocation"]);
    assert_says(&run("--context chose inventory", &file, false), &[r#"no context "chose""#, "get-contexts"]);
    assert_says(&run("inventory", &folder.join("typo"), false), &["cannot use that kubeconfig", "typo"]);

    let listed = std::env::join_paths([missing.clone(), folder.join("plain")]).unwrap();
    assert_says(&plugin(api, "--context chosen inventory").env("KUBECONFIG", listed).run(), &["No allocations"]);
}

pub fn a_time_that_is_out_of_range_in_a_tenants_claim_stops_no_command(api: &ControlPlane) {
    const LATE: &str = "9999-12-31T23:59:59Z";
    api.add_object("namespaces/default/ipclaims", "IPClaim", "late", &json!({"className": "none"}));
    let mut fields = api.get(&claim_path("late"))["metadata"]["managedFields"].take();
    // The API server ignores a write that changes only the time.
    (fields[0]["manager"], fields[0]["time"]) = ("tenant".into(), LATE.into());
    let stored = api.merge(&claim_path("late"), &json!({"metadata": {"managedFields": fields}}));
    assert_says(&stored.to_string(), &[LATE]);
    assert_eq!(said(&mut api.berth("inventory"), true), "No allocations found.\n");
    assert_says(&said(&mut api.berth("uninstall --dry-run --node own"), true), &["Block claims to delete"]);
    api.delete(&claim_path("late"));
}

/// The cluster lacks Karpenter's kinds, which the doctor asks for.
pub fn the_plugin_does_not_depend_on_the_wording_of_kubectls_errors(api: &ControlPlane) {
    let (agent, folder) = (agent_pod(api, "wordless"), Scratch::new());
    let wrapper = folder.join("kubectl");
    fs::write(&wrapper, format!("#!/bin/sh\nexec {} \"$@\" 2>/dev/null\n", kubernetes("kubectl").display())).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();

    let output = plugin(api, "doctor -o json").env("PATH", &*folder).attempt(b"");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let unread: Vec<_> = report["findings"].as_array().unwrap().iter().filter(|it| it["check"] == "cluster").collect();
    assert_eq!(json!(unread), json!([]));
    let mut explain = plugin(api, "explain kube-system/berth-wordles 10.0.0.1");
    assert_says(&said(explain.env("PATH", &*folder), false), &["not found; did you mean berth-wordless"]);
    api.delete(&agent);
}
