//! Shows the doctor's findings.

use std::io::{ErrorKind, Write};

use anyhow::{Result, ensure};
use berth_proto::{
    findings::{Finding, Report, Severity},
    list,
};

use crate::{
    table::{Tone, table},
    terminal::Output,
};

fn render(report: &Report) -> String {
    // What many nodes have in common is said once.
    let mut groups: Vec<(&Finding, Vec<&str>)> = Vec::new();
    for finding in &report.findings {
        let place = groups.iter().position(|(it, _)| (&it.cause, &it.cure) == (&finding.cause, &finding.cure));
        let place = place.unwrap_or_else(|| {
            groups.push((finding, Vec::new()));
            groups.len() - 1
        });
        groups[place].1.extend(Some(finding.node.as_str()).filter(|node| !node.is_empty()));
    }
    let rows = groups.iter().flat_map(|(it, nodes)| {
        let severity =
            if it.severity == Severity::Fault { Tone::Bad.cell("fault") } else { Tone::Warning.cell("warning") };
        let check = match nodes.as_slice() {
            [] => it.check.clone(),
            [node] => format!("{node}: {}", it.check),
            [first, others @ ..] => format!("{first} and {} more: {}", others.len(), it.check),
        };
        [[severity, check.into(), it.cause.clone().into()], ["".into(), "".into(), format!("fix: {}", it.cure).into()]]
    });
    let checked = Tone::Faint.paint(&format!("Checked: {}.", list(&report.checks)));
    match table(["SEVERITY", "CHECK", "FINDING"], rows) {
        Some(table) => format!("{table}\n{checked}\n"),
        None => format!("{} {checked}\n", Tone::Good.paint("No findings.")),
    }
}

pub fn print(report: &Report, output: Output) -> Result<()> {
    let text = match output {
        Output::Json => serde_json::to_string_pretty(report)? + "\n",
        Output::Table => render(report),
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        // A reader that has seen enough must not turn a fault into success.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn verdict(report: &Report) -> Result<()> {
    ensure!(report.faults == 0, "found {} fault{}", report.faults, if report.faults == 1 { "" } else { "s" });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_come_first_and_what_nodes_share_is_said_once() {
        let on = |node: &str, severity, cause| Finding {
            node: node.into(),
            ..Finding::new(severity, cause, "mend").of("mtu")
        };
        let findings =
            vec![on("a", Severity::Warning, "odd"), on("b", Severity::Warning, "odd"), on("b", Severity::Fault, "bad")];
        let expected = "\
SEVERITY  CHECK              FINDING
fault     b: mtu             bad
                             fix: mend
warning   a and 1 more: mtu  odd
                             fix: mend

Checked: mtu.
";
        assert_eq!(render(&Report::new(["mtu"], findings)), expected);
    }
}
