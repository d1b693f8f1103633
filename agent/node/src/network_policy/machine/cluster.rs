//! Takes in what the watches see.

use std::time::Instant;

use berth_api::watch::Name;

use super::Machine;
use crate::network_policy::messages::{Kind, Names, Object, Seen};

impl Machine {
    pub(super) fn see(&mut self, kind: Kind, seen: Seen, now: Instant) {
        match seen {
            Seen::Object(name, object) => self.set(kind, &name, object),
            Seen::Listed(names) => {
                self.retain(kind, &names);
                self.lists.set_listed(kind);
                self.is_coverage_stale = true;
                if kind == Kind::OwnPods {
                    self.addresses.see_list();
                }
                self.review(|_| true);
            }
            Seen::Forbidden(is_forbidden) => self.lists.set_forbidden(kind, is_forbidden, now),
        }
    }

    /// See [`Lists::demand`](crate::network_policy::lists::Lists::demand).
    pub(super) fn demand(&mut self, kind: Kind, is_needed: bool, may_linger: bool, now: Instant) {
        if self.lists.demand(kind, is_needed, may_linger, now) {
            self.retain(kind, &Names::default());
        }
    }

    fn retain(&mut self, kind: Kind, names: &Names) {
        let (directory, policies) = (self.enforcer.directory(), || self.enforcer.policies.names());
        let known: Box<dyn Iterator<Item = (&str, &str)>> = match kind {
            Kind::NetworkPolicies => Box::new(policies().filter(|(namespace, _)| !namespace.is_empty())),
            Kind::ClusterNetworkPolicies => Box::new(policies().filter(|(namespace, _)| namespace.is_empty())),
            Kind::OwnPods => Box::new(self.addresses.names().map(|it| (&*it.namespace, &*it.name))),
            Kind::Namespaces => Box::new(directory.namespace_names().map(|name| ("", name))),
            Kind::Pods => Box::new(directory.pod_names().filter_map(|name| name.split_once('/'))),
            Kind::Nodes => Box::new(directory.node_names().map(|name| ("", name))),
        };
        let gone = known.filter(|(namespace, name)| !names.contains(namespace, name));
        let gone: Vec<_> = gone.map(|(namespace, name)| Name::new(namespace, name)).collect();
        gone.iter().for_each(|name| self.set(kind, name, None));
    }

    fn set(&mut self, kind: Kind, full @ Name { namespace, name }: &Name, object: Option<Object>) {
        macro_rules! only {
            ($variant:path) => {
                if let Some($variant(it)) = object { Some(it) } else { None }
            };
        }
        match kind {
            Kind::NetworkPolicies | Kind::ClusterNetworkPolicies => {
                if self.enforcer.policies.set(namespace, name, only!(Object::Policy).map(|it| *it)) {
                    (self.is_coverage_stale, self.may_forbid_flows) = (true, true);
                    self.review(|it| namespace.is_empty() || it == namespace);
                }
            }
            Kind::Namespaces => {
                let is_relabelled = self.enforcer.directory().namespace(name).is_some() && object.is_some();
                if self.enforcer.set_namespace(name, only!(Object::Namespace)) {
                    self.is_coverage_stale = true;
                    self.may_forbid_flows |= is_relabelled;
                    self.review(|it| it == name);
                }
            }
            Kind::OwnPods => {
                self.addresses.set_pod(full, only!(Object::OwnPod));
                self.identify(full);
                self.unprepared.insert(full.clone());
            }
            Kind::Pods => self.may_forbid_flows |= self.enforcer.set_pod(&full.to_string(), only!(Object::Pod)),
            Kind::Nodes => self.enforcer.set_node(name, only!(Object::Node)),
        }
    }
}
