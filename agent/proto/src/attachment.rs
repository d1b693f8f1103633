//! One interface of one container, and the names that follow from it.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{clip, digest, hex, net::Mac};

/// The start of every host-side veth's name.
pub const VETH_PREFIX: &str = "berth";
/// The longest ID that leaves room for the addresses in a link's alias.
pub const MAX_CONTAINER_ID: usize = 160;

/// What CNI calls an attachment's identity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    #[serde(rename = "containerID")]
    pub container_id: String,
    pub ifname: String,
}

impl Key {
    /// Applies the CNI specification's rules and the kernel's.
    pub fn check(&self) -> Result<(), String> {
        let Self { container_id: id, ifname } = self;
        let id_is_valid = id.len() <= MAX_CONTAINER_ID
            && id.starts_with(|first: char| first.is_ascii_alphanumeric())
            && id.chars().all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter));
        if !id_is_valid {
            return Err(format!(
                "CNI_CONTAINERID {:?} must be 1 to {MAX_CONTAINER_ID} letters, digits, '_', '.' or '-', starting with a letter or digit",
                clip(id, 80)
            ));
        }
        // The kernel would fill in a '%d' and so make an interface of another name.
        let ifname_is_valid = (1..16).contains(&ifname.len())
            && !matches!(ifname.as_str(), "." | "..")
            && ifname.chars().all(|letter| letter.is_ascii_graphic() && !"/:%".contains(letter));
        if !ifname_is_valid {
            return Err(format!(
                "CNI_IFNAME {:?} must be 1 to 15 ASCII characters without '/', ':', '%' or spaces",
                clip(ifname, 80)
            ));
        }
        Ok(())
    }

    fn hash(&self) -> [u8; 5] {
        digest(&[self.container_id.as_bytes(), self.ifname.as_bytes()])
    }

    pub fn host_interface(&self) -> String {
        format!("{VETH_PREFIX}{}", hex(&self.hash()))
    }

    pub fn host_mac(&self) -> Mac {
        Mac::local(1, self.hash())
    }

    pub fn pod_mac(&self) -> Mac {
        Mac::local(2, self.hash())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.container_id, self.ifname)
    }
}

/// Whether [`Key::host_interface`] could have given `name`.
pub fn is_host_interface(name: &str) -> bool {
    name.strip_prefix(VETH_PREFIX)
        .is_some_and(|hash| hash.len() == 10 && hash.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    /// Empty when the runtime gave none, or the attachment was recovered from the kernel.
    #[serde(default)]
    pub uid: String,
}

impl PodRef {
    /// Whether the API server made the UID. The kubelet gives a static pod a plain digest instead.
    pub fn is_from_the_api(&self) -> bool {
        self.uid.split('-').map(str::len).eq([8, 4, 4, 4, 12])
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// The CNI network that an attachment belongs to. It is empty for the installed network, `berth`, and so for
/// every record that names none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network(pub String);

impl Network {
    /// A digest stands for a name that would not fit in a link's alias.
    pub fn named(name: &str) -> Self {
        Self(match name {
            "berth" => String::new(),
            _ if name.len() <= 8 && name.bytes().all(|byte| byte.is_ascii_graphic()) => name.into(),
            _ => format!("#{}", hex(&digest::<4>(&[name.as_bytes()]))),
        })
    }
}

/// What the runtime says of a pod, beside its addresses. New fields need a default: this is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sandbox {
    pub netns: String,
    pub network: Network,
    pub pod: Option<PodRef>,
    pub opted_out: bool,
    pub shaped: bool,
    /// Tells one run of the plugin from another, so that it can repeat or undo its own ADD alone.
    pub attempt: String,
}

impl Sandbox {
    /// Why the pod must stay off the fast path, if it must.
    pub fn barred(&self) -> Option<Hooking> {
        self.opted_out.then_some(Hooking::OptedOut).or(self.shaped.then_some(Hooking::Shaped))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    #[serde(flatten)]
    pub key: Key,
    pub addresses: Vec<IpAddr>,
    /// What claims give it, one for each of `addresses`. Empty when those are from the node's blocks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claimed: Vec<IpNet>,
    pub mtu: u32,
    #[serde(flatten)]
    pub sandbox: Sandbox,
}

impl fmt::Display for Attachment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sandbox.pod {
            Some(pod) => write!(formatter, "pod {pod} (container {})", self.key),
            None => write!(formatter, "container {}", self.key),
        }
    }
}

/// Whether the fast path's programs are on a pod's veth, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hooking {
    Hooked,
    Pending,
    OptedOut,
    Shaped,
    #[serde(other)]
    Off,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: &str, ifname: &str) -> Key {
        Key { container_id: id.into(), ifname: ifname.into() }
    }

    #[test]
    fn a_veth_name_fits_the_kernel_and_is_recognised() {
        let name = key("c1", "eth0").host_interface();
        assert_eq!(name.len(), 15);
        assert!(is_host_interface(&name));
        assert!(!is_host_interface("berth-vxlan0000"));
        assert_ne!(key("c", "1eth0").host_interface(), name);
    }

    #[test]
    fn keys_that_could_escape_a_path_or_an_alias_are_refused() {
        assert_eq!(key("a.b_c-1", "net1").check(), Ok(()));
        for (id, ifname) in [("", "e"), ("../x", "e"), ("a b", "e"), ("a", ""), ("a", ".."), ("a", "e%d"), ("a", "a/b")]
        {
            assert!(key(id, ifname).check().is_err(), "{id} {ifname}");
        }
        assert!(key(&"a".repeat(161), "eth0").check().is_err());
    }
}
