//! Finds the pools whose addresses kube-proxy takes for outside clients.

use anyhow::Result;
use berth_api::{crd::IPPool, names::NAMESPACE, objects::MetadataExt};
use berth_proto::{
    findings::{Finding, Severity},
    list,
    net::Family,
};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{objects::each, tool::Kubectl};

/// How kube-proxy tells pods from other clients.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    #[serde(rename = "clusterCIDR")]
    cluster_cidr: String,
    #[serde(rename = "detectLocalMode")]
    mode: String,
}

impl Settings {
    /// From the ConfigMap of kubeadm or of EKS, else from the flags of its DaemonSet or of one static pod.
    pub fn gather(kubectl: &Kubectl) -> Result<Self> {
        let named = |kind, name| kubectl.get_if_exists::<Value>(&[kind, "--namespace", NAMESPACE, name]);
        for (name, key) in [("kube-proxy", "config.conf"), ("kube-proxy-config", "config")] {
            if let Some(text) = named("configmap", name)?.unwrap_or_default()["data"][key].as_str() {
                return Ok(serde_saphyr::from_str(text).unwrap_or_default());
            }
        }
        if let Some(set) = named("daemonset", "kube-proxy")? {
            return Ok(Self::from_flags(&set["spec"]["template"]["spec"]));
        }
        for label in ["component", "k8s-app"] {
            let path = format!("/api/v1/namespaces/{NAMESPACE}/pods?limit=1&labelSelector={label}%3Dkube-proxy");
            let pods: Value = serde_json::from_str(&kubectl.text(&["get", "--raw", &path])?)?;
            if let Some(pod) = each(&pods["items"]).next() {
                return Ok(Self::from_flags(&pod["spec"]));
            }
        }
        Ok(Self::default())
    }

    /// The flags may be within a shell's command line.
    fn from_flags(pod: &Value) -> Self {
        let parts = each(&pod["containers"]).flat_map(|it| each(&it["command"]).chain(each(&it["args"])));
        let words: Vec<&str> = parts.filter_map(Value::as_str).flat_map(|it| it.split([' ', '=', '\n'])).collect();
        let value =
            |flag| words.windows(2).rfind(|pair| pair[0] == flag).map(|pair| pair[1].trim_matches(['"', '\'']).into());
        Self {
            cluster_cidr: value("--cluster-cidr").unwrap_or_default(),
            mode: value("--detect-local-mode").unwrap_or_default(),
        }
    }

    pub fn finding(&self, pools: &[IPPool]) -> Option<Finding> {
        let ranges: Vec<IpNet> = self.cluster_cidr.split(',').filter_map(|it| it.trim().parse().ok()).collect();
        // With no range of a family, it takes every client of that family for a pod.
        let is_outside = |pool: &IpNet| {
            ranges.iter().any(|it| Family::of(it.addr()).has(pool.addr())) && !ranges.iter().any(|it| it.contains(pool))
        };
        let (setting, is_missed): (String, &dyn Fn(&IpNet) -> bool) = match self.mode.as_str() {
            "" | "ClusterCIDR" => (format!("--cluster-cidr {}", list(&ranges)), &is_outside),
            "NodeCIDR" => ("--detect-local-mode NodeCIDR".into(), &|_| true),
            _ => return None,
        };
        // A carved pool lies within its parent.
        let missed =
            pools.iter().filter(|pool| pool.metadata.owner_references.is_none() && is_missed(&pool.spec.cidr.0));
        let missed = list(missed.take(5).map(|pool| format!("{} ({})", pool.metadata.name(), pool.spec.cidr)));
        let cause = format!(
            "kube-proxy's {setting} does not cover the pool {missed}, so Services hide the source address of that \
             pool's pods"
        );
        let cure = "widen it, or run kube-proxy with --detect-local-mode InterfaceNamePrefix --pod-interface-name-prefix berth";
        (!missed.is_empty()).then(|| Finding::new(Severity::Warning, cause, cure).of("kube-proxy"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_is_missed_only_by_a_range_of_its_own_family() {
        let pool = json!({"metadata": {"name": "lan"}, "spec": {"cidr": "10.9.0.0/24", "classNames": ["lan"]}});
        let pools = [serde_json::from_value(pool).unwrap()];
        for (command, is_missed) in [
            (json!(["kube-proxy", "--cluster-cidr=10.244.0.0/16,fd00::/48"]), true),
            (json!(["sh", "-c", "exec kube-proxy --cluster-cidr '10.244.0.0/16' --v=2"]), true),
            (json!(["kube-proxy", "--cluster-cidr", "10.0.0.0/8"]), false),
            (json!(["kube-proxy", "--cluster-cidr=fd00::/48"]), false),
            (json!(["kube-proxy", "--detect-local-mode=NodeCIDR"]), true),
            (json!(["kube-proxy", "--cluster-cidr=10.244.0.0/16", "--detect-local-mode=InterfaceNamePrefix"]), false),
        ] {
            let settings = Settings::from_flags(&json!({"containers": [{"command": command}]}));
            assert_eq!(settings.finding(&pools).is_some(), is_missed, "{command}");
        }
    }
}
