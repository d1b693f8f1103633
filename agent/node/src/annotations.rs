//! Finds a pod's annotations in the watch of Pods when the caller passes none, as Multus and cri-dockerd do.

use berth_proto::{annotations::Annotations, wire::Add};

use crate::{attach::Setback, owner::Owner};

impl Owner {
    pub(super) fn annotate(&self, add: &mut Add) -> Result<(), Setback> {
        let Some(pod) = add.sandbox.pod.as_ref().filter(|_| add.lacks_annotations && !self.holds.is_standalone) else {
            return Ok(());
        };
        let known = self.blocks.pods.as_ref().and_then(|pods| pods.get(&(pod.namespace.clone(), pod.name.clone())));
        let mut annotations = match known.filter(|known| pod.uid.is_empty() || known.uid == pod.uid) {
            Some(known) => known.annotations.clone(),
            // Going ahead could give a block's address to a pod that has a claim.
            None if pod.is_from_the_api() => {
                return Err(Setback::NotYet("the API server to show the pod, since the caller passed no annotations"));
            }
            None => Annotations::default(),
        };
        // A pod's addresses go to its first attachment, and a second network gives it ordinary ones.
        let is_second =
            || self.ledger.attachments().any(|it| it.key.container_id == add.key.container_id && it.key != add.key);
        if annotations.asks_for_addresses() && is_second() {
            annotations = Annotations { fast_path: annotations.fast_path, ..Annotations::default() };
        }
        annotations.apply(add)?;
        add.lacks_annotations = false;
        Ok(())
    }
}
