//! Finds the pools that will be full within a day, at the pace of the last hours. Pure.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

pub const INTERVAL: Duration = Duration::from_secs(60);
/// In samples. The first hour of a pool, or of a controller, shows no pace.
const SHORTEST: usize = 60;
const WINDOW: usize = 6 * 60;
const HORIZON: f64 = 24.0 * 60.0;

/// By pool: its use at each sample, oldest first.
#[derive(Default)]
pub struct Trend(BTreeMap<String, VecDeque<f64>>);

impl Trend {
    /// Takes each pool's name, use and capacity, once in every [`INTERVAL`].
    pub fn running_out<'a>(&mut self, pools: impl Iterator<Item = (&'a str, f64, f64)>) -> BTreeSet<String> {
        let (mut earlier, mut running_out) = (std::mem::take(&mut self.0), BTreeSet::new());
        for (name, used, capacity) in pools {
            let mut samples = earlier.remove(name).unwrap_or_default();
            samples.push_back(used);
            samples.drain(..samples.len().saturating_sub(WINDOW));
            if samples.len() > SHORTEST && used + slope(&samples) * HORIZON >= capacity {
                running_out.insert(name.to_owned());
            }
            self.0.insert(name.into(), samples);
        }
        running_out
    }
}

/// Of the line of least squares, which is what Prometheus' `predict_linear` goes by.
fn slope(samples: &VecDeque<f64>) -> f64 {
    let offsets = (0..samples.len()).map(|at| at as f64 - (samples.len() - 1) as f64 / 2.0);
    offsets.clone().zip(samples).map(|(offset, used)| offset * used).sum::<f64>()
        / offsets.map(|it| it * it).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_growth_that_has_lasted_an_hour_and_would_fill_the_pool_counts() {
        let mut trend = Trend::default();
        for minute in 0..=WINDOW {
            let time = minute as f64;
            let pools =
                [("fast", time, 1400.0), ("slow", time / 10.0, 1400.0), ("steady", 1000.0 + time % 2.0, 1400.0)];
            let expected = (minute >= SHORTEST).then(|| "fast".to_owned());
            assert_eq!(trend.running_out(pools.into_iter()), expected.into_iter().collect(), "minute {minute}");
        }
    }
}
