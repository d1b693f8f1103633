//! Probes each address's gateway, and knows when a former one can no longer serve.
//!
//! A gateway serves only under a grant in its kernel. So an address is safe to move once the old gateway has confirmed
//! that its grant is revoked, or has had no renewal for long enough.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use berth_proto::{
    condition::PROGRAMMED,
    egress::{
        EgressAddress,
        probe::{GRANT, Order, echoed},
    },
    reason::Reason,
};

use super::candidates::{self, Wanted, tunnel_of};
use crate::cache::Objects;

pub const ROUND: Duration = Duration::from_millis(200);
/// Rounds are counted, and not time, so that a controller that stalls does not blame the gateway.
const LOST_ROUNDS: u32 = 6;
/// Other nodes are tried this early, so that one is known when it is needed.
const DOUBTFUL_ROUNDS: u32 = 2;
/// How long a new gateway's agent may take to confirm that it serves.
const UNCONFIRMED_ROUNDS: u32 = 25;
/// The fast path repeats a flow for up to half a second after the rules have stopped passing it.
const FAST_PATH: Duration = Duration::from_millis(600);
/// The first answer shows the revocation, and the rest outlast the fast path.
const REVOKED_ROUNDS: u32 = 4;
/// For how long a gateway that never confirmed is still told, in case a node with a stale view renews its grant.
const REVOCATION: Duration = Duration::from_secs(3600);
/// How many nodes are tried in a round: the best ones, and as many of the rest in turn.
const TRIED: usize = 4;

/// An order, if there is one, and then an echo.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub to: SocketAddr,
    pub address: EgressAddress,
    pub order: Option<Order>,
}

#[derive(Default)]
pub struct Answers {
    /// Each echo that came back, with the tunnel that it came from.
    pub echoes: BTreeSet<(SocketAddr, [u8; 6])>,
    /// The controller's own addresses.
    pub own: BTreeSet<IpAddr>,
}

impl Answers {
    fn has(&self, tunnel: Option<SocketAddr>, address: EgressAddress) -> bool {
        tunnel.is_some_and(|tunnel| self.echoes.contains(&(tunnel, echoed(address))))
    }
}

pub struct Gateway {
    pub node: String,
    /// It outlasts the Node, which may be deleted while its machine runs.
    tunnel: Option<SocketAddr>,
    missed: u32,
    unconfirmed: u32,
    pub has_answered: bool,
}

impl Gateway {
    /// Why it should make way, if it should.
    pub fn fault(&self) -> Option<&'static str> {
        let unconfirmed =
            (self.unconfirmed >= UNCONFIRMED_ROUNDS).then_some("has not confirmed that it serves the address");
        (self.missed >= LOST_ROUNDS).then_some("does not answer probes").or(unconfirmed)
    }
}

struct Former {
    tunnel: Option<SocketAddr>,
    address: EgressAddress,
    since: Instant,
    /// None until a revocation has been sent.
    answers: Option<u32>,
}

pub struct Track {
    address: EgressAddress,
    pub gateway: Option<Gateway>,
    /// By node. The empty name stands for any that an earlier controller knew.
    former: BTreeMap<String, Former>,
    tried: Vec<(String, SocketAddr)>,
    /// Those of the last round's that answered.
    pub willing: Vec<(String, SocketAddr)>,
    /// The nodes whose agents failed to confirm.
    pub disappointing: BTreeSet<String>,
    turn: usize,
}

pub struct Gateways {
    started: Instant,
    tracks: BTreeMap<IpAddr, Track>,
    own: BTreeSet<IpAddr>,
}

