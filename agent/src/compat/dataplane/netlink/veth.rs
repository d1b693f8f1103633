use anyhow::{Context, Result};
pub use berth_dataplane::netlink::veth::reclaim;
use berth_dataplane::netlink::{pod_end::look_inside, veth as today};
use berth_policy::explain::facts::WayOut;
use berth_proto::{net::Family, status::Drift, wire::Attached};

use super::{
    connection::{Namespace, Netlink},
    link::Link,
};
use crate::compat::{convert::copy, model::attachment::Attachment};

/// It checks and repairs the node's end alone: after ADD, the inside of a pod belongs to the pod.
#[deprecated = "kept only for older programs"]
pub struct Veth<'a> {
    host: &'a mut Netlink,
    attachment: &'a Attachment,
    pub link: Link,
    attached: Attached,
}

impl<'a> Veth<'a> {
    pub fn create(
        host: &'a mut Netlink,
        namespace: Namespace,
        attachment: &'a Attachment,
        clsact: bool,
    ) -> Result<Self> {
        let (attached, link) = today::Veth::create(host, namespace.today, &copy(attachment), clsact)?;
        Ok(Self { host, attachment, link: link.into(), attached })
    }

    pub fn open(host: &'a mut Netlink, attachment: &'a Attachment) -> Result<Option<Self>> {
        let converted = copy(attachment);
        let Some(veth) = today::Veth::open(host, &converted)? else { return Ok(None) };
        let (mut attached, link) = (veth.describe(Vec::new()), veth.link);
        for family in Family::BOTH.into_iter().filter(|family| attachment.addresses.iter().any(|it| family.has(*it))) {
            let inside = look_inside(host, &link, &attachment.sandbox.netns, family.far_away())?;
            attached.gateways.extend(inside.filter(|it| it.way_out == WayOut::Veth).map(|_| family.gateway()));
        }
        Ok(Some(Self { host, attachment, link: link.into(), attached }))
    }

    pub fn drift(&mut self) -> Result<Option<Drift>> {
        self.with_today(|veth| veth.drift())
    }

    pub fn repair(&mut self) -> Result<Vec<Drift>> {
        self.with_today(|veth| veth.repair())
    }

    pub fn describe(&self) -> Attached {
        Attached { host_mac: self.link.mac.to_string(), ..self.attached.clone() }
    }

    fn with_today<T>(&mut self, work: impl FnOnce(&mut today::Veth) -> Result<T>) -> Result<T> {
        let attachment = copy(self.attachment);
        let mut veth = today::Veth::open(self.host, &attachment)?.context("the veth vanished")?;
        veth.entries_were_deleted = true;
        let outcome = work(&mut veth);
        self.link = veth.link.into();
        outcome
    }
}
