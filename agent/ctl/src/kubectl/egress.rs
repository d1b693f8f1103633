//! What `kubectl berth status` and the doctor say of EgressPolicies.

use anyhow::Result;
use berth_api::{
    crd::{AddressInUse, EgressPolicy},
    lenient::Lenient,
    objects::MetadataExt,
};
use berth_proto::{
    condition::{ALLOCATED, Conditions, PROGRAMMED},
    findings::{Finding, Severity},
    list,
};
use serde::Serialize;

use super::tool::Kubectl;

#[derive(Serialize)]
pub struct PolicyRow {
    pub name: String,
    addresses: Vec<AddressInUse>,
    pub conditions: Conditions,
}

pub fn gather(kubectl: &Kubectl) -> Result<Vec<PolicyRow>> {
    let row = |Lenient(EgressPolicy { metadata, status, .. })| {
        let status = status.unwrap_or_default();
        PolicyRow { name: metadata.name().into(), addresses: status.addresses, conditions: status.conditions }
    };
    Ok(kubectl.list(&["egresspolicies.berth.dev"])?.into_iter().map(row).collect())
}

impl PolicyRow {
    pub fn gateways(&self) -> String {
        list(self.addresses.iter().map(|it| format!("{} on {}", it.address, it.node.as_deref().unwrap_or("no node"))))
    }

    pub fn finding(&self) -> Option<Finding> {
        let name = &self.name;
        let cause = [ALLOCATED, PROGRAMMED].into_iter().find_map(|kind| match self.conditions.get(kind) {
            None => Some(format!("the controller has not seen the EgressPolicy {name}")),
            Some(it) => {
                (!it.holds()).then(|| format!("the EgressPolicy {name} is not {kind} ({}): {}", it.reason, it.message))
            }
        })?;
        Some(Finding::new(Severity::Fault, cause, format!("see `kubectl describe egresspolicy {name}`")).of("egress"))
    }
}
