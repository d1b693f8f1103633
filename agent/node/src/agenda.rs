//! Work that is due at some time, each piece listed once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

pub struct Agenda<T> {
    due: BTreeMap<T, Instant>,
    queue: BTreeSet<(Instant, T)>,
}

impl<T: Ord + Clone> Agenda<T> {
    pub fn new() -> Self {
        Self { due: BTreeMap::new(), queue: BTreeSet::new() }
    }

    /// Keeps an earlier time that the task already has.
    pub fn at(&mut self, task: T, when: Instant) {
        if self.due.get(&task).is_none_or(|due| when < *due) {
            self.move_to(task, when);
        }
    }

    pub fn after(&mut self, task: T, wait: Duration) {
        self.at(task, Instant::now() + wait);
    }

    pub fn soon(&mut self, task: T) {
        self.at(task, Instant::now());
    }

    pub fn move_to(&mut self, task: T, when: Instant) {
        if let Some(old) = self.due.insert(task.clone(), when) {
            self.queue.remove(&(old, task.clone()));
        }
        self.queue.insert((when, task));
    }

    pub fn take_due(&mut self) -> Option<T> {
        self.queue.first().filter(|(when, _)| *when <= Instant::now())?;
        let (_, task) = self.queue.pop_first()?;
        self.due.remove(&task);
        Some(task)
    }

    /// The next message, or None once a task is due.
    pub fn receive<M>(&self, inbox: &Receiver<M>) -> Option<M> {
        let wait = self.queue.first().map_or(Duration::MAX, |(when, _)| when.saturating_duration_since(Instant::now()));
        match inbox.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => {
                std::thread::sleep(wait);
                None
            }
            received => received.ok(),
        }
    }
}
