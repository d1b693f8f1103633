//! Lets ADDs go ahead of deletions.
//!
//! A deletion holds the kernel's lock on all networking for tens of milliseconds. An ADD takes that lock some dozens
//! of times, and would wait behind a deletion each time.

use std::{
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// So that a stream of ADDs slows deletions, and does not stop them.
const MAX_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Priority {
    urgent: Mutex<usize>,
    ended: Condvar,
}

/// Holds deletions back until it is dropped.
pub struct Urgency(Arc<Priority>);

impl Priority {
    fn urgent(&self) -> MutexGuard<'_, usize> {
        self.urgent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn claim(self: &Arc<Self>) -> Urgency {
        *self.urgent() += 1;
        Urgency(self.clone())
    }

    pub fn give_way(&self) {
        drop(self.ended.wait_timeout_while(self.urgent(), MAX_DELAY, |urgent| *urgent > 0));
    }
}

impl Drop for Urgency {
    fn drop(&mut self) {
        *self.0.urgent() -= 1;
        self.0.ended.notify_all();
    }
}
