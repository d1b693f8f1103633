use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use berth_dataplane::cleanup as today;
use berth_proto::kernel::{self, FIRST_RELEASE_PROTOCOL};
use ipnet::IpNet;

use super::netlink::Link;
use crate::compat::{
    convert::copy,
    model::{attachment::Attachment, kernel::Item},
};

#[deprecated = "kept only for older programs"]
pub enum Thing {
    Veth(Link, Option<Box<Attachment>>),
    Table,
    Filters(Link),
    Qdisc(Link),
    Item(Item),
    Tunnel,
    Flows(Vec<IpNet>),
    Pins(PathBuf),
}

impl Thing {
    fn today(&self) -> today::Thing {
        match self {
            Self::Veth(link, attachment) => {
                today::Thing::Veth(copy(link), attachment.as_deref().map(copy).map(Box::new))
            }
            Self::Table => today::Thing::Table,
            Self::Filters(link) => today::Thing::Filters(copy(link)),
            Self::Qdisc(link) => today::Thing::Qdisc(copy(link)),
            Self::Item(item) => today::Thing::Item(copy(item), FIRST_RELEASE_PROTOCOL),
            Self::Tunnel => today::Thing::Tunnel,
            Self::Flows(addresses) => today::Thing::Flows(addresses.clone()),
            Self::Pins(path) => today::Thing::Pins(path.clone()),
        }
    }
}

impl fmt::Display for Thing {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.today().fmt(formatter)
    }
}

#[deprecated = "kept only for older programs"]
pub struct Cleaner {
    today: today::Cleaner,
    /// The last survey's items with their protocols, which `Thing` has no place for.
    items: Vec<(kernel::Item, u8)>,
    /// Its things that `Thing` cannot name.
    unnamed: Vec<today::Thing>,
}

impl Cleaner {
    pub fn new(bpffs: &Path) -> Result<Self> {
        Ok(Self { today: today::Cleaner::new(bpffs)?, items: Vec::new(), unnamed: Vec::new() })
    }

    pub fn survey(&mut self) -> Vec<Result<Thing>> {
        self.items.clear();
        self.unnamed.clear();
        self.today.survey().into_iter().filter_map(|thing| thing.map(|thing| self.note(thing)).transpose()).collect()
    }

    fn note(&mut self, thing: today::Thing) -> Option<Thing> {
        Some(match thing {
            today::Thing::Veth(link, attachment) => {
                Thing::Veth(link.into(), attachment.map(|it| Box::new((*it).into())))
            }
            today::Thing::Table => Thing::Table,
            today::Thing::Filters(link) => Thing::Filters(link.into()),
            today::Thing::Qdisc(link) => Thing::Qdisc(link.into()),
            today::Thing::Item(item, protocol) => {
                self.items.push((item, protocol));
                Thing::Item(Item::of(item)?)
            }
            today::Thing::Tunnel => Thing::Tunnel,
            thing @ (today::Thing::ProbeDevice | today::Thing::EgressDevice(_) | today::Thing::ArpGuard) => {
                self.unnamed.push(thing);
                return None;
            }
            today::Thing::Flows(addresses) => Thing::Flows(addresses),
            today::Thing::Pins(path) => Thing::Pins(path),
        })
    }

    /// The kinds of item that `Item` cannot name, such as next hops, go with the first one that it can. Such devices
    /// go with the table.
    pub fn remove(&mut self, thing: &Thing) -> Result<()> {
        if let Thing::Item(wanted) = thing {
            let goes = |(item, _): &mut (kernel::Item, u8)| Item::of(*item).is_none_or(|item| item == *wanted);
            for (item, protocol) in self.items.extract_if(.., goes) {
                self.today.remove(&today::Thing::Item(item, protocol))?;
            }
        }
        if let Thing::Table = thing {
            self.unnamed.drain(..).try_for_each(|thing| self.today.remove(&thing))?;
        }
        self.today.remove(&thing.today())
    }
}
