//! A node's kubelet, runtime and CNI plugin.

use std::{collections::BTreeMap, net::IpAddr};

use berth_controller::testing::{ApiServer, Kind};
use berth_proto::{
    annotations::CLAIM,
    attachment::{Key, PodRef, Sandbox},
    tombstones::Tombstone,
    wire::{Add, Request},
};
use fastrand::Rng;

use crate::attachments::messages::{Answer, CallId};

#[derive(Debug, PartialEq)]
pub enum Phase {
    Adding,
    Running(Vec<IpAddr>),
    Deleting,
}

#[derive(Debug)]
pub struct PodSandbox {
    pub add: Add,
    pub phase: Phase,
    /// The call that its plugin waits on.
    call: Option<CallId>,
}

impl PodSandbox {
    fn enter(&mut self, phase: Phase) {
        (self.phase, self.call) = (phase, None);
    }

    fn pod(&self) -> &PodRef {
        self.add.sandbox.pod.as_ref().unwrap()
    }
}

#[derive(Default)]
pub struct Kubelet {
    pub sandboxes: BTreeMap<Key, PodSandbox>,
    /// Every call that the running agent has not answered, also those whose plugin has given up.
    pub unanswered: BTreeMap<CallId, Key>,
    /// Numbers both sandboxes and calls.
    counter: u64,
}

impl Kubelet {
    /// Stops the sandboxes whose pods have gone.
    pub fn stop_pods(&mut self, server: &ApiServer) {
        for sandbox in self.sandboxes.values_mut().filter(|it| it.phase != Phase::Deleting) {
            let PodRef { namespace, name, uid } = sandbox.pod();
            if server.get(&Kind::Pod.key(namespace, name)).is_none_or(|pod| pod["metadata"]["uid"] != *uid) {
                sandbox.enter(Phase::Deleting);
            }
        }
    }

    /// Makes a sandbox for one of the node's pods that has none.
    pub fn start_pod(&mut self, server: &ApiServer, node_name: &str, rng: &mut Rng) {
        let has_sandbox = |uid: &serde_json::Value| self.sandboxes.values().any(|it| *uid == it.pod().uid);
        let waiting = server.all(Kind::Pod).filter(|pod| pod["spec"]["nodeName"] == node_name);
        let waiting: Vec<_> = waiting.filter(|pod| !has_sandbox(&pod["metadata"]["uid"])).collect();
        let Some(object) = rng.choice(waiting) else { return };
        self.counter += 1;
        let key = Key { container_id: format!("{node_name}-{}", self.counter), ifname: "eth0".into() };
        let (name, uid) = (object.name.clone(), object["metadata"]["uid"].as_str().unwrap().into());
        let pod = Some(PodRef { namespace: name.namespace, name: name.name, uid });
        let add = Add {
            key: key.clone(),
            sandbox: Sandbox { pod, attempt: format!("{:x}", self.counter), ..Sandbox::default() },
            requested: Vec::new(),
            names_claims: object["metadata"]["annotations"][CLAIM].is_string(),
            lacks_annotations: false,
        };
        self.sandboxes.insert(key, PodSandbox { add, phase: Phase::Adding, call: None });
    }

    /// The ADDs and DELs that are due. With `checks`, also a CHECK of each running sandbox.
    pub fn call(&mut self, checks: bool) -> Vec<(CallId, Request)> {
        let mut calls = Vec::new();
        for (key, sandbox) in self.sandboxes.iter_mut().filter(|(_, it)| it.call.is_none()) {
            let request = match sandbox.phase {
                Phase::Adding => Request::Add(sandbox.add.clone()),
                Phase::Running(_) if checks => Request::Check { key: key.clone() },
                Phase::Running(_) => continue,
                Phase::Deleting => Request::Del { key: key.clone() },
            };
            self.counter += 1;
            sandbox.call = Some(CallId(self.counter));
            self.unanswered.insert(CallId(self.counter), key.clone());
            calls.push((CallId(self.counter), request));
        }
        calls
    }

    pub fn hear(&mut self, call: CallId, answer: Answer) {
        let key = self.unanswered.remove(&call).expect("a call was answered twice");
        let Some(sandbox) = self.sandboxes.get_mut(&key).filter(|it| it.call == Some(call)) else { return };
        match (&sandbox.phase, answer) {
            (Phase::Adding, Ok(attached)) => sandbox.enter(Phase::Running(attached.unwrap().addresses)),
            (Phase::Running(addresses), answer) => {
                assert_eq!(answer.unwrap().unwrap().addresses, *addresses, "CHECK differs from ADD");
                sandbox.call = None;
            }
            (Phase::Deleting, Ok(_)) => _ = self.sandboxes.remove(&key),
            (_, Err(_)) => sandbox.enter(Phase::Deleting),
        }
    }

    /// The plugins will ask the next agent again.
    pub fn lose_agent(&mut self) {
        self.unanswered.clear();
        self.sandboxes.values_mut().for_each(|sandbox| sandbox.call = None);
    }

    /// A plugin runs out of patience. The runtime sends no DEL after an ADD that ends so, which is the harder case.
    pub fn give_up(&mut self, rng: &mut Rng) -> Option<Tombstone> {
        let waiting = self.sandboxes.iter().filter(|(_, it)| !matches!(it.phase, Phase::Running(_)));
        let key = rng.choice(waiting.map(|(key, _)| key.clone()).collect::<Vec<_>>())?;
        let sandbox = self.sandboxes.remove(&key)?;
        let attempt = if sandbox.phase == Phase::Adding { sandbox.add.sandbox.attempt } else { String::new() };
        Some(Tombstone { key, attempt })
    }
}
