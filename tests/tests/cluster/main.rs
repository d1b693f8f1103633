//! berth on real Kubernetes. A cluster is slow to start, so many scenarios share each.

mod api_faults;
mod cloud_provider;
mod egress;
mod install;
mod kubeadm;
mod kubectl;
mod masquerade_only;
mod network_policy;
mod nodes;
mod outages;
mod policy;
mod reports;
mod traffic;
mod workstation;
