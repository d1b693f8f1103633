//! Findings, and how they are shown.

use std::io::{ErrorKind, Write};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    cli::{
        Output,
        table::{Tone, table},
    },
    model::list,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something is broken, or does not do what it was told.
    Fault,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// Set where a report covers several nodes.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub check: String,
    pub severity: Severity,
    pub cause: String,
    pub cure: String,
}

impl Finding {
    pub fn new(severity: Severity, cause: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { node: String::new(), check: String::new(), severity, cause: cause.into(), cure: cure.into() }
    }

    pub fn of(self, check: &str) -> Self {
        Self { check: check.into(), ..self }
    }
}

impl Severity {
    pub fn fault_if(is_fault: bool) -> Self {
        if is_fault { Self::Fault } else { Self::Warning }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub faults: usize,
    pub warnings: usize,
    pub checks: Vec<String>,
    /// Faults first.
    pub findings: Vec<Finding>,
}

impl Report {
    pub fn new(checks: impl IntoIterator<Item: Into<String>>, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.severity);
        let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault).count();
        Self {
            faults,
            warnings: findings.len() - faults,
            checks: checks.into_iter().map(Into::into).collect(),
            findings,
        }
    }

    fn render(&self) -> String {
        // What many nodes have in common is said once.
        let mut groups: Vec<(&Finding, Vec<&str>)> = Vec::new();
        for finding in &self.findings {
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
            [
                [severity, check.into(), it.cause.clone().into()],
                ["".into(), "".into(), format!("cure: {}", it.cure).into()],
            ]
        });
        let checked = Tone::Faint.paint(&format!("Checked: {}.", list(&self.checks)));
        match table(["SEVERITY", "CHECK", "FINDING"], rows) {
            Some(table) => format!("{table}\n{checked}\n"),
            None => format!("{} {checked}\n", Tone::Good.paint("No findings.")),
        }
    }

    pub fn print(&self, output: Output) -> Result<()> {
        let text = match output {
            Output::Json => serde_json::to_string_pretty(self)? + "\n",
            Output::Table => self.render(),
        };
        match std::io::stdout().write_all(text.as_bytes()) {
            // A reader that has seen enough must not turn a fault into success.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }

    pub fn verdict(&self) -> Result<()> {
        ensure!(self.faults == 0, "found {} fault{}", self.faults, if self.faults == 1 { "" } else { "s" });
        Ok(())
    }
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
                             cure: mend
warning   a and 1 more: mtu  odd
                             cure: mend

Checked: mtu.
";
        assert_eq!(Report::new(["mtu"], findings).render(), expected);
    }
}
