//! berth on real Kubernetes. A cluster is slow to start, so many scenarios share each.

mod api_faults;
mod cloud_provider;
mod egress;
// Tests start in the order of their names, and this one is the longest.
mod failures;
mod history;
mod install;
mod kubeadm;
mod kubectl;
mod masquerade_only;
mod network_policy;
mod nodes;
mod policy;
mod reports;
mod traffic;
mod tutorial;
mod workstation;
