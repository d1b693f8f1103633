//! Traffic of which one thread drives both ends, so that nothing waits and no wake-up is measured.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, ensure};
use berth_tests::lab::{Agent, Pair, Protocol};
use nix::unistd::{read, write};

use super::cpu::Meter;
use super::report::{Spread, in_turns};
use super::route::Route;

pub const ROUNDS: usize = 21;
const BULK_BYTES: usize = 60_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    RoundTrips(Protocol),
    Bulk,
    Connections,
}

impl Work {
    pub fn name(self) -> &'static str {
        match self {
            Self::RoundTrips(Protocol::Udp) => "UDP round trips",
            Self::RoundTrips(Protocol::Tcp) => "TCP round trips",
            Self::Bulk => "Bulk TCP",
            Self::Connections => "Short connections",
        }
    }

    /// Enough for a sample of some 40 ms.
    fn repeats(self) -> u32 {
        match self {
            Self::RoundTrips(_) => 3000,
            Self::Bulk => 1200,
            Self::Connections => 400,
        }
    }

    /// What one second of CPU time does, given the costs of one repeat.
    pub fn rate(self, costs: &[f64]) -> String {
        let seconds = Spread::of(costs).median;
        match self {
            Self::Bulk => format!("{:.1} Gbit/s", BULK_BYTES as f64 * 8e-9 / seconds),
            _ => format!("{:.1} k/s", 1e-3 / seconds),
        }
    }

    /// The CPU time of one repeat on each route, in each round.
    pub fn costs<const N: usize>(self, routes: &[Route; N]) -> Result<[Vec<f64>; N]> {
        let meters = routes.iter().map(|it| Meter::new(it.agents().map(Agent::pid))).collect::<Result<Vec<_>>>()?;
        let protocol = if let Self::RoundTrips(protocol) = self { protocol } else { Protocol::Tcp };
        let flows = routes.each_ref().map(|route| route.open(protocol));
        in_turns(ROUNDS, |side| match self {
            Self::Connections => self.cost_of_connections(&meters[side], &routes[side]),
            _ => self.cost_on(&meters[side], &flows[side]),
        })
    }

    pub fn cost_on(self, meter: &Meter, flow: &Pair) -> Result<f64> {
        let (client, server) = (flow.client.as_fd(), flow.server.as_fd());
        let (once, size): (fn(_, _, &mut [u8]) -> _, _) =
            if self == Self::Bulk { (transfer, BULK_BYTES) } else { (exchange, 64) };
        let mut buffer = vec![0; size];
        let cost = meter.cost(|| (0..self.repeats()).try_for_each(|_| once(client, server, &mut buffer)))?;
        Ok(cost / f64::from(self.repeats()))
    }

    fn cost_of_connections(self, meter: &Meter, route: &Route) -> Result<f64> {
        // A new port for each sample, so that no tuple meets its own TIME_WAIT.
        let (listener, address) = route.listen(Protocol::Tcp);
        let connect = |_| {
            let client = std::net::TcpStream::connect(address)?;
            let server = listener.socket.accept()?.0;
            exchange(client.as_fd(), server.as_fd(), &mut [0; 64])
        };
        let cost = meter.cost(|| route.client.enter(|| (0..self.repeats()).try_for_each(connect)))?;
        Ok(cost / f64::from(self.repeats()))
    }
}

pub fn exchange(client: BorrowedFd, server: BorrowedFd, buffer: &mut [u8]) -> Result<()> {
    transfer(client, server, buffer)?;
    transfer(server, client, buffer)
}

/// Bare system calls, as xtask is not optimised and its own cost would shrink every ratio.
fn transfer(from: BorrowedFd, to: BorrowedFd, buffer: &mut [u8]) -> Result<()> {
    let mut left = write(from, buffer)?;
    ensure!(left == buffer.len(), "a send was cut short");
    while left > 0 {
        let received = read(to, buffer)?;
        ensure!(received > 0, "the connection ended");
        left -= received;
    }
    Ok(())
}
