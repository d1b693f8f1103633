//! Holds back a step that was sent already and is still planned: it failed, or its effect has not been seen yet.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::step::{Key, Step};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(15);

/// The last wait of each step, and its end.
#[derive(Default)]
pub struct Pacing(BTreeMap<(Key, &'static str, Option<String>), (Duration, Instant)>);

impl Pacing {
    /// The first `most` steps that may be sent now.
    pub fn admit(&mut self, steps: Vec<Step>, most: usize, now: Instant) -> Vec<Step> {
        let (mut earlier, mut batch) = (std::mem::take(&mut self.0), Vec::new());
        for step in steps {
            let identity = (step.key.clone(), step.verb(), step.version.clone());
            let sent = earlier.remove(&identity);
            if self.0.contains_key(&identity) {
                continue;
            }
            if batch.len() < most && sent.is_none_or(|(_, until)| until <= now) {
                let wait = sent.map_or(FIRST_WAIT, |(wait, _)| LONGEST_WAIT.min(wait * 2));
                self.0.insert(identity, (wait, now + wait));
                batch.push(step);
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
    use crate::step::Kind;

    #[test]
    fn a_failing_step_waits_ever_longer_and_starves_no_other() {
        let step = |name: &str| Step::delete(Kind::Pool, &ObjectMeta { name: Some(name.into()), ..Default::default() });
        let (mut pacing, start) = (Pacing::default(), Instant::now());
        let sent = [0, 1, 2, 100, 101, 299, 300].map(|millis| {
            let batch = pacing.admit(vec![step("a"), step("a"), step("b")], 1, start + Duration::from_millis(millis));
            batch.into_iter().map(|step| step.key.name).collect::<String>()
        });
        assert_eq!(sent, ["a", "b", "", "a", "b", "", "a"]);
    }
}
