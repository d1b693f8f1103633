//! Decides whether an ADD may go ahead, and with which addresses. This is where the features meet.

use std::net::IpAddr;

use berth_ipam::Pods;
use berth_proto::{
    alias,
    annotations::Annotations,
    attachment::Attachment,
    net::interface_address,
    wire::{Add, Code},
};

use super::context::Context;
use crate::{
    attachments::{
        flushes::Flushes,
        messages::{NotAdmitted, Wait},
    },
    blocks::{Blocks, reserved::Reserved},
    claims::Claims,
    egress::Egress,
    routing::messages::PodMtu,
};

pub struct Admission<'a> {
    /// The Pods on this node. None until they are listed, and for ever without a cluster.
    pub pods: Option<&'a Pods>,
    pub is_standalone: bool,
    pub are_rules_in_force: bool,
    /// Whether a DEL is under way, which may free an address.
    pub is_removing: bool,
    /// None until the host has been surveyed.
    pub mtu: Option<&'a PodMtu>,
    pub blocks: &'a mut Blocks,
    pub reserved: &'a Reserved,
    pub claims: &'a mut Claims,
    pub egress: &'a mut Egress,
    pub flushes: &'a mut Flushes,
}

impl Admission<'_> {
    /// The attachment to make. An ADD that must wait comes here again when what it waits for has changed.
    pub fn admit(&mut self, add: &mut Add, cx: &mut Context) -> Result<Attachment, NotAdmitted> {
        self.find_annotations(add, cx)?;
        if !add.names_claims && add.requested.is_empty() && self.blocks.expects_block(cx) {
            return Err(Wait::Block.into());
        }
        if let Some(lack) = self.blocks.lacks_block(&cx.ledger).filter(|_| !add.names_claims) {
            return Err(Code::TRY_LATER.because(lack.message).into());
        }
        if !self.are_rules_in_force {
            return Err(Wait::Rules.into());
        }
        let mtu = self.mtu.ok_or(Wait::Survey)?;
        self.egress.admit(add, cx)?;
        let (addresses, claimed) = if add.names_claims {
            let claimed = self.claims.take(add, cx)?;
            (claimed.iter().map(interface_address).collect(), claimed)
        } else {
            (self.pick_from_blocks(add, cx)?, Vec::new())
        };
        if self.flushes.hasten(&addresses, cx) {
            return Err(Wait::Flush.into());
        }
        if addresses.iter().any(|address| cx.ledger.cooling.contains(address)) {
            return Err(Wait::Cooldown.into());
        }
        let mtu = mtu.for_addresses(&addresses)?;
        let attachment = Attachment { key: add.key.clone(), addresses, claimed, mtu, sandbox: add.sandbox.clone() };
        if alias::encode(&attachment).len() > alias::MAX_ALIAS {
            let why = "the pod's addresses do not fit in its veth's alias; name fewer claims";
            return Err(Code::INVALID_CONFIG.because(why).into());
        }
        Ok(attachment)
    }

    fn pick_from_blocks(&self, add: &Add, cx: &Context) -> Result<Vec<IpAddr>, NotAdmitted> {
        if self.blocks.are_unconfirmed() {
            return Err(Wait::Confirmation.into());
        }
        match self.blocks.pick(&cx.ledger, &add.requested) {
            Err(failure) if self.is_removing && [Code::FULL, Code::TAKEN].contains(&failure.code) => {
                Err(Wait::Removal.into())
            }
            picked => {
                let picked = picked?;
                self.reserved.check(&picked)?;
                Ok(picked)
            }
        }
    }

    /// Takes a pod's annotations from the watch of Pods when the caller passes none, as Multus and cri-dockerd do.
    fn find_annotations(&self, add: &mut Add, cx: &Context) -> Result<(), NotAdmitted> {
        let Some(pod) = add.sandbox.pod.as_ref().filter(|_| add.lacks_annotations && !self.is_standalone) else {
            return Ok(());
        };
        let known = self.pods.and_then(|pods| pods.get(&(pod.namespace.clone(), pod.name.clone())));
        let mut annotations = match known.filter(|known| pod.uid.is_empty() || known.uid == pod.uid) {
            Some(known) => known.annotations.clone(),
            // Going ahead could give a block's address to a pod that has a claim.
            None if pod.is_from_the_api() => return Err(Wait::Pod.into()),
            None => Annotations::default(),
        };
        // A pod's addresses go to its first attachment, and a second network gives it ordinary ones.
        let is_second =
            || cx.ledger.attachments().any(|it| it.key.container_id == add.key.container_id && it.key != add.key);
        if annotations.asks_for_addresses() && is_second() {
            annotations = Annotations { fast_path: annotations.fast_path, ..Annotations::default() };
        }
        annotations.apply(add)?;
        add.lacks_annotations = false;
        Ok(())
    }
}
