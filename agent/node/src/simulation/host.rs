//! One machine, and the faults that can befall it.

use std::time::Instant;

use berth_controller::testing::{ApiServer, Kind};
use berth_dataplane::netlink::monitor::Change;
use fastrand::Rng;

use super::{
    agent::{Agent, Thread},
    api::{Task, Write},
    disk::Disk,
    kernel::Kernel,
    kubelet::{Kubelet, Phase},
    watches::WATCHED,
};
use crate::state::Event;

#[derive(Default)]
pub struct Host {
    pub name: String,
    pub is_on: bool,
    /// Whether it has no way to the API server.
    pub is_cut_off: bool,
    pub kernel: Kernel,
    pub disk: Disk,
    pub kubelet: Kubelet,
    pub agent: Option<Agent>,
    /// From agents that have crashed.
    pub late_writes: Vec<Write>,
}

impl Host {
    pub fn start_agent(&mut self, now: Instant) {
        if self.is_on && self.agent.is_none() {
            self.agent = Some(Agent::start(&self.kernel, &mut self.disk, now));
        }
    }

    /// One step of the event loop, or of one thread, watch or writer. It looks a few times for one that has work.
    pub fn step(&mut self, server: &mut ApiServer, rng: &mut Rng, now: Instant) {
        for _ in 0..12 {
            let has_worked = match rng.u8(..20) {
                0..6 => self.turn(now),
                6..13 => {
                    let (thread, fails) = (rng.choice(Thread::ALL).unwrap(), rng.u8(..40) == 0);
                    self.agent.as_mut().is_some_and(|it| it.work(thread, &mut self.kernel, &mut self.disk, rng, fails))
                }
                13..15 => self.watch(server, rng.choice(WATCHED).unwrap(), rng.usize(1..8)),
                15..19 => self.write(server, rng.choice(Task::ALL).unwrap(), rng),
                _ => self.call(rng.u8(..=200) == 0),
            };
            if has_worked {
                return;
            }
        }
    }

    /// Lets everything run without a fault, until the node has nothing more to do but to wait for others.
    pub fn catch_up(&mut self, server: &mut ApiServer, rng: &mut Rng, now: Instant) {
        for round in 0..1000 {
            self.call(false);
            // A request that is still wanted would be made again for ever.
            let tasks = Task::ALL.into_iter().filter(|task| round < 4 || !matches!(task, Task::Request));
            tasks.for_each(|task| _ = self.write(server, task, rng));
            let mut is_busy = WATCHED.map(|kind| self.watch(server, kind, usize::MAX)).contains(&true);
            while self.turn(now) {
                is_busy = true;
            }
            let Some(agent) = &mut self.agent else { return };
            let worked = Thread::ALL.map(|it| agent.work(it, &mut self.kernel, &mut self.disk, rng, false));
            if !is_busy && !worked.contains(&true) && agent.api.is_idle() {
                return;
            }
        }
        panic!("{} never comes to rest", self.name);
    }

    fn turn(&mut self, now: Instant) -> bool {
        let Some(agent) = &mut self.agent else { return false };
        let had_work = agent.turn(now);
        agent.answers.drain(..).for_each(|(call, answer)| self.kubelet.hear(call, answer));
        had_work
    }

    fn call(&mut self, checks: bool) -> bool {
        let Some(agent) = self.agent.as_mut().filter(|agent| agent.has_started) else { return false };
        let calls = self.kubelet.call(checks);
        let has_called = !calls.is_empty();
        agent.inbox.extend(calls.into_iter().map(|(call, request)| Event::Call(call, request)));
        has_called
    }

    fn watch(&mut self, server: &ApiServer, kind: Kind, most: usize) -> bool {
        let Some(agent) = self.agent.as_mut().filter(|it| it.has_started && !self.is_cut_off) else { return false };
        let events = agent.watches.read(server, &self.name, kind, most);
        let has_news = !events.is_empty();
        agent.inbox.extend(events.into_iter().map(Event::Cluster));
        has_news
    }

    /// Returns whether it changed the API or got an answer.
    fn write(&mut self, server: &mut ApiServer, task: Task, rng: &mut Rng) -> bool {
        let Some(agent) = self.agent.as_mut().filter(|it| it.has_started && !self.is_cut_off) else { return false };
        let version = server.version();
        let answer = agent.api.work(task, server, &self.name, &agent.watches.own_node, rng);
        let has_worked = answer.is_some() || server.version() != version;
        agent.inbox.extend(answer.map(Event::Cluster));
        has_worked
    }

    pub fn crash(&mut self) {
        self.late_writes.extend(self.agent.take().into_iter().flat_map(|agent| agent.api.into_late_writes()));
        self.kubelet.lose_agent();
    }

    /// The next agent has only the kernel to go by, so this comes only when that is up to date.
    pub fn lose_store(&mut self) {
        if self
            .agent
            .as_ref()
            .is_some_and(|it| it.are_routes_up_to_date() && it.watches.have_listed() && it.inbox.is_empty())
        {
            self.crash();
            self.late_writes.clear();
            self.disk = Disk::default();
        }
    }

    /// After a reboot, the runtime may or may not send DELs for the sandboxes that it had.
    pub fn lose_power(&mut self, rng: &mut Rng) {
        self.crash();
        (self.is_on, self.kernel) = (false, Kernel::default());
        self.disk.lose_power();
        self.kubelet.sandboxes.retain(|_, _| rng.bool());
        self.kubelet.sandboxes.values_mut().for_each(|sandbox| sandbox.phase = Phase::Deleting);
    }

    /// A running pod's namespace goes without a DEL, and takes its veth along.
    pub fn lose_sandbox(&mut self, rng: &mut Rng) {
        let running = self.kubelet.sandboxes.iter().filter(|(_, it)| matches!(it.phase, Phase::Running(_)));
        let Some(key) = rng.choice(running.map(|(key, _)| key.clone()).collect::<Vec<_>>()) else { return };
        self.kubelet.sandboxes.remove(&key);
        if let Some((index, agent)) = self.kernel.delete(&key).zip(self.agent.as_mut()) {
            agent.inbox.push_back(Event::Kernel(Change::VethGone(index)));
        }
    }
}
