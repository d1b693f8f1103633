//! Why one pod is stuck.

use anyhow::Result;
use berth_api::{
    crd::{IPAMClaim, IPClaim},
    lenient::Lenient,
    names::{AGENT_DOWN_TAINT, FULL_TAINT, IP_RESOURCE, WAITING_FOR},
    objects::{MetadataExt, Node, Pod},
};
use berth_proto::{
    annotations::{ANNOTATIONS, Wants},
    condition::{ALLOCATED, Conditions},
    findings::{Finding, Severity},
    list,
};

use super::{objects::Object, tool::Kubectl};

pub struct Facts {
    pod: Pod,
    classes: Vec<String>,
    /// Those of the pod's namespace.
    claims: Vec<IPClaim>,
    ipam_claims: Vec<IPAMClaim>,
}

fn fault(cause: String, cure: impl Into<String>) -> Finding {
    Finding::new(Severity::Fault, cause, cure)
}

/// The end of a message about a name that is none of the `known` ones.
fn did_you_mean<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    nearest(name, known).map(|near| format!("; did you mean {near}?")).unwrap_or_default()
}

fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |other: &str| strsim::damerau_levenshtein(&name.to_lowercase(), other);
    known.min_by_key(|it| distance(it)).filter(|it| distance(it) <= (name.len() / 4).clamp(1, 3))
}

/// Why the controller has given no address.
fn refusal(conditions: Option<&Conditions>, kind: &str) -> (String, &'static str) {
    match conditions.and_then(|all| all.get(kind)) {
        Some(it) => {
            (format!("{}: {}", it.reason, it.message), "fix what the message names; the pod then starts by itself")
        }
        None => ("the controller has not seen it".into(), "check that berth-controller is running"),
    }
}

impl Facts {
    pub fn gather(kubectl: &Kubectl, pod: &Object) -> Result<Self> {
        let namespace = &format!("--namespace={}", pod.metadata.namespace);
        let pod: Pod = kubectl.get(&["pod", namespace, "--", &pod.metadata.name])?;
        let wants = pod.wants().unwrap_or_default();
        let mut facts = Self { pod, classes: Vec::new(), claims: Vec::new(), ipam_claims: Vec::new() };
        if !wants.is_empty() {
            facts.classes =
                kubectl.list::<Object>(&["ipclasses.berth.dev"])?.into_iter().map(|it| it.metadata.name).collect();
            facts.claims =
                kubectl.list(&["ipclaims.berth.dev", namespace])?.into_iter().map(|Lenient(it)| it).collect();
        }
        if wants.ipam_claim.is_some() {
            let all = kubectl.list(&["ipamclaims.k8s.cni.cncf.io", namespace])?;
            facts.ipam_claims = all.into_iter().map(|Lenient(it)| it).collect();
        }
        Ok(facts)
    }

    pub fn findings(&self, nodes: &[Node]) -> Vec<Finding> {
        let mut found = match self.pod.wants() {
            _ if self.pod.has_ended() => Vec::new(),
            Ok(wants) => self.of_claims(&wants, nodes),
            Err(why) => vec![fault(why, "correct the annotation in the pod's template")],
        };
        // The pod's conditions repeat those causes, and know less.
        if found.is_empty() || self.pod.conditions().iter().any(|it| it.says_cut_off()) {
            found = self.of_conditions(nodes).into_iter().collect();
        }
        let (namespace, name) = self.pod.full_name();
        let about_pod =
            |it: Finding| Finding { cause: format!("the pod {namespace}/{name}: {}", it.cause), ..it }.of("pod");
        found.into_iter().chain(self.misspelt_annotations()).map(about_pod).collect()
    }

