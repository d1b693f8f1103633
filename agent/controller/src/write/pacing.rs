//! Holds back a write that was sent already and is still planned: it failed, or its effect has not been seen yet.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_api::backoff::Backoff;

use super::planned::PlannedWrite;
use crate::kind::Key;

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));

/// For each write that was sent: its backoff, and when it may be sent again.
#[derive(Default)]
pub struct Pacing(BTreeMap<(Key, &'static str, Option<String>), (Backoff, Instant)>);

impl Pacing {
    /// The first `most` writes that may be sent now.
    pub fn admit(&mut self, writes: Vec<PlannedWrite>, most: usize, now: Instant) -> Vec<PlannedWrite> {
        let (mut earlier, mut batch) = (std::mem::take(&mut self.0), Vec::new());
        for write in writes {
            let identity = (write.key.clone(), write.verb(), write.version.clone());
            let sent = earlier.remove(&identity);
            if self.0.contains_key(&identity) {
                continue;
            }
            if batch.len() < most && sent.is_none_or(|(_, until)| until <= now) {
                let mut backoff = sent.map_or(RETRY, |(backoff, _)| backoff);
                let until = now + backoff.pause();
                self.0.insert(identity, (backoff, until));
                batch.push(write);
            } else if let Some(sent) = sent {
                self.0.insert(identity, sent);
            }
        }
        batch
    }

    pub fn next_retry(&self, now: Instant) -> Option<Duration> {
        self.0.values().map(|(_, until)| until.saturating_duration_since(now)).min()
    }
}

#[cfg(test)]
mod tests {
    use kube::api::ObjectMeta;

    use super::*;
    use crate::kind::Kind;

    #[test]
    fn a_failing_write_waits_ever_longer_and_starves_no_other() {
        let write = |name: &str| {
            PlannedWrite::delete(Kind::Pool, &ObjectMeta { name: Some(name.into()), ..Default::default() })
        };
        let (mut pacing, start) = (Pacing::default(), Instant::now());
        let sent = [0, 1, 2, 100, 101, 299, 300].map(|millis| {
            let batch =
                pacing.admit(vec![write("a"), write("a"), write("b")], 1, start + Duration::from_millis(millis));
            batch.into_iter().map(|write| write.key.name.name).collect::<String>()
        });
        assert_eq!(sent, ["a", "b", "", "a", "b", "", "a"]);
    }
}
