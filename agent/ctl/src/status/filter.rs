//! Which attachments and events `berth status` shows.

use std::net::IpAddr;

use berth_proto::status::{AttachmentStatus, Event, Status};
use ipnet::IpNet;
use serde_json::Value;

#[derive(Debug, Default, clap::Args)]
pub struct Filter {
    /// Only pods with this text in their name, container ID, host interface or address. If the text is an address or
    /// a CIDR, only pods with that address, or with an address in that CIDR.
    text: Option<String>,

    /// Only pods in this namespace.
    #[arg(short, long)]
    namespace: Option<String>,

    /// Only pods that are not Allocated or not Programmed.
    #[arg(long)]
    faulty: bool,
}

impl Filter {
    pub fn is_set(&self) -> bool {
        self.text.is_some() || self.namespace.is_some() || self.faulty
    }

    pub fn keeps(&self, attachment: &AttachmentStatus) -> bool {
        let AttachmentStatus { pod, key, host_interface, addresses, .. } = attachment;
        self.is_in_namespace(pod)
            && (!self.faulty || attachment.fault().is_some())
            && self.matches(&[pod, &key.container_id, host_interface], addresses)
    }

    pub fn keeps_event(&self, Event { pod, message, .. }: &Event) -> bool {
        let words = message.split([' ', ',', '(', ')']).map(|word| word.trim_end_matches([':', ';', '.']));
        self.is_in_namespace(pod) && self.matches(&[pod, message], &words.flat_map(str::parse).collect::<Vec<_>>())
    }

    fn is_in_namespace(&self, pod: &str) -> bool {
        self.namespace.as_deref().is_none_or(|wanted| pod.split_once('/').is_some_and(|(it, _)| it == wanted))
    }

    fn matches(&self, names: &[&str], addresses: &[IpAddr]) -> bool {
        let Some(text) = self.text.as_deref().map(str::to_lowercase) else { return true };
        // As text, 10.0.0.1 would also find 10.0.0.17.
        match text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            Ok(range) => addresses.iter().any(|address| range.contains(address)),
            Err(_) => {
                names.iter().any(|name| name.to_lowercase().contains(&text))
                    || addresses.iter().any(|address| address.to_string().contains(&text))
            }
        }
    }

    /// Works on the document that `status` was read from, so that a later agent's fields stay.
    pub fn narrow(&self, mut document: Value, status: &Status) -> Value {
        let mut retain = |list: &str, kept: &mut dyn Iterator<Item = bool>| {
            if let Some(Value::Array(items)) = document.get_mut(list) {
                items.retain(|_| kept.next() == Some(true));
            }
        };
        retain("attachments", &mut status.attachments.iter().map(|it| self.keeps(it)));
        retain("events", &mut status.events.iter().map(|it| self.keeps_event(it)));
        document
    }
}
