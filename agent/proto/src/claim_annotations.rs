//! The annotations by which a pod names claims. The plugin, the agent and the controller all read them here.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    clip, digest, hex,
    names::{fit, is_name},
};

pub const CLAIM: &str = "berth.dev/claim";
pub const CLASS: &str = "berth.dev/class";
pub const OVN_IPAM_CLAIM: &str = "k8s.ovn.org/primary-udn-ipamclaim";
pub const DEFAULT_NETWORK: &str = "v1.multus-cni.io/default-network";
/// Every annotation that [`Wants::read`] looks at.
pub const ANNOTATIONS: [&str; 4] = [CLAIM, CLASS, OVN_IPAM_CLAIM, DEFAULT_NETWORK];
/// The most names in one annotation.
pub const MAX_NAMES: usize = 16;

/// What a pod's annotations ask for. An ordinary pod's is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    pub claims: Vec<String>,
    pub classes: Vec<String>,
    pub ipam_claim: Option<String>,
}

/// What the names of the claims made for a pod depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodIdentity {
    pub name: String,
    /// As the runtime knows it, which for a static pod is not its mirror's.
    pub uid: String,
    /// Whether it fills a StatefulSet's slot.
    pub is_slot: bool,
}

impl PodIdentity {
    /// The claim that `berth.dev/class` makes.
    pub fn claim_for(&self, class: &str) -> String {
        match self.is_slot {
            true => fit(format!("{}.{class}", self.name)),
            false => fit(format!("{}.{class}.{}", self.name, hex(&digest::<4>(&[self.uid.as_bytes()])))),
        }
    }
}

impl Wants {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, String> {
        let names = |key| names(key, annotations.get(key).map_or("", String::as_str));
        let selected = annotations.get(DEFAULT_NETWORK).map(|text| claim_reference(text)).transpose()?.flatten();
        let ipam_claim = match selected {
            Some(name) => Some(checked(DEFAULT_NETWORK, &name)?),
            None => {
                let name = annotations.get(OVN_IPAM_CLAIM).map(|name| name.trim()).filter(|name| !name.is_empty());
                name.map(|name| checked(OVN_IPAM_CLAIM, name)).transpose()?
            }
        };
        Ok(Self { claims: names(CLAIM)?, classes: names(CLASS)?, ipam_claim })
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The IPClaims that the pod names, then those made for it. Those behind its IPAMClaim follow them.
    pub fn claim_names(&self, pod: &PodIdentity) -> Vec<String> {
        let made = self.classes.iter().map(|class| pod.claim_for(class)).filter(|name| !self.claims.contains(name));
        self.claims.iter().cloned().chain(made).collect()
    }
}

fn names(key: &str, text: &str) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        if !names.iter().any(|known| known == name) {
            names.push(checked(key, name)?);
        }
        if names.len() > MAX_NAMES {
            return Err(format!("the annotation {key} has more than {MAX_NAMES} names"));
        }
    }
    Ok(names)
}

fn checked(key: &str, name: &str) -> Result<String, String> {
    match is_name(name) {
        true => Ok(name.into()),
        false => Err(format!("the annotation {key} holds {:?}, which is not an object's name", clip(name, 64))),
    }
}

/// Multus also takes a bare network name here, which refers to no claim.
fn claim_reference(text: &str) -> Result<Option<String>, String> {
    if !text.trim_start().starts_with(['{', '[']) {
        return Ok(None);
    }
    let parsed: Value =
        serde_json::from_str(text).map_err(|error| format!("the annotation {DEFAULT_NETWORK} is not JSON: {error}"))?;
    let element = match parsed.as_array().map(Vec::as_slice) {
        None => &parsed,
        Some([]) => return Ok(None),
        Some([only]) => only,
        Some(_) => return Err(format!("the annotation {DEFAULT_NETWORK} must select one network")),
    };
    Ok(element["ipam-claim-reference"].as_str().filter(|name| !name.is_empty()).map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(annotations: &[(&str, &str)]) -> Result<Wants, String> {
        Wants::read(&annotations.iter().map(|(key, text)| (key.to_string(), text.to_string())).collect())
    }

    #[test]
    fn a_slots_claim_outlasts_its_pod_and_any_other_pods_does_not() {
        let wants = read(&[(CLAIM, "a, b,a"), (CLASS, "fixed")]).unwrap();
        let pod = |uid: &str, is_slot| PodIdentity { name: "web-0".into(), uid: uid.into(), is_slot };
        assert_eq!(wants.claim_names(&pod("1", true)), ["a", "b", "web-0.fixed"]);
        assert_eq!(wants.claim_names(&pod("1", true)), wants.claim_names(&pod("2", true)));
        assert_ne!(wants.claim_names(&pod("1", false)), wants.claim_names(&pod("2", false)));
    }

    #[test]
    fn the_network_selections_reference_wins_as_an_object_or_a_list() {
        for (selection, claim) in [
            (r#"{"ipam-claim-reference": "new"}"#, "new"),
            (r#"[{"name": "n", "ipam-claim-reference": "new"}]"#, "new"),
            (r#"[{"name": "n"}]"#, "old"),
            ("kube-system/net", "old"),
        ] {
            let wants = read(&[(OVN_IPAM_CLAIM, "old"), (DEFAULT_NETWORK, selection)]).unwrap();
            assert_eq!(wants.ipam_claim.as_deref(), Some(claim), "{selection}");
        }
    }

    #[test]
    fn bad_annotations_are_named() {
        let many = (0..=MAX_NAMES).map(|n| format!("c{n},")).collect::<String>();
        for bad in
            [(CLAIM, "../x"), (CLASS, "Big"), (CLASS, &many), (DEFAULT_NETWORK, "[{},{}]"), (DEFAULT_NETWORK, "{")]
        {
            assert!(read(&[bad]).unwrap_err().contains(bad.0), "{bad:?}");
        }
    }
}
