//! Work that is due at some time, each piece listed once.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

pub struct DelayQueue<T> {
    due: BTreeMap<T, Instant>,
    queue: BTreeSet<(Instant, T)>,
}

impl<T> Default for DelayQueue<T> {
    fn default() -> Self {
        Self { due: BTreeMap::new(), queue: BTreeSet::new() }
    }
}

impl<T: Ord + Clone> DelayQueue<T> {
    /// Keeps an earlier time that the task already has.
    pub fn schedule(&mut self, task: T, when: Instant) {
        if self.due.get(&task).is_none_or(|due| when < *due) {
            self.reschedule(task, when);
        }
    }

    pub fn reschedule(&mut self, task: T, when: Instant) {
        self.cancel(&task);
        self.due.insert(task.clone(), when);
        self.queue.insert((when, task));
    }

    pub fn cancel(&mut self, task: &T) {
        if let Some(entry) = self.due.remove_entry(task).map(|(task, when)| (when, task)) {
            self.queue.remove(&entry);
        }
    }

    /// When the first task is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.queue.first().map(|(when, _)| *when)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<T> {
        self.next_due().filter(|when| *when <= now)?;
        let (_, task) = self.queue.pop_first()?;
        self.due.remove(&task);
        Some(task)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_task_is_listed_once_at_its_earliest_time_unless_it_is_rescheduled() {
        let (mut queue, start) = (DelayQueue::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for (task, second) in [("a", 2), ("a", 1), ("a", 3), ("b", 1), ("c", 1)] {
            queue.schedule(task, at(second));
        }
        queue.reschedule("b", at(5));
        queue.cancel(&"c");
        assert_eq!([0, 1, 4, 5, 9].map(|second| queue.pop_due(at(second))), [None, Some("a"), None, Some("b"), None]);
    }
}