    fn misspelt_annotations(&self) -> impl Iterator<Item = Finding> {
        let keys = self.pod.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
        let unknown = keys.filter(|key| !ANNOTATIONS.contains(key) && *key != WAITING_FOR).filter_map(|key| {
            let near = nearest(key, ANNOTATIONS.into_iter());
            let cure = format!(
                "write {} in its template, and replace the pod",
                near.map_or_else(|| format!("one of {}", list(&ANNOTATIONS[..4])), Into::into)
            );
            let cause = format!("berth does not know the annotation {key}, so that has no effect");
            (near.is_some() || key.starts_with("berth.dev/"))
                .then(|| Finding::new(Severity::fault_if(near.is_some()), cause, cure))
        });
        let labels = ANNOTATIONS
            .into_iter()
            .filter(|key| self.pod.metadata.label(key).is_some() && self.pod.metadata.annotation(key).is_none());
        unknown.chain(
            labels.map(|key| fault(format!("{key} is a label, and so has no effect"), "move it to the annotations")),
        )
    }

    fn of_claims(&self, wants: &Wants, nodes: &[Node]) -> Vec<Finding> {
        let (mut found, mut names) = (Vec::new(), wants.claims.clone());
        for class in &wants.classes {
            let name = self.pod.identity().claim_for(class);
            let claim = self.claims.iter().find(|claim| claim.metadata.name() == name);
            if !self.classes.contains(class) && claim.and_then(IPClaim::address).is_none() {
                let hint = did_you_mean(class, self.classes.iter().map(String::as_str));
                found.push(fault(
                    format!("there is no IPClass {class}{hint}"),
                    "correct berth.dev/class, or create the class",
                ));
            } else if claim.is_none() {
                found.push(fault(
                    format!("its claim {name} has not been made"),
                    "check that berth-controller is running",
                ));
            } else {
                names.push(name);
            }
        }
        if let Some(name) = &wants.ipam_claim {
            match self.ipam_claims.iter().find(|claim| claim.metadata.name() == name) {
                None => found.push(fault(format!("there is no IPAMClaim {name} in its namespace"), "create it")),
                Some(claim) if claim.backing_claims().is_empty() => {
                    let (why, cure) = refusal(claim.status.as_ref().map(|it| &it.conditions), "IPsAllocated");
                    found.push(fault(format!("the IPAMClaim {name} has no address ({why})"), cure));
                }
                Some(claim) => names.extend(claim.backing_claims()),
            }
        }
        found.extend(names.iter().filter_map(|name| self.of_claim(name, nodes)));
        found
    }

    fn of_claim(&self, name: &str, nodes: &[Node]) -> Option<Finding> {
        let Some(claim) = self.claims.iter().find(|claim| claim.metadata.name() == name) else {
            let hint = did_you_mean(name, self.claims.iter().map(|claim| claim.metadata.name()));
            return Some(fault(
                format!("there is no IPClaim {name} in its namespace{hint}"),
                "correct berth.dev/claim, or create the claim",
            ));
        };
        let Some((address, status)) = claim.address().zip(claim.status.as_ref()) else {
            let (why, cure) = refusal(claim.status.as_ref().map(|it| &it.conditions), ALLOCATED);
            return Some(fault(format!("the claim {name} has no address ({why})"), cure));
        };
        let node = |name: &str| nodes.iter().find(|node| node.name() == name);
        match &status.holder {
            Some(holder) if holder.pod_uid == self.pod.metadata.uid() => None,
            Some(holder) => {
                let (pod, on) = (&holder.pod_name, &holder.node_name);
                let cure = match node(on).is_some_and(Node::is_ready) {
                    true => format!(
                        "a claim serves one pod at a time: delete {pod}, or give each pod its own claim with berth.dev/class"
                    ),
                    false => format!(
                        "{on} is not Ready; if it is off for good, delete its Node or run `kubectl berth release --node {on}`"
                    ),
                };
                Some(fault(format!("the claim {name} ({address}) is held by the pod {pod} on the node {on}"), cure))
            }
            None if claim.metadata.is_deleting() => {
                Some(fault(format!("the claim {name} is being deleted"), "create it again"))
            }
            None => {
                let own = node(self.pod.node_name()?)?;
                let (key, value) =
                    status.node_selector.iter().find(|(key, value)| own.metadata.label(key) != Some(value))?;
                let cause =
                    format!("the claim {name} needs a node with the label {key}={value}, which {} lacks", own.name());
                Some(fault(cause, "give the pod that nodeSelector, or the scheduling gate berth.dev/reserve-first"))
            }
        }
    }