impl Gateways {
    pub fn new(now: Instant) -> Self {
        Self { started: now, tracks: BTreeMap::new(), own: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty()
    }

    pub fn track(&self, address: IpAddr) -> Option<&Track> {
        self.tracks.get(&address)
    }

    /// Whether no node can be serving the address.
    pub fn is_free(&self, address: IpAddr, now: Instant) -> bool {
        let has_lapsed = |since: Instant| now >= since + GRANT + FAST_PATH;
        let is_unserved = |it: &Track| it.gateway.is_none() && it.former.values().all(|it| has_lapsed(it.since));
        // The last controller may have granted it under a claim that has gone since.
        has_lapsed(self.started) && self.track(address).is_none_or(is_unserved)
    }

    /// How many addresses a node has.
    pub fn load(&self, node: &str) -> usize {
        self.tracks.values().filter(|it| it.gateway.as_ref().is_some_and(|it| it.node == node)).count()
    }

    /// A gateway there could not be replaced before the controller is.
    pub fn is_own_node(&self, tunnel: SocketAddr) -> bool {
        self.own.contains(&tunnel.ip())
    }

    /// Takes the answers to the last round, and returns the next. Without `is_current`, it starts no grant.
    pub fn round(&mut self, objects: &Objects, is_current: bool, answers: &Answers, now: Instant) -> Vec<Probe> {
        self.own.extend(&answers.own);
        self.tracks.values_mut().for_each(|track| track.count(answers, now));
        self.follow(objects, now);
        for wanted in candidates::wanted(objects).values() {
            let Some(track) = self.tracks.get_mut(&wanted.address.address) else { continue };
            track.judge_confirmation(wanted);
            track.pick_nodes_to_try(objects, wanted);
        }
        let mut probes = self.grants(is_current);
        for track in self.tracks.values_mut() {
            probes.extend(track.tried.iter().map(|(_, to)| Probe { to: *to, address: track.address, order: None }));
            for Former { tunnel, address, answers, .. } in track.former.values_mut() {
                answers.get_or_insert(0);
                probes.extend(tunnel.map(|to| Probe { to, address: *address, order: Some(Order::Revoke) }));
            }
        }
        // A node that is both tried and revoked must get the revocation before any echo.
        probes.sort_by_key(|probe| probe.order.is_none());
        probes
    }

    pub fn grants(&self, is_current: bool) -> Vec<Probe> {
        let order = Some(if is_current { Order::Grant } else { Order::Renew });
        let grant = |track: &Track| Some(Probe { to: track.gateway.as_ref()?.tunnel?, address: track.address, order });
        self.tracks.values().filter_map(grant).collect()
    }

    /// Follows the holds in the cache, whoever has changed them.
    pub fn follow(&mut self, objects: &Objects, now: Instant) {
        let wanted: BTreeMap<_, _> =
            candidates::wanted(objects).into_values().map(|it| (it.address.address, it)).collect();
        for (address, wanted) in &wanted {
            self.tracks.entry(*address).or_insert_with(|| Track::new(wanted, now));
        }
        self.tracks.retain(|address, track| {
            let wanted = wanted.get(address);
            let holder = wanted.and_then(|it| it.claim.holder()).filter(|it| it.is_gateway()).map(|it| &it.node_name);
            track.set_holder(holder, holder.and_then(|name| tunnel_of(objects.nodes.named(name)?)), now);
            match wanted {
                Some(wanted) => track.address = wanted.address,
                None => {
                    track.tried.clear();
                    track.former.retain(|_, former| now < former.since + GRANT + FAST_PATH);
                }
            }
            wanted.is_some() || !track.former.is_empty()
        });
    }
}

impl Track {
    fn new(&Wanted { claim, address, .. }: &Wanted, now: Instant) -> Self {
        let programmed = claim.status.as_ref().and_then(|status| status.conditions.get(PROGRAMMED));
        let may_be_served = claim.holder().is_none() && programmed.is_none_or(|it| it.reason != Reason::NoHolder);
        let unknown =
            may_be_served.then(|| (String::new(), Former { tunnel: None, address, since: now, answers: None }));
        let (tried, willing, disappointing) = Default::default();
        Self { address, gateway: None, former: unknown.into_iter().collect(), tried, willing, disappointing, turn: 0 }
    }

    fn count(&mut self, answers: &Answers, now: Instant) {
        if let Some(gateway) = &mut self.gateway {
            let has_answered = answers.has(gateway.tunnel, self.address);
            gateway.missed = if has_answered { 0 } else { gateway.missed.saturating_add(1) };
            gateway.has_answered |= has_answered;
        }
        self.former.retain(|_, former| {
            former.answers = former.answers.map(|count| count + u32::from(answers.has(former.tunnel, former.address)));
            former.answers < Some(REVOKED_ROUNDS) && now < former.since + REVOCATION
        });
        self.willing = self.tried.drain(..).filter(|(_, tunnel)| answers.has(Some(*tunnel), self.address)).collect();
    }

    fn set_holder(&mut self, holder: Option<&String>, tunnel: Option<SocketAddr>, now: Instant) {
        if let Some(old) = self.gateway.take_if(|it| Some(&it.node) != holder) {
            self.former
                .insert(old.node, Former { tunnel: old.tunnel, address: self.address, since: now, answers: None });
        }
        if let Some(node) = holder {
            self.former.remove(node);
            let new = || Gateway { node: node.clone(), tunnel, missed: 0, unconfirmed: 0, has_answered: false };
            let gateway = self.gateway.get_or_insert_with(new);
            gateway.tunnel = tunnel.or(gateway.tunnel);
        }
    }

    /// A node's kernel answers probes while its agent is dead, but only the agent can announce the address.
    fn judge_confirmation(&mut self, wanted: &Wanted) {
        let Some(gateway) = &mut self.gateway else { return };
        if super::status::is_confirmed(wanted.claim) {
            gateway.unconfirmed = 0;
            self.disappointing.remove(&gateway.node);
        } else {
            gateway.unconfirmed = gateway.unconfirmed.saturating_add(1);
            self.disappointing.extend((gateway.unconfirmed >= UNCONFIRMED_ROUNDS).then(|| gateway.node.clone()));
        }
    }

    fn pick_nodes_to_try(&mut self, objects: &Objects, wanted: &Wanted) {
        let is_settled = self.gateway.as_ref().is_some_and(|it| {
            let stays = objects.nodes.named(&it.node).is_some_and(|node| !node.is_cordoned);
            stays && it.missed < DOUBTFUL_ROUNDS && it.fault().is_none()
        });
        if is_settled {
            return;
        }
        let others =
            objects.nodes.by_name().filter(|(name, _)| self.gateway.as_ref().is_none_or(|it| it.node != *name));
        let mut nodes: Vec<_> =
            others.filter_map(|(name, node)| Some((name, node, wanted.could_move_to(node)?))).collect();
        // Each address starts at another node, so that they spread over many.
        let start = (usize::from(self.address.number) * TRIED).checked_rem(nodes.len()).unwrap_or(0);
        nodes.rotate_left(start);
        nodes.sort_by_key(|(name, node, _)| (node.is_cordoned, self.disappointing.contains(*name)));
        let (best, rest) = nodes.split_at(TRIED.min(nodes.len()));
        self.turn = (self.turn + TRIED).checked_rem(rest.len()).unwrap_or(0);
        let in_turn = rest.iter().cycle().skip(self.turn).take(TRIED.min(rest.len()));
        self.tried = best.iter().chain(in_turn).map(|(name, _, tunnel)| ((*name).into(), *tunnel)).collect();
    }
}
