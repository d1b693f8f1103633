use std::net::IpAddr;

pub use berth_policy::explain::facts::{Effect, Hop, LocalPod, Matched, Obstacle, Service, Way};
pub use berth_proto::explain::{Explanation, Flow, Offload, Outcome, Question, Step, TCP, UDP, parse_destination};
use berth_proto::kernel::Set;

old_struct! {
    #[derive(Clone, Debug)]
    Facts = berth_policy::explain::facts::Facts {
        source: IpAddr,
        destination: IpAddr,
        port: Option<u16>,
        target: IpAddr,
        sender: Option<LocalPod>,
        receiver: Option<LocalPod>,
        back: Way,
        way: Way,
        forwarding_off: Option<String>,
        masquerade_only: bool,
        table: Option<bool>,
        sets: Vec<Set>,
        is_from_a_block: bool,
        device_address: Option<IpAddr>,
        firewall: Option<Obstacle>,
        reply_firewall: Option<Obstacle>,
        rival: Option<Obstacle>,
        service: Option<Service>,
        flows: Vec<Flow>,
        fast_path_off: Option<String>,
        notes: Vec<Step>,
    }
    added { insides: [None, None], network_policy: None, egress: None }
}