    fn of_conditions(&self, nodes: &[Node]) -> Option<Finding> {
        let mut failing = self.pod.conditions().iter().filter(|it| it.status == "False" && !self.pod.has_ended());
        if let Some(it) = failing.clone().find(|it| it.says_cut_off()) {
            return Some(fault(
                format!("it was cut off, and has no network ({})", it.message),
                "delete it, so that a new one starts",
            ));
        }
        if let Some(it) = failing.clone().find(|it| it.kind.starts_with("berth.dev/")) {
            let what = if it.kind.ends_with(ALLOCATED) { "it has no address" } else { "its network is not programmed" };
            let cure = "fix what the message names, or delete the pod so that it can go to another node";
            return Some(fault(format!("{what} ({}): {}", it.reason, it.message), cure));
        }
        let message = &failing.find(|it| it.kind == "PodScheduled")?.message;
        let message = self.pod.metadata.annotation(WAITING_FOR).unwrap_or(message);
        let cure = if message.contains(IP_RESOURCE) || self.is_repelled_by(FULL_TAINT, nodes) {
            "the nodes that the pod can run on have no free address: add a pool of node blocks, or another node"
        } else if self.is_repelled_by(AGENT_DOWN_TAINT, nodes) {
            "bring back the agents, which are down on the nodes that the pod can run on"
        } else if self.pod.metadata.annotation(WAITING_FOR).is_some() {
            "fix what the message names; the pod is then scheduled by itself"
        } else {
            "berth is not the cause; see `kubectl describe pod`"
        };
        Some(fault(format!("it is not scheduled to a node yet: {message}"), cure))
    }

    /// Whether that taint keeps it off a node that it selects. The scheduler's message does not name taints.
    fn is_repelled_by(&self, key: &str, nodes: &[Node]) -> bool {
        let demands = self.pod.demands();
        let selected =
            nodes.iter().filter(|it| demands.selects(it.name(), &it.metadata.labels.clone().unwrap_or_default()));
        let mut taints = selected.flat_map(Node::taints).filter(|taint| taint.key == key);
        taints.any(|taint| taint.repelling().is_some_and(|taint| !demands.tolerates(&taint)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn causes(metadata: &Value) -> String {
        let claim =
            |name, status| from_value(json!({"metadata": {"name": name}, "spec": {}, "status": status})).unwrap();
        let holder = json!({"nodeName": "n", "nodeUID": "", "containerID": "c", "ifname": "", "podName": "other", "podUID": "o"});
        let claims = vec![
            claim("database", json!({"address": "10.0.0.1", "holder": holder})),
            claim("free", json!({"address": "10.0.0.2"})),
            claim("new", Value::Null),
        ];
        let pod = from_value(json!({"metadata": metadata})).unwrap();
        let facts = Facts { pod, classes: vec!["public".into()], claims, ipam_claims: Vec::new() };
        facts.findings(&[]).into_iter().map(|it| format!("{}; {}", it.cause, it.cure)).collect()
    }

    #[test]
    fn each_mistake_in_a_pods_annotations_is_named() {
        for (key, value, expected) in [
            ("berth.dev/claim", "database", "held by the pod other on the node n; n is not Ready"),
            ("berth.dev/claim", "databse", "did you mean database?"),
            ("berth.dev/claim", "new", "the controller has not seen it"),
            ("berth.dev/claim", "Not a name", "not an object's name"),
            ("berth.dev/class", "pubic", "did you mean public?"),
            ("berth.dev/class", "public", "has not been made"),
            ("berth.dev/claims", "free", "write berth.dev/claim in"),
            ("berth.io/class", "public", "write berth.dev/class in"),
            ("berth.dev/address", "10.0.0.1", "write one of berth.dev/ips"),
        ] {
            let found = causes(&json!({"annotations": {key: value}}));
            assert!(found.contains(expected), "{key}: {value} gives {found:?}");
        }
        assert!(causes(&json!({"labels": {"berth.dev/claim": "free"}})).contains("is a label"));
        assert_eq!(causes(&json!({"annotations": {"berth.dev/claim": "free", "example.com/class": "x"}})), "");
    }
}
