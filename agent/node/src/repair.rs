//! Paces the repairs of one thing, so that a fight with another program stays cheap.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_proto::{condition::State, reason::Reason, status::Drift};

/// After the kernel has refused something.
pub const RETRY: Duration = Duration::from_secs(1);
const BURST: usize = 10;
const WINDOW: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A repair that lasts this long ends a fight.
const PEACE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct RateLimiter {
    repairs: VecDeque<Instant>,
    /// During a fight: the last pause, and when the next repair is due if one is waiting.
    fight: Option<(Duration, Option<Instant>)>,
}

impl RateLimiter {
    /// `Ok` counts a repair; `Err` says when to ask again.
    pub fn admit(&mut self, now: Instant) -> Result<(), Instant> {
        let since_repair = self.repairs.back().map_or(Duration::MAX, |last| now.saturating_duration_since(*last));
        match self.fight {
            Some((_, Some(due))) if now < due => return Err(due),
            Some((pause, Some(_))) => self.fight = Some((pause, None)),
            Some((_, None)) if since_repair >= PEACE => *self = Self::default(),
            Some((pause, None)) => return Err(self.pause(now, (pause * 2).min(LONGEST_PAUSE))),
            None if self.repairs.len() == BURST && now < self.repairs[0] + WINDOW => {
                return Err(self.pause(now, FIRST_PAUSE));
            }
            None => {}
        }
        if self.repairs.len() == BURST {
            self.repairs.pop_front();
        }
        self.repairs.push_back(now);
        Ok(())
    }

    /// Call on finding drift. Returns the condition to show, and if the repair must wait, until when.
    pub fn begin_repair(&mut self, drift: &Drift, now: Instant) -> (State, Option<Instant>) {
        let finding = format!("{} is missing or changed", drift.what);
        match self.admit(now) {
            Ok(()) => (State::no(Reason::Drifted, finding), None),
            Err(due) => (contested(&finding), Some(due)),
        }
    }

    fn pause(&mut self, now: Instant, pause: Duration) -> Instant {
        self.fight = Some((pause, Some(now + pause)));
        now + pause
    }
}

/// The condition to show while a repair of `drift` is held back.
pub fn contested(drift: &str) -> State {
    State::no(
        Reason::Contested,
        format!(
            "{drift}; another program keeps undoing the repair, so find it and make it leave berth's objects alone"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fight_backs_off_to_a_limit_and_peace_restores_prompt_repair() {
        let (mut limiter, mut now) = (RateLimiter::default(), Instant::now());
        for _ in 0..BURST {
            assert_eq!(limiter.admit(now), Ok(()));
        }
        let mut pauses = Vec::new();
        for _ in 0..7 {
            let due = limiter.admit(now).unwrap_err();
            assert_eq!(limiter.admit(now), Err(due));
            pauses.push((due - now).as_secs());
            now = due;
            assert_eq!(limiter.admit(now), Ok(()));
        }
        assert_eq!(pauses, [1, 2, 4, 8, 16, 30, 30]);
        now += PEACE;
        assert_eq!([limiter.admit(now), limiter.admit(now)], [Ok(()), Ok(())]);
    }

    #[test]
    fn occasional_drift_is_never_held_back() {
        let (mut limiter, start) = (RateLimiter::default(), Instant::now());
        assert!((0..100).all(|round| limiter.admit(start + Duration::from_secs(4 * round)).is_ok()));
    }
}
