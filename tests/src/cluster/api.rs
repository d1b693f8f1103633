//! The API as one user: JSON by way of `kubectl proxy`, which is cheap to poll, and `kubectl` itself.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};

use super::objects::{MASQUERADE_CONFIG, pod_path};
use super::{CLUSTER_PATIENCE, kubernetes};
use crate::lab::{Netns, Run, http, wait_within};

pub struct Api {
    netns: Netns,
    kubeconfig: PathBuf,
    port: u16,
}

impl Api {
    pub(super) fn new(netns: Netns, kubeconfig: PathBuf, port: u16) -> Self {
        Self { netns, kubeconfig, port }
    }

    /// `kubectl` with these arguments, split at white space.
    pub fn kubectl(&self, arguments: &str) -> Command {
        let mut command = self.netns.command(kubernetes("kubectl"));
        command.env_clear().env("HOME", self.kubeconfig.with_file_name("")).env("KUBECONFIG", &self.kubeconfig);
        command.args(arguments.split_whitespace());
        command
    }

    /// `helm` with these arguments, split at white space.
    pub fn helm(&self, arguments: &str) -> Command {
        let mut command = self.netns.command("helm");
        command.env("HOME", self.kubeconfig.with_file_name("")).env("KUBECONFIG", &self.kubeconfig);
        command.args(arguments.split_whitespace());
        command
    }

    /// Applies YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        self.kubectl("apply -f -").feed(manifest);
    }

    #[track_caller]
    pub fn apply_file(&self, manifest: &Path) {
        self.kubectl("apply -f").arg(manifest).run();
    }

    /// The status code and the body, for a request that may be refused. `kind` is the `application/` subtype.
    pub fn request(&self, method: &str, path: &str, kind: &str, body: &Value) -> io::Result<(u16, Value)> {
        let (kind, body) = (format!("application/{kind}"), (!body.is_null()).then(|| body.to_string()));
        let (code, text) = http(&self.netns, self.port, method, path, body.as_deref().map(|body| (&*kind, body)))?;
        Ok((code, serde_json::from_str(&text).unwrap_or(Value::String(text))))
    }

    #[track_caller]
    fn must(&self, method: &str, path: &str, kind: &str, body: &Value) -> Value {
        match self.request(method, path, kind, body) {
            Ok((200..300, answer)) => answer,
            other => panic!("{method} {path} failed: {other:?}"),
        }
    }

    /// The object or list at `path`, or null if there is none.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        match self.request("GET", path, "", &Value::Null) {
            Ok((200, object)) => object,
            Ok((404, _)) => Value::Null,
            other => panic!("GET {path} failed: {other:?}"),
        }
    }

    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Value {
        self.must("POST", collection, "json", object)
    }

    /// A strategic merge, which only built-in kinds take.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.must("PATCH", path, "strategic-merge-patch+json", patch)
    }

    /// A JSON merge, which replaces lists whole.
    #[track_caller]
    pub fn merge(&self, path: &str, patch: &Value) -> Value {
        self.must("PATCH", path, "merge-patch+json", patch)
    }

    /// Deletes the object and waits until it has gone.
    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.must("DELETE", path, "", &Value::Null);
        self.wait("the object to go", path, Value::is_null);
    }

    /// Waits until what [`Api::get`] answers satisfies `wanted`, and returns it.
    #[track_caller]
    pub fn wait(&self, what: &str, path: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        wait_within(CLUSTER_PATIENCE, &format!("{what} ({path})"), || {
            let object = self.get(path);
            if !wanted(&object) && start.elapsed() >= CLUSTER_PATIENCE {
                eprintln!("--- the last status of {path}\n{:#}", object["status"]);
            }
            wanted(&object).then_some(object)
        })
    }

    /// Creates a pod in the namespace `default` and returns its path.
    #[track_caller]
    pub fn create_pod(&self, pod: &Value) -> String {
        pod_path(self.create("/api/v1/namespaces/default/pods", pod)["metadata"]["name"].as_str().unwrap_or_default())
    }

    /// Creates or edits the masquerade ConfigMap, and returns its `resourceVersion`.
    #[track_caller]
    pub fn set_masquerade_config(&self, config: &str) -> String {
        let metadata = json!({"name": "ip-masq-agent"});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config": config}});
        let path = format!("{MASQUERADE_CONFIG}?fieldManager=test&force=true");
        let stored = self.must("PATCH", &path, "apply-patch+yaml", &object);
        stored["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned()
    }

    /// Waits for a warning Event by berth that satisfies `wanted`, and returns it.
    #[track_caller]
    pub fn wait_warning(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let ours = |event: &&Value| {
            let reporters = [&event["reportingComponent"], &event["source"]["component"]];
            reporters.iter().any(|name| name.as_str().is_some_and(|name| name.contains("berth"))) && wanted(event)
        };
        let events =
            self.wait(what, "/api/v1/events?fieldSelector=type=Warning", |list| items(list).iter().any(|e| ours(&e)));
        items(&events).iter().find(ours).cloned().unwrap_or_default()
    }
}

/// The objects in a list.
pub fn items(list: &Value) -> &[Value] {
    list["items"].as_array().map_or(&[], Vec::as_slice)
}
