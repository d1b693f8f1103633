//! What the tunnel's packet counts say of the way between nodes.

use std::time::{Duration, Instant};

use berth_proto::kernel::TunnelCounts;

/// Enough that one lost packet is no verdict.
const UNANSWERED: u64 = 3;
/// How long a misaddressed packet counts. Senders try again sooner than this.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// The tunnel sends, and has never received.
    Unanswered,
    Misaddressed,
}

#[derive(Debug, Default)]
pub struct TunnelHealth {
    last: Option<TunnelCounts>,
    misaddressed_at: Option<Instant>,
}

impl TunnelHealth {
    pub fn observe(&mut self, counts: TunnelCounts, now: Instant) -> Option<Symptom> {
        let last = self.last.replace(counts)?;
        if counts.misaddressed > last.misaddressed {
            self.misaddressed_at = Some(now);
        }
        if self.misaddressed_at.is_some_and(|at| now < at + MEMORY) {
            return Some(Symptom::Misaddressed);
        }
        // By the earlier count, so that those packets have had time for an answer.
        (last.sent >= UNANSWERED && counts.sent >= last.sent && counts.received == 0).then_some(Symptom::Unanswered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symptom_comes_with_its_evidence_and_goes_with_it() {
        let (mut health, start) = (TunnelHealth::default(), Instant::now());
        for (second, sent, received, misaddressed, expected) in [
            (0, 0, 0, 7, None),
            (1, 5, 0, 7, None),
            (2, 5, 0, 7, Some(Symptom::Unanswered)),
            (3, 6, 1, 7, None),
            (4, 6, 2, 8, Some(Symptom::Misaddressed)),
            (63, 6, 2, 8, Some(Symptom::Misaddressed)),
            (64, 6, 2, 8, None),
            (65, 0, 0, 0, None),
        ] {
            let counts = TunnelCounts { sent, received, misaddressed };
            assert_eq!(health.observe(counts, start + Duration::from_secs(second)), expected, "at {second} s");
        }
    }
}
