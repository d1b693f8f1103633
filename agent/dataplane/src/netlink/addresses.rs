//! Devices' addresses.

use std::net::IpAddr;

use berth_proto::net::Family;
use netlink_packet_route::{
    RouteNetlinkMessage as Rtm,
    address::{AddressAttribute, AddressFlags, AddressHeader, AddressMessage, AddressScope, CacheInfo},
};
use nix::errno::Errno;
use rtnetlink::packet_core::{Emitable, NLM_F_CREATE, NLM_F_REPLACE};

use super::connection::{Netlink, address_family};
use crate::socket::{Message, Result, typed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    /// IPv6 takes any address as a source unless it is deprecated, so this one is.
    Secondary,
    /// It answers, but the host never picks it as a source.
    Gateway,
}

/// For a host address, which brings no route to a subnet.
pub(super) fn message(device: u32, address: IpAddr) -> AddressMessage {
    let family = Family::of(address);
    let mut message = AddressMessage::default();
    message.header.family = address_family(family);
    message.header.prefix_len = family.pick(32, 128);
    message.header.index = device;
    message.attributes = vec![AddressAttribute::Local(address), AddressAttribute::Address(address)];
    message
}

fn read(message: Message) -> Option<(AddressHeader, IpAddr)> {
    let header = AddressHeader::parse(message.payload()).ok()?;
    let attributes = message.attributes(header.buffer_len());
    // On a point-to-point device, `IFA_ADDRESS` is the other end's.
    match [libc::IFA_LOCAL, libc::IFA_ADDRESS].iter().find_map(|kind| typed(attributes, &[*kind]).next())? {
        AddressAttribute::Local(address) | AddressAttribute::Address(address) => Some((header, address)),
        _ => None,
    }
}

impl Netlink {
    /// Device indexes and their addresses, here or in the namespace with the given id.
    pub fn addresses(&mut self, namespace: Option<i32>) -> Result<Vec<(u32, IpAddr)>> {
        self.list_addresses(&Family::BOTH, 0, namespace)
    }

    pub(super) fn addresses_of(&mut self, device: u32, namespace: Option<i32>) -> Result<Vec<IpAddr>> {
        Ok(self.list_addresses(&Family::BOTH, device, namespace)?.into_iter().map(|(_, address)| address).collect())
    }

    pub(super) fn has_address(&mut self, device: u32, address: IpAddr) -> Result<bool> {
        Ok(self.list_addresses(&[Family::of(address)], device, None)?.contains(&(device, address)))
    }

    /// Device 0 stands for all.
    fn list_addresses(
        &mut self,
        families: &[Family],
        device: u32,
        namespace: Option<i32>,
    ) -> Result<Vec<(u32, IpAddr)>> {
        let mut all = Vec::new();
        for &family in families {
            match self.dump_addresses(family, device, namespace) {
                // A kernel without IPv6 hands the request to another family, which refuses it.
                Err(error) if family == Family::V6 && error.errno != Errno::EAGAIN => {}
                addresses => all.extend(addresses?.into_iter().map(|(header, address)| (header.index, address))),
            }
        }
        Ok(all)
    }

    pub(crate) fn dump_addresses(
        &mut self,
        family: Family,
        device: u32,
        namespace: Option<i32>,
    ) -> Result<Vec<(AddressHeader, IpAddr)>> {
        let mut request = AddressMessage::default();
        (request.header.family, request.header.index) = (address_family(family), device);
        request.attributes.extend(namespace.map(AddressAttribute::TargetNetNsId));
        self.dump(Rtm::GetAddress(request), |message| read(message).filter(|(_, address)| family.has(*address)))
    }

    pub(super) fn add_address(&mut self, device: u32, address: IpAddr, role: Role) -> Result<()> {
        let (family, mut message) = (Family::of(address), message(device, address));
        let flags = family.pick(AddressFlags::empty(), AddressFlags::Nodad | AddressFlags::Noprefixroute);
        message.attributes.push(AddressAttribute::Flags(flags));
        match (family, role) {
            (Family::V4, Role::Gateway) => message.header.scope = AddressScope::Host,
            (Family::V6, Role::Secondary) => {
                let mut lifetimes = CacheInfo::default();
                (lifetimes.ifa_preferred, lifetimes.ifa_valid) = (0, u32::MAX);
                message.attributes.push(AddressAttribute::CacheInfo(lifetimes));
            }
            _ => {}
        }
        self.change(Rtm::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
    }
}
