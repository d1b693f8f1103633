//! `kubectl berth explain`: turns pods into addresses, and asks the sender's node.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use berth_api::names::has_ended;
use berth_proto::explain::parse_destination;
use clap::ArgMatches;

use super::{
    command::{NODE, forwarded},
    objects::Object,
    tool::Kubectl,
};
use crate::explain::{Args, print};

pub fn run(kubectl: &Kubectl, args: &Args, matches: &ArgMatches) -> Result<()> {
    let (node, sources) = match (args.pod.parse::<IpAddr>(), matches.get_one::<String>(NODE)) {
        (Ok(address), Some(node)) => (node.clone(), vec![address]),
        (Ok(address), None) => {
            let selector = format!("--field-selector=status.podIP={address},status.phase=Running");
            let pods: Vec<Object> = kubectl.list(&["pods", "--all-namespaces", &selector])?;
            let pod =
                pods.first().with_context(|| format!("no running pod's first address is {address}; add --node"))?;
            (pod.node()?.into(), vec![address])
        }
        (Err(_), node) => {
            let pod = kubectl.pod(&args.pod)?;
            let actual = pod.node()?;
            ensure!(node.is_none_or(|node| node == actual), "the pod {} is on {actual}; leave out --node", pod.name());
            (actual.into(), addresses(&pod)?)
        }
    };
    let (targets, port) = match parse_destination(&args.destination) {
        Some((address, port)) => (vec![address], port),
        None => {
            let pod = kubectl.pod(&args.destination);
            (
                addresses(
                    &pod.context("the destination is neither an address nor a pod, and berth resolves no names")?,
                )?,
                None,
            )
        }
    };
    // With no family in common, the agent says so.
    let mut pairs = sources.iter().flat_map(|source| targets.iter().map(move |target| (*source, *target)));
    let (source, target) = pairs.find(|(a, b)| a.is_ipv4() == b.is_ipv4()).unwrap_or((sources[0], targets[0]));
    let target = port.map_or_else(|| target.to_string(), |port| std::net::SocketAddr::new(target, port).to_string());

    let mut arguments = forwarded("explain", matches, &["pod", "destination", "output"]);
    arguments.extend(["--output=json".into(), source.to_string().into(), target.into()]);
    let answer = kubectl.ask(&kubectl.agent_on(&node)?, &arguments)?;
    print(&serde_json::from_slice(&answer).context("cannot understand the agent's answer")?, args.output)
}

/// At least one.
fn addresses(pod: &Object) -> Result<Vec<IpAddr>> {
    let (name, addresses) = (pod.name(), pod.addresses());
    let is_over = pod.status["phase"].as_str().is_some_and(has_ended);
    ensure!(!is_over, "the pod {name} has ended, and its address may be another's by now");
    ensure!(
        !addresses.is_empty(),
        "the pod {name} has no address yet; see its events, and `kubectl berth doctor --pod {name}`"
    );
    Ok(addresses)
}
