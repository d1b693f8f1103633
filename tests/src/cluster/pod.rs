//! A running pod.

use std::fs;
use std::net::IpAddr;
use std::ops::Deref;
use std::process::Command;

use serde_json::Value;

use super::host::processes;
use super::{Api, pod_path};
use crate::lab::{Family, Netns, Run, Status, wait_some};

/// A pod and its network namespace, where the lab's servers and clients can run. Dropping it deletes nothing.
pub struct Pod {
    pub name: String,
    netns: Netns,
    addresses: Vec<IpAddr>,
}

impl Pod {
    /// The pod of a Pod object whose phase is `Running`.
    #[track_caller]
    pub fn of(object: &Value) -> Self {
        let [name, uid] = ["name", "uid"].map(|key| object["metadata"][key].as_str().expect("a Pod object"));
        // The kubelet names a pod's cgroup by its UID. runc passes through that group, so ask for the workload.
        let pid = wait_some("a process of the pod", || {
            processes().find(|pid| {
                let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
                read("cgroup").contains(uid) && read("comm") == "sh\n"
            })
        });
        // A name of the lab's, so that it is cleaned up like any other.
        let netns = Netns::new();
        netns.delete();
        Command::new("ip").args(["netns", "attach", netns.name(), &pid.to_string()]).run();
        let addresses = object["status"]["podIPs"].as_array().into_iter().flatten();
        let addresses = addresses.filter_map(|entry| entry["ip"].as_str()?.parse().ok()).collect();
        Self { name: name.to_owned(), netns, addresses }
    }

    /// The address that Kubernetes reports.
    #[track_caller]
    pub fn ip(&self, family: Family) -> IpAddr {
        let found = self.addresses.iter().find(|address| Family::of(**address) == family);
        *found.unwrap_or_else(|| panic!("{} has no {family:?} address: {:?}", self.name, self.addresses))
    }

    /// Its path in the API.
    pub fn api_path(&self) -> String {
        pod_path(&self.name)
    }

    /// Its attachment in its node's status, or null.
    pub fn attachment<'a>(&self, status: &'a Status) -> &'a Value {
        let name = format!("default/{}", self.name);
        status.attachments().iter().find(|attachment| attachment["pod"] == *name).unwrap_or(&Value::Null)
    }
}

impl Api {
    /// Creates a pod, such as one from [`pod_on`](super::pod_on), and waits until it runs.
    #[track_caller]
    pub fn run_pod(&self, pod: &Value) -> Pod {
        let [pod] = self.run_pods([pod]);
        pod
    }

    /// [`Api::run_pod`] for several pods, which start side by side.
    #[track_caller]
    pub fn run_pods<const N: usize>(&self, pods: [&Value; N]) -> [Pod; N] {
        let created = pods.map(|pod| self.create_pod(pod));
        created.map(|path| Pod::of(&self.wait("the pod to run", &path, |pod| pod["status"]["phase"] == "Running")))
    }
}

impl Deref for Pod {
    type Target = Netns;

    fn deref(&self) -> &Netns {
        &self.netns
    }
}
