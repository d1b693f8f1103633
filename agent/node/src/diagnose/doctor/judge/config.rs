//! Configuration that does not do what its author meant.

use berth_policy::masquerade::{PRIVATE, Policy};
use berth_proto::{
    condition::POLICY_VALID,
    findings::{
        Finding, RENAME_KEY,
        Severity::{Fault, Warning},
    },
    list,
    notice::Topic,
    reason::Reason,
};

use super::agent::of_condition;
use crate::{
    cni_install::others::{MULTUS_CURE, is_multus},
    diagnose::doctor::facts::Facts,
};

pub fn cni(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    for (place, config) in facts.cni_configs.iter().enumerate().filter(|(_, it)| !it.calls_berth) {
        let (path, plugins) =
            (&config.path, if config.plugins.is_empty() { "unreadable".into() } else { list(&config.plugins) });
        let cure = match config.plugins.iter().any(|plugin| is_multus(plugin)) {
            true => MULTUS_CURE.into(),
            false => format!("uninstall that plugin, and move {path} out of the folder"),
        };
        if place == 0 {
            let cause =
                format!("the runtime uses {path} ({plugins}), which comes first by name, so new pods do not get berth");
            found.push(Finding::new(Fault, cause, format!("{cure}; then replace the pods that it networked")));
        } else if config.plugins != ["loopback"] {
            let cause = format!(
                "{path} ({plugins}) belongs to another plugin, and the runtime falls back to it if berth's conflist is \
                 deleted"
            );
            found.push(Finding::new(Warning, cause, cure));
        }
    }
    found
}

pub fn masquerade(facts: &Facts) -> Vec<Finding> {
    let Ok(status) = &facts.agent else { return Vec::new() };
    let condition = status.conditions.get(POLICY_VALID);
    let mut found: Vec<_> =
        condition.filter(|it| it.reason == Reason::Invalid).map(|it| of_condition(facts, it)).into_iter().collect();
    let cure = "correct the masquerade config; `berth check-config` validates it offline";
    // The warnings are of the last good config, which a refused one has replaced.
    let warnings = if found.is_empty() { status.policy.warnings.as_slice() } else { &[] };
    found.extend(warnings.iter().map(|warning| Finding::new(Warning, warning, cure)));
    let misnamed = facts.notices.iter().filter(|(topic, _)| *topic == Topic::ConfigMapKey);
    found.extend(misnamed.map(|(_, notice)| Finding::new(Fault, &notice.cause, RENAME_KEY)));
    if let Some((path, alike)) =
        facts.lookalikes.as_ref().filter(|_| condition.is_some_and(|it| it.reason == Reason::Defaults))
    {
        found.extend(alike.iter().map(|other| {
            let cause = format!("there is no config at {path}, so the defaults apply and {other} is ignored");
            Finding::new(
                Fault,
                cause,
                "rename it; in a ConfigMap volume, set `items: [{key: config, path: ip-masq-agent}]`",
            )
        }));
    }
    found
}

/// Networks behind the private ranges seldom route addresses outside them back.
pub fn public_pods(facts: &Facts) -> Vec<Finding> {
    let has_defaults = match &facts.agent {
        Ok(status) => status.policy.source == "defaults",
        Err(_) => facts.exempt == Policy::default().exempt_ranges(),
    };
    let is_public =
        |block: &&ipnet::IpNet| block.addr().is_ipv4() && !PRIVATE.iter().any(|range| range.contains(*block));
    let public: Vec<_> = facts.blocks.iter().filter(is_public).collect();
    if !has_defaults || public.is_empty() {
        return Vec::new();
    }
    let cause = format!(
        "pods in {} are outside RFC 1918, and by default reach {} unmasqueraded; hosts there may have no route back",
        list(public),
        list(PRIVATE)
    );
    let cure = "exempt only the ranges that have a route back to the pods, or none: `kubectl -n kube-system create \
        configmap ip-masq-agent --from-literal=config='nonMasqueradeCIDRs: []'`";
    vec![Finding::new(Warning, cause, cure)]
}
