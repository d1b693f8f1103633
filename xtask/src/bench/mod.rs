//! berth against Debian's ptp and host-local with ip-masq-agent's iptables rules.
//!
//! The two take turns within each round, so a figure is the median of ratios between neighbouring samples.

pub mod busy;
mod chart;
pub mod claims;
pub mod cluster;
mod cpu;
pub mod failover;
mod forwarding;
pub mod growth;
mod host;
pub mod masquerade;
pub mod moving;
pub mod network_policy;
mod report;
mod setup;

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::{is_rerun, say, target_dir, workspace};
use crate::suites;

#[derive(clap::Args)]
pub struct Args {
    /// Measure only the rows whose names contain this, in any letter case.
    filter: Option<String>,
    /// Draw the chart into docs/performance.svg.
    #[arg(long)]
    docs: bool,
}

/// The user's choice of rows.
struct Filter(String);

impl Filter {
    fn wants(&self, name: &str) -> bool {
        name.to_lowercase().contains(&self.0)
    }
}

pub fn run(args: Args) -> Result<()> {
    let filter = Filter(args.filter.unwrap_or_default().to_lowercase());
    let names: Vec<_> = forwarding::names().chain(setup::NAMES.map(String::from)).collect();
    ensure!(
        names.iter().any(|name| filter.wants(name)),
        "no row matches `{}`; the rows are:\n  {}",
        filter.0,
        names.join("\n  ")
    );
    let folder = target_dir().join("bench");
    let table = folder.join("performance.md");
    let chart = if args.docs { workspace().join("docs") } else { folder.clone() }.join("performance.svg");

    if !is_rerun() {
        // Made here, so that they do not belong to root.
        fs::create_dir_all(folder)?;
        for file in [&table, &chart] {
            fs::File::options().create(true).append(true).open(file)?;
        }
        return suites::rerun_in_lab();
    }

    let mut rows = forwarding::measure(&filter)?;
    rows.extend(setup::measure(&filter));
    let markdown = report::markdown(&rows)?;
    print!("{markdown}");
    fs::write(&table, markdown)?;
    fs::write(&chart, chart::svg(&rows))?;
    say(format!("wrote {} and {}", table.display(), chart.display()));
    Ok(())
}
