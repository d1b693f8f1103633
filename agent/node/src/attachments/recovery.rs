//! At the start, takes the kernel's word for which attachments are live. Pure.

use std::collections::BTreeMap;

use berth_ipam::Ledger;
use berth_proto::{alias, attachment::Attachment, reason::Reason};

use crate::health::update::Update;

/// A veth that has one of berth's names.
pub struct FoundVeth {
    pub name: String,
    pub alias: String,
    pub mtu: u32,
    pub is_running: bool,
}

#[derive(Default)]
pub struct Recovery {
    /// The veths to delete before any ADD is served.
    pub strays: Vec<String>,
    pub updates: Vec<Update>,
}

pub fn recover(ledger: &mut Ledger, veths: Vec<FoundVeth>) -> Recovery {
    let stored: BTreeMap<String, &Attachment> = ledger.attachments().map(|it| (it.key.host_interface(), it)).collect();
    let (mut live, mut recovery) = (Vec::new(), Recovery::default());
    for veth in veths {
        let recorded = alias::decode(&veth.alias, veth.mtu).filter(|it| it.key.host_interface() == veth.name);
        match recorded.or_else(|| stored.get(&veth.name).copied().cloned()) {
            Some(attachment) => live.push(attachment),
            // An ADD that was cut short before it set the alias, and so before any address.
            None if veth.alias.is_empty() && !veth.is_running => recovery.strays.push(veth.name),
            None => {
                let message = format!("the agent has no record of the veth {}, and leaves it alone", veth.name);
                recovery.updates.push(Update::Warning { pod: None, reason: Reason::UnknownLink, message });
            }
        }
    }
    for (attachment, conflict) in ledger.recover(live) {
        let message = format!("cut off {attachment}: {conflict}");
        recovery.strays.push(attachment.key.host_interface());
        recovery.updates.push(Update::PodFailed { pod: attachment.sandbox.pod, reason: Reason::LinkGone, message });
    }
    recovery
}
