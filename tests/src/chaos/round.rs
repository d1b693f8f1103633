//! Several calls of a runtime at once, on different pods.

use std::process::Child;

use serde_json::json;

use super::World;
use crate::lab::{Call, Family, Pod, Reply};

/// A call under way, and what its answer must be.
pub(super) enum Pending {
    Add(Pod, Child),
    /// An ADD that asks for a resident's address.
    Conflict(Pod, Child),
    /// An ADD whose plugin the runtime will kill.
    Abandoned(Pod, Child),
    Removal(Pod, Child),
    Check(Pod, Child),
}

/// Outlasts any restart, so that every call has one right answer.
fn patiently(call: Call) -> Child {
    call.set("waitSeconds", 120).spawn()
}

impl World {
    /// A new sandbox, or one that a DEL has emptied, under its old container ID or a new one.
    fn sandbox(&mut self) -> Pod {
        let mut pod = self.emptied.pop().unwrap_or_else(Pod::new);
        if self.rng.bool() {
            pod.id = format!("{:032x}", self.rng.u128(..));
        }
        pod
    }

    pub(super) fn start_calls(&mut self, count: usize) -> Vec<Pending> {
        let (mut calls, mut collected) = (Vec::new(), Vec::new());
        for _ in 0..count {
            // Removals grow likelier as the node fills.
            let pods = self.model.pods.len();
            if self.rng.usize(..(pods + self.model.room()) * 3 / 2) >= pods {
                let (call, name) = self.start_add();
                calls.push(call);
                self.count(name);
                continue;
            }
            let pod = self.model.pods.swap_remove(self.rng.usize(..pods));
            let name = ["GC", "namespace deletion", "CHECK"].get(self.rng.usize(..10)).copied().unwrap_or("DEL");
            match name {
                "GC" => collected.push(pod),
                "CHECK" => calls.push(self.call(name, pod, Pending::Check)),
                "DEL" => calls.push(self.call(name, pod, Pending::Removal)),
                _ => pod.delete(),
            }
            self.count(name);
        }
        // Last, as its list must hold the pods that are being added.
        let busy = calls.iter().map(Pending::pod);
        let valid: Vec<_> =
            self.model.live().chain(busy).map(|pod| json!({"containerID": pod.id, "ifname": pod.ifname})).collect();
        let gc = self.node.cni_alone("GC").set("cni.dev/valid-attachments", valid);
        calls.extend(collected.into_iter().map(|pod| Pending::Removal(pod, patiently(gc.clone()))));
        calls
    }

    fn call(&self, verb: &str, pod: Pod, pending: fn(Pod, Child) -> Pending) -> Pending {
        let plugin = patiently(self.node.cni(verb, &pod));
        pending(pod, plugin)
    }

    fn start_add(&mut self) -> (Pending, &'static str) {
        let pod = self.sandbox();
        match self.rng.u8(..20) {
            0 => {
                let taken = self.model.residents[0].ip(Family::BOTH[self.rng.usize(..2)]);
                let plugin = patiently(self.node.cni("ADD", &pod).cni_arg(&format!("IP={taken}")));
                (Pending::Conflict(pod, plugin), "ADD of a taken address")
            }
            1 => (self.call("ADD", pod, Pending::Abandoned), "abandoned ADD"),
            _ => (self.call("ADD", pod, Pending::Add), "ADD"),
        }
    }

    /// `room` is what the node had before the calls. Returns the sandboxes that should now be empty.
    pub(super) fn finish_calls(&mut self, calls: Vec<Pending>, room: usize) -> Vec<Pod> {
        let adds = calls.iter().filter(|call| matches!(call, Pending::Add(..) | Pending::Abandoned(..))).count();
        let (mut emptied, mut may_refuse) = (Vec::new(), adds.saturating_sub(room));
        for call in calls {
            match call {
                Pending::Add(mut pod, plugin) => {
                    let reply = Reply::of(plugin);
                    if reply.success || may_refuse == 0 {
                        pod.result = reply.ok();
                        self.model.admit(pod);
                    } else {
                        reply.error(100);
                        may_refuse -= 1;
                        self.report.refused_as_full += 1;
                        emptied.push(pod);
                    }
                }
                Pending::Conflict(pod, plugin) => {
                    Reply::of(plugin).error(101);
                    emptied.push(pod);
                }
                Pending::Abandoned(pod, mut plugin) => {
                    plugin.kill().and_then(|()| plugin.wait()).expect("a child can be killed");
                    self.node.del_pod(&pod);
                }
                Pending::Removal(pod, plugin) => {
                    Reply::of(plugin).ok();
                    emptied.push(pod);
                }
                Pending::Check(pod, plugin) => {
                    Reply::of(plugin).ok();
                    self.model.pods.push(pod);
                }
            }
        }
        emptied
    }
}

impl Pending {
    fn pod(&self) -> &Pod {
        let (Self::Add(pod, _)
        | Self::Conflict(pod, _)
        | Self::Abandoned(pod, _)
        | Self::Removal(pod, _)
        | Self::Check(pod, _)) = self;
        pod
    }
}
