//! The pause before another attempt, which doubles up to a limit.

use std::time::Duration;

/// It reads no clock, so pure code can use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    /// The pause after a failure: `first`, and then twice the one before.
    pub fn pause(&mut self) -> Duration {
        let doubled = self.next.saturating_mul(2).min(self.longest);
        std::mem::replace(&mut self.next, doubled)
    }

    /// Between half and all of [`pause`](Self::pause), so that many nodes do not return to a server all at once.
    pub fn jittered_pause(&mut self) -> Duration {
        self.pause().mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// For a loop that pauses after every round: `first` after a success, and longer after each failure.
    pub fn pause_after(&mut self, has_failed: bool) -> Duration {
        if !has_failed {
            self.reset();
        }
        self.pause()
    }

    /// Call it after a success.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_limit_and_start_again_after_a_success() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        let pauses = [true, true, true, true, true, false, true].map(|failed| backoff.pause_after(failed).as_secs());
        assert_eq!(pauses, [1, 2, 4, 5, 5, 1, 2]);
        assert!((2.0..=4.0).contains(&backoff.jittered_pause().as_secs_f64()));
    }
}
