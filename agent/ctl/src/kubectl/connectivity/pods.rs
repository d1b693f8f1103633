//! The pods and the Service of one test.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use berth_api::{names::APP, objects::Node};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    echo::{LIFETIME, PORT},
    kubectl::objects::{Object, each},
    rest::{PODS, Rest, SERVICES, items, name, text, within},
};

const NAME: &str = "berth-connectivity";
/// A label that tells this test's objects from another's.
const RUN: &str = "berth.dev/connectivity-run";
const POLL: Duration = Duration::from_millis(250);
const REMOVAL: Duration = Duration::from_secs(30);

pub struct Fixture {
    rest: Rest,
    pods: String,
    services: String,
    id: String,
}

pub struct Started {
    /// The first node has two.
    pub pods: Vec<TestPod>,
    pub service: Vec<IpAddr>,
}

pub struct TestPod {
    pub node: String,
    /// Or why it has not started.
    pub object: Result<Object, String>,
}

impl Fixture {
    pub fn new(rest: Rest, namespace: &str) -> Self {
        let id = format!("{:08x}", Timestamp::now().as_microsecond() as u32);
        Self { rest, pods: within(PODS, namespace), services: within(SERVICES, namespace), id }
    }

    /// `model` is an agent's pod.
    pub async fn start(&self, model: &Object, nodes: &[Node], timeout: Duration) -> Result<Started> {
        let (mut owners, missing) = (Vec::new(), "cannot create the test's objects; check that the namespace exists");
        for (at, node) in nodes.iter().chain(nodes.first()).enumerate() {
            let pod = self.rest.create(&self.pods, &self.pod(model, node, at), false).await?.context(missing)?;
            owners.push(json!({"apiVersion": "v1", "kind": "Pod", "name": name(&pod), "uid": pod["metadata"]["uid"]}));
        }
        // With these owners, it goes with the pods even if this command is killed.
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": format!("{NAME}-{}", self.id), "labels": self.labels(), "ownerReferences": owners},
            "spec": {"selector": self.labels(), "ipFamilyPolicy": "PreferDualStack", "ports": [{"port": PORT}]},
        });
        let service = self.rest.create(&self.services, &service, false).await?.context(missing)?;
        let service = each(&service["spec"]["clusterIPs"]).filter_map(|it| text(it).parse().ok()).collect();
        let deadline = Instant::now() + timeout;
        loop {
            let pods = self.list(&self.pods).await?;
            let is_settled = |pod: &Value| pod["status"]["phase"] == "Failed" || obstacle(pod).is_none();
            if pods.iter().all(is_settled) || Instant::now() >= deadline {
                let read = |pod: &Value| TestPod {
                    node: text(&pod["spec"]["nodeName"]).into(),
                    object: obstacle(pod).map_or_else(|| Object::deserialize(pod).map_err(|it| it.to_string()), Err),
                };
                return Ok(Started { pods: pods.iter().map(read).collect(), service });
            }
            sleep(POLL).await;
        }
    }

    pub async fn remove(&self) -> Result<()> {
        let cure = || format!("delete the pods and the Service with the label {RUN}={}", self.id);
        for collection in [&self.services, &self.pods] {
            for object in self.list(collection).await.with_context(cure)? {
                self.rest.delete(collection, name(&object)).await.with_context(cure)?;
            }
        }
        // Their addresses are free only once they have gone. A pod on a dead node goes when that comes back.
        let deadline = Instant::now() + REMOVAL;
        while !self.list(&self.pods).await?.is_empty() && Instant::now() < deadline {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.rest.list(collection, &format!("{RUN}={}", self.id), |_| true).await
    }

    fn labels(&self) -> Value {
        json!({APP: NAME, RUN: self.id})
    }

    /// It meets the Pod Security Standard `restricted`.
    fn pod(&self, model: &Object, node: &Node, number: usize) -> Value {
        let agent = each(&model.spec["containers"]).find(|it| it["name"] == model.container()).unwrap_or_default();
        let container = json!({
            "name": "echo", "image": agent["image"], "imagePullPolicy": agent["imagePullPolicy"], "command": ["berth", "echo"],
            "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": {"memory": "64Mi"}},
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 65532, "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("{NAME}-{}-{number:03}", self.id), "labels": self.labels()},
            "spec": {
                "nodeName": node.name(), "tolerations": [{"operator": "Exists"}], "containers": [container],
                "imagePullSecrets": model.spec["imagePullSecrets"], "automountServiceAccountToken": false,
                "restartPolicy": "Never", "activeDeadlineSeconds": LIFETIME.as_secs(), "terminationGracePeriodSeconds": 1,
            },
        })
    }
}

/// Why a pod does not run.
fn obstacle(pod: &Value) -> Option<String> {
    let status = &pod["status"];
    let (container, conditions) = (&status["containerStatuses"][0], items(&status["conditions"]));
    let refusal = conditions.iter().find(|it| text(&it["type"]).starts_with("berth.dev/") && it["status"] == "False");
    let state = &container["state"];
    let causes = [
        &refusal.unwrap_or_default()["message"],
        &status["message"],
        &state["terminated"]["message"],
        &state["waiting"]["reason"],
    ];
    let cause = causes.into_iter().find_map(Value::as_str).unwrap_or("its kubelet has not reported it");
    (container["ready"] != true || status["podIP"].is_null())
        .then(|| format!("the pod did not start: {}", cause.trim()))
}
