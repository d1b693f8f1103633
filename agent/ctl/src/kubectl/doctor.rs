//! `kubectl berth doctor`: the cluster's own checks, and the doctor on each node.

use std::{ffi::OsString, io::Read};

use anyhow::{Context, Result};
use berth_proto::findings::{Finding, Report, Severity};
use clap::ArgMatches;
use flate2::read::GzDecoder;

use super::{
    checks,
    command::{NODE, POD, forwarded},
    gather::gather,
    objects::Agent,
    stuck,
    tool::{Kubectl, for_each},
};
use crate::doctor::{
    Args,
    bundle::{self, Contents, REPORT, Target},
};

/// One node's archive, unpacked.
const MAX_BUNDLE: u64 = 64 << 20;

pub fn run(kubectl: &Kubectl, args: &Args, matches: &ArgMatches) -> Result<()> {
    let nodes = kubectl.nodes()?;
    let pod = matches.get_one::<String>(POD).map(|name| kubectl.pod(name)).transpose()?;
    let of_pod = pod.as_ref().map(|pod| stuck::Facts::gather(kubectl, pod)).transpose()?;
    let mut findings = of_pod.as_ref().map(|facts| facts.findings(&nodes)).unwrap_or_default();
    // For a pod that is on no node, every node may be the reason.
    let node = pod.as_ref().and_then(|pod| pod.node().ok()).or(matches.get_one::<String>(NODE).map(String::as_str));
    let agents = match node {
        Some(node) => vec![kubectl.agent_on(node)?],
        None => kubectl.agents(&nodes)?,
    };
    let target = args.bundle.as_deref().map(Target::open).transpose()?;
    let mut arguments = forwarded("doctor", matches, &["bundle", "output"]);
    arguments.push(if target.is_some() { "--bundle=-" } else { "--output=json" }.into());

    findings.extend(checks::findings(&gather(kubectl, nodes)));
    let (mut checked, mut contents) = (vec!["cluster".to_owned()], Contents::new());
    checked.extend(of_pod.map(|_| "pod".into()));
    let answers = for_each(&agents, |agent| examine(kubectl, agent, &arguments, target.is_some()));
    for (Agent { node, .. }, (report, files)) in agents.iter().zip(answers) {
        findings.extend(report.findings.into_iter().map(|finding| Finding { node: node.clone(), ..finding }));
        contents.extend(files.into_iter().map(|(name, bytes)| (format!("nodes/{node}/{name}"), bytes)));
        checked.extend(report.checks.into_iter().filter(|check| !checked.contains(check)).collect::<Vec<_>>());
    }
    let report = Report::new(checked, findings);
    contents.insert(0, (REPORT.into(), serde_json::to_vec_pretty(&report)?));
    bundle::deliver(target, || Ok(contents), &report, args.output)
}

/// A node that cannot be examined is a fault of its own.
fn examine(kubectl: &Kubectl, agent: &Agent, arguments: &[OsString], bundles: bool) -> (Report, Contents) {
    let ask = || -> Result<(Report, Contents)> {
        let answer = kubectl.ask(agent, arguments)?;
        let files =
            if bundles { unpack(&answer).context("its archive is damaged")? } else { vec![(REPORT.into(), answer)] };
        let (_, report) = files.iter().find(|(name, _)| name == REPORT).context("its archive has no report")?;
        Ok((serde_json::from_slice(report).context("cannot understand its report")?, files))
    };
    let namespace = kubectl.agent_namespace();
    let cure =
        format!("check that the node is up and that you may exec in {namespace}, or run `berth doctor` on the node");
    let examined =
        agent.running().and_then(|_| ask().map_err(|error| (format!("cannot run the doctor: {error:#}"), cure)));
    examined.unwrap_or_else(|(cause, cure)| {
        (Report::new(["agent"], vec![Finding::new(Severity::Fault, cause, cure).of("agent")]), Contents::new())
    })
}

/// Keeps file names alone, so that a node cannot place anything outside its folder.
fn unpack(archive: &[u8]) -> Result<Contents> {
    let mut contents = Contents::new();
    for entry in tar::Archive::new(GzDecoder::new(archive).take(MAX_BUNDLE)).entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        let name = entry.path()?.file_name().context("an entry has no name")?.to_string_lossy().into_owned();
        entry.by_ref().take(MAX_BUNDLE).read_to_end(&mut bytes)?;
        contents.push((name, bytes));
    }
    Ok(contents)
}
