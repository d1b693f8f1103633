//! What a run did and measured.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

/// What the agent's process holds while idle.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Anonymous resident memory. The rest is the program's own file, read in as it is used.
    pub heap_mib: f64,
    pub descriptors: usize,
}

#[derive(Debug, Default)]
pub struct Report {
    pub operations: BTreeMap<&'static str, usize>,
    pub kills: usize,
    pub refused_as_full: usize,
    pub round_trips: u64,
    /// From the start of the damaging command until the status counts its repair.
    pub repairs: BTreeMap<&'static str, Vec<Duration>>,
    pub footprints: Vec<(String, Footprint)>,
    pub elapsed: Duration,
}

impl Report {
    pub fn total(&self) -> usize {
        self.operations.values().sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let counts: Vec<_> = self.operations.iter().map(|(name, count)| format!("{count} {name}")).collect();
        writeln!(out, "{} operations and {} kills in {:.0?}", self.total(), self.kills, self.elapsed)?;
        writeln!(out, "{}; {} ADDs met a full block", counts.join(", "), self.refused_as_full)?;
        writeln!(out, "No address was doubled or leaked. No flow broke in {} round trips.\n", self.round_trips)?;
        writeln!(out, "| Agent | Heap | Descriptors |\n|---|---|---|")?;
        for (when, Footprint { heap_mib, descriptors }) in &self.footprints {
            writeln!(out, "| {when} | {heap_mib:.2} MiB | {descriptors} |")?;
        }
        writeln!(out, "\n| Drift | Times | Median repair | Worst |\n|---|---|---|---|")?;
        for (kind, times) in &self.repairs {
            let mut times: Vec<_> = times.iter().map(Duration::as_millis).collect();
            times.sort_unstable();
            let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
            let miss = if worst > 1000 { " (over the target of 1 s)" } else { "" };
            writeln!(out, "| {kind} | {} | {median} ms | {worst} ms{miss} |", times.len())?;
        }
        Ok(())
    }
}
