//! `kubectl berth doctor`: the cluster's own checks, and the doctor on each node.

use std::{ffi::OsString, io::Read};

use anyhow::{Context, Result};
use clap::{ArgMatches, FromArgMatches};
use flate2::read::GzDecoder;
use serde_json::Value;

use super::{
    checks::{self, Facts},
    command::forwarded,
    objects::{Agent, Object},
    place,
    tool::{Kubectl, for_each},
};
use crate::cli::doctor::{
    Args,
    bundle::{self, Contents, REPORT, Target},
    report::{Finding, Report, Severity},
};
use crate::cluster::api::names::{CONFIG, NAMESPACE};

/// One node's archive, unpacked.
const MAX_BUNDLE: u64 = 64 << 20;

pub fn run(kubectl: &Kubectl, matches: &ArgMatches) -> Result<()> {
    let args = Args::from_arg_matches(matches)?;
    let nodes = kubectl.nodes()?;
    let agents = match place(kubectl, matches)? {
        Some((node, _)) => vec![kubectl.agent_on(&node)?],
        None => kubectl.agents(&nodes)?,
    };
    let target = args.bundle.as_deref().map(Target::open).transpose()?;
    let mut arguments = forwarded("doctor", matches, &["bundle", "output"]);
    arguments.push(if target.is_some() { "--bundle=-" } else { "--output=json" }.into());

    let mut findings = checks::findings(&gather(kubectl, nodes));
    let (mut checked, mut contents) = (vec!["cluster".to_owned()], Contents::new());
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

fn gather(kubectl: &Kubectl, nodes: Vec<Object>) -> Facts {
    let mut facts = Facts { nodes, ..Facts::default() };
    let mut read = || -> [Result<()>; 5] {
        // As a table, the server sends names alone, and none of the ConfigMaps' data.
        let maps = kubectl.text(&["get", "configmaps", "--all-namespaces", "--no-headers"]).map(|table| {
            let row = |line: &str| {
                line.split_once(' ').and_then(|(a, b)| Some((a.into(), b.split_whitespace().next()?.into())))
            };
            facts.config_maps = table.lines().filter_map(row).collect();
        });
        let services = kubectl.list(&["servicecidrs.networking.k8s.io"]).map(|list| facts.services = list);
        let pools = kubectl.list(&["ippools.berth.dev"]).map(|list| facts.pools = list);
        let name = format!("metadata.name={CONFIG}");
        let named = |kind, name| [kind, "--namespace", NAMESPACE, "--field-selector", name];
        let controllers = kubectl.list(&named("deployments", "metadata.name=berth-controller"));
        let keys = kubectl.list::<Value>(&named("configmaps", &name)).map(|maps| {
            let data = maps.iter().flat_map(|map| [&map["data"], &map["binaryData"]]).filter_map(Value::as_object);
            facts.config_keys = data.flat_map(|data| data.keys().cloned()).collect();
        });
        [
            maps.context("cannot list configmaps"),
            keys,
            services,
            pools,
            controllers.map(|list| facts.controllers = list),
        ]
    };
    facts.gaps = read().into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
    facts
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
    let cure = "check that the node is up and that you may exec in kube-system, or run `berth doctor` on the node";
    let examined =
        agent.running().and_then(|_| ask().map_err(|error| (format!("cannot run the doctor: {error:#}"), cure.into())));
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
