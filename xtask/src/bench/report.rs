//! Figures, their targets, and the table that shows them.

use std::{fmt, fs};

use anyhow::Result;

/// The median and the quartiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(samples: &[f64]) -> Self {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let quarter = (sorted.len() - 1) / 4;
        Self { low: sorted[quarter], median: sorted[sorted.len() / 2], high: sorted[sorted.len() - 1 - quarter] }
    }

    /// Of the ratios within each round, which a drift of the machine's speed leaves alone.
    pub fn of_ratios(above: &[f64], below: &[f64]) -> Self {
        Self::of(&above.iter().zip(below).map(|(above, below)| above / below).collect::<Vec<_>>())
    }
}

/// Takes one sample from each side in every round. The first round warms up, and each starts with another side.
pub fn in_turns<const N: usize>(rounds: usize, mut sample: impl FnMut(usize) -> Result<f64>) -> Result<[Vec<f64>; N]> {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..=rounds {
        for side in (0..N).map(|turn| (round + turn) % N) {
            let value = sample(side)?;
            samples[side].extend((round > 0).then_some(value));
        }
    }
    Ok(samples)
}

impl fmt::Display for Spread {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:.2}x ({:.2} to {:.2})", self.median, self.low, self.high)
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    /// This many times the baseline's speed.
    AtLeast(f64),
    /// This many times berth's own time.
    AtMost(f64),
    /// At most this much memory.
    Mebibytes(f64),
    None,
}

pub struct Row {
    pub name: String,
    pub berth: String,
    pub baseline: String,
    /// What the target judges.
    pub result: Spread,
    /// berth's speed over a bridge's.
    pub over_bridge: Option<Spread>,
    /// berth's cost over that of one bare veth pair.
    pub over_bare: Option<Spread>,
    pub target: Target,
}

impl Row {
    /// With no words yet.
    pub fn new(result: Spread, target: Target) -> Self {
        let (name, berth, baseline) = Default::default();
        Self { name, berth, baseline, result, over_bridge: None, over_bare: None, target }
    }

    pub fn meets_target(&self) -> bool {
        match self.target {
            Target::AtLeast(least) => self.result.median >= least,
            Target::AtMost(most) | Target::Mebibytes(most) => self.result.median <= most,
            Target::None => true,
        }
    }

    fn line(&self) -> String {
        let (result, target) = match self.target {
            Target::AtLeast(least) => (self.result.to_string(), format!("at least {least}x")),
            Target::AtMost(most) => (self.result.to_string(), format!("at most {most}x")),
            Target::Mebibytes(most) => (format!("{:.1} MiB", self.result.median), format!("at most {most} MiB")),
            Target::None => (self.result.to_string(), String::new()),
        };
        let missed = if self.meets_target() { "" } else { ": **missed**" };
        let [bridge, bare] =
            [self.over_bridge, self.over_bare].map(|it| it.map(|it| format!("{:.2}x", it.median)).unwrap_or_default());
        format!(
            "| {} | {} | {} | {result} | {target}{missed} | {bridge} | {bare} |\n",
            self.name, self.berth, self.baseline
        )
    }
}

pub fn markdown(rows: &[Row]) -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    Ok(format!(
        "| Measure | berth | Baseline | Result | Target | Over a bridge | Cost over a bare veth |\n|---|---|---|---|---|---|---|\n{}
Rates are per second of CPU time, except those of iperf3 and wrk. Ratios are medians of interleaved rounds, with their quartiles.
Measured on {} cores of {}, with Linux {}.\n",
        rows.iter().map(Row::line).collect::<String>(),
        std::thread::available_parallelism()?,
        model.unwrap_or(std::env::consts::ARCH),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_within_rounds_and_an_outlier_does_not_move_them() {
        let spread = Spread::of_ratios(&[2.0, 30.0, 400.0, 5.0, 900.0], &[1.0, 10.0, 100.0, 1.0, 1.0]);
        assert_eq!(spread, Spread { low: 3.0, median: 4.0, high: 5.0 });
    }

    #[test]
    fn a_miss_is_reported_on_either_side_of_a_target() {
        let missed = |target| Row::new(Spread::of(&[1.5]), target).line().contains("missed");
        let targets = [Target::AtLeast(1.4), Target::AtLeast(1.6), Target::AtMost(1.6), Target::AtMost(1.4)];
        assert_eq!(targets.map(missed), [false, true, false, true]);
    }
}
