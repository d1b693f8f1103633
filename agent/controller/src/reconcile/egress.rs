//! Sends the probes and the writes for EgressPolicies. Each has a loop, so that a slow API server delays no probe.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    io,
    net::{SocketAddr, UdpSocket},
    time::Instant,
};

use berth_proto::{egress::probe, net::Family, reason::Reason};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{sync::Notify, time::sleep};

use super::{BATCH, CONCURRENT_WRITES, Reconciler};
use crate::{
    egress::{self, Answers, Gateways, Probe, ROUND},
    kind::Kind,
    write::Pacing,
};

/// Bounds the work for one socket in one round.
const MAX_ANSWERS: usize = 2048;

impl Reconciler<'_> {
    pub(super) async fn keep_gateways(&self) {
        let (gateways, sockets) = (RefCell::new(Gateways::new(Instant::now())), RefCell::new(Sockets::default()));
        let round_ended = Notify::new();
        let probe = async {
            loop {
                if self.has_no_egress(&gateways.borrow()) {
                    *sockets.borrow_mut() = Sockets::default();
                    self.egress_changed.notified().await;
                    continue;
                }
                {
                    let (cache, mut sockets) = (self.cache.borrow(), sockets.borrow_mut());
                    let answers = sockets.take_answers();
                    sockets.send(gateways.borrow_mut().round(
                        cache.objects(),
                        cache.is_current(),
                        &answers,
                        Instant::now(),
                    ));
                }
                round_ended.notify_one();
                sleep(ROUND).await;
            }
        };
        let write = async {
            let mut pacing = Pacing::default();
            loop {
                round_ended.notified().await;
                let batch = {
                    let (cache, mut gateways, now) = (self.cache.borrow(), gateways.borrow_mut(), Instant::now());
                    gateways.follow(cache.objects(), now);
                    let writes =
                        cache.is_current().then(|| egress::plan(cache.objects(), &gateways, now, Timestamp::now()));
                    pacing.admit(writes.unwrap_or_default(), BATCH, now)
                };
                let send = async |write| {
                    if self.send(write).await && write.key.kind == Kind::Claim {
                        let failovers = write.warnings.iter().filter(|it| it.reason == Reason::GatewayLost).count();
                        self.meters.borrow().failovers.inc_by(failovers as u64);
                        // The old gateway's time starts now, and a new one need not wait for the next round.
                        let (cache, mut gateways) = (self.cache.borrow(), gateways.borrow_mut());
                        gateways.follow(cache.objects(), Instant::now());
                        sockets.borrow_mut().send(gateways.grants(cache.is_current()));
                    }
                };
                stream::iter(&batch).for_each_concurrent(CONCURRENT_WRITES, send).await;
            }
        };
        tokio::join!(probe, write);
    }

    fn has_no_egress(&self, gateways: &Gateways) -> bool {
        egress::is_idle(self.cache.borrow().objects(), gateways)
    }
}

/// One for each node that is being probed. None blocks.
#[derive(Default)]
struct Sockets {
    by_tunnel: BTreeMap<SocketAddr, UdpSocket>,
    used: BTreeSet<SocketAddr>,
}

impl Sockets {
    /// A probe that cannot be sent counts as lost.
    fn send(&mut self, probes: Vec<Probe>) {
        for probe in probes {
            self.used.insert(probe.to);
            if let Err(error) = self.send_one(probe) {
                tracing::debug!("cannot probe {}: {error}", probe.to);
                // The node's own address may have changed.
                self.by_tunnel.remove(&probe.to);
            }
        }
    }

    fn send_one(&mut self, Probe { to, address, order }: Probe) -> io::Result<()> {
        let socket = match self.by_tunnel.entry(to) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let socket = UdpSocket::bind((Family::of(to.ip()).address(0), 0))?;
                socket.connect(to)?;
                socket.set_nonblocking(true)?;
                entry.insert(socket)
            }
        };
        let echo = probe::echo(address, to, socket.local_addr()?);
        order.into_iter().flat_map(|it| it.datagrams(address)).chain(echo).try_for_each(|it| socket.send(&it).map(drop))
    }

    fn take_answers(&mut self) -> Answers {
        let (used, mut answers) = (std::mem::take(&mut self.used), Answers::default());
        self.by_tunnel.retain(|tunnel, _| used.contains(tunnel));
        for (tunnel, socket) in &self.by_tunnel {
            answers.own.extend(socket.local_addr().map(|own| own.ip()));
            let mut echo = [0; 6];
            let echoes = std::iter::from_fn(|| socket.recv(&mut echo).ok().map(|_| (*tunnel, echo)));
            answers.echoes.extend(echoes.take(MAX_ANSWERS));
        }
        answers
    }
}
