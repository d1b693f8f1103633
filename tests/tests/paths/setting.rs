//! The ways in which clusters differ, and the combinations that are run.

use std::collections::BTreeSet;

use berth_tests::cluster::Proxy;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Direct,
    /// One link that drops pods' addresses, as a cloud's does, and `--tunnel always`.
    Tunnelled,
    /// A router with a stateful firewall stands between the nodes, so `auto` tunnels.
    Routed,
    /// One link, and another `--tunnel` on each node.
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    Plain,
    /// The first interface and the default route are not the cluster's, as under Vagrant.
    SeveralInterfaces,
    /// The Node lists two addresses of each family, neither of them the uplink's first, and the host has yet another.
    ExtraAddresses,
    /// Packets from the node's address go by a table that has only a default route.
    PolicyRouting,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub transport: Transport,
    pub host: Host,
    pub rp_filter: u8,
    pub fast_path: bool,
    pub proxy: Proxy,
}

/// A setting, as an index into the values of each of its fields.
type Choice = [usize; 5];
const VALUES: Choice = [4, 4, 3, 2, 2];

fn every_choice() -> Vec<Choice> {
    let digit = |number: usize, field: usize| number / VALUES[..field].iter().product::<usize>() % VALUES[field];
    (0..VALUES.iter().product()).map(|number| std::array::from_fn(|field| digit(number, field))).collect()
}

/// Each two fields of a choice, with their values.
fn pairs(choice: Choice) -> impl Iterator<Item = [usize; 4]> {
    (0..choice.len()).flat_map(move |a| (0..a).map(move |b| [a, choice[a], b, choice[b]]))
}

/// Few choices, in which any two values meet.
fn pairwise_choices() -> Vec<Choice> {
    let mut unmet: BTreeSet<_> = every_choice().into_iter().flat_map(pairs).collect();
    let mut chosen = Vec::new();
    while !unmet.is_empty() {
        let best = every_choice().into_iter().max_by_key(|it| pairs(*it).filter(|pair| unmet.contains(pair)).count());
        pairs(best.unwrap()).for_each(|pair| _ = unmet.remove(&pair));
        chosen.extend(best);
    }
    chosen
}

impl Setting {
    /// The pairwise selection, or with `BERTH_MATRIX=all` every combination.
    pub fn selected() -> Vec<Self> {
        let choices = match std::env::var("BERTH_MATRIX").as_deref() {
            Ok("all") => every_choice(),
            Ok("pairwise") | Err(_) => pairwise_choices(),
            Ok(other) => panic!("BERTH_MATRIX is {other:?}, but must be all or pairwise"),
        };
        let setting = |[transport, host, rp_filter, fast_path, proxy]: Choice| Self {
            transport: [Transport::Direct, Transport::Tunnelled, Transport::Routed, Transport::Mixed][transport],
            host: [Host::Plain, Host::SeveralInterfaces, Host::ExtraAddresses, Host::PolicyRouting][host],
            rp_filter: rp_filter as u8,
            fast_path: fast_path == 0,
            proxy: [Proxy::Iptables, Proxy::Nftables][proxy],
        };
        choices.into_iter().map(setting).collect()
    }

    /// The strictest of the usual clusters.
    pub fn strict(transport: Transport) -> Self {
        Self { transport, host: Host::Plain, rp_filter: 1, fast_path: true, proxy: Proxy::Iptables }
    }

    /// `--tunnel` for the node with this index.
    pub fn tunnel(&self, node: usize) -> &'static str {
        match self.transport {
            Transport::Direct | Transport::Routed => "auto",
            Transport::Tunnelled => "always",
            Transport::Mixed => ["always", "auto", "never"][node],
        }
    }
}
