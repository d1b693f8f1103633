//! berth against Debian's ptp and host-local with ip-masq-agent's iptables rules.
//!
//! The two take turns within each round, so a figure is the median of ratios between neighbouring samples.

pub mod busy;
mod chart;
pub mod claims;
pub mod cluster;
mod cpu;
pub mod failover;
mod fast_path;
mod forwarding;
pub mod growth;
pub mod history;
mod host;
mod load;
pub mod masquerade;
pub mod moving;
pub mod network_policy;
mod report;
mod route;
mod setup;
mod work;

use std::fs;

use anyhow::{Result, ensure};

use self::report::Row;
use crate::shell::{is_rerun, say, target_dir, workspace};
use crate::{suites, tools};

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

    fn take(&self, measures: Vec<Measure>) -> Result<Vec<Row>> {
        let take = |Measure { name, take }| {
            say(&name);
            Ok(Row { name, ..take()? })
        };
        measures.into_iter().filter(|it| self.wants(&it.name)).map(take).collect()
    }
}

/// A row that has not been measured yet.
struct Measure {
    name: String,
    take: Box<dyn Fn() -> Result<Row>>,
}

impl Measure {
    fn new(name: String, take: impl Fn() -> Result<Row> + 'static) -> Self {
        Self { name, take: Box::new(take) }
    }
}

pub fn run(args: Args) -> Result<()> {
    let filter = Filter(args.filter.unwrap_or_default().to_lowercase());
    let (forwarding, load, fast_path) = (forwarding::measures(), load::measures(), fast_path::measures());
    let measures = forwarding.iter().chain(&load).chain(&fast_path);
    let names: Vec<_> = measures.map(|it| it.name.clone()).chain(setup::NAMES.map(String::from)).collect();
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
        return suites::rerun_with_cluster_and(&[(load::NGINX, tools::for_load()?.as_os_str())]);
    }

    let mut rows = filter.take(forwarding)?;
    rows.extend(setup::measure(&filter));
    fs::write(&chart, chart::svg(&rows))?;
    rows.extend(filter.take(load)?);
    rows.extend(filter.take(fast_path)?);
    let markdown = report::markdown(&rows)?;
    print!("{markdown}");
    fs::write(&table, markdown)?;
    say(format!("wrote {} and {}", table.display(), chart.display()));
    Ok(())
}
