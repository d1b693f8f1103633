//! `kubectl berth explain`: turns pods into addresses, and asks the sender's node. The receiver's node adds the
//! verdict of its network policy, where the first cannot.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use berth_api::names::has_ended;
use berth_proto::{
    explain::{Explanation, Outcome, POLICY_ELSEWHERE, Target},
    network_policy::Direction,
};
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
            let pod = pod_at(kubectl, address)?;
            let pod = pod.with_context(|| format!("no running pod's first address is {address}; add --node"))?;
            (pod.node()?.into(), vec![address])
        }
        (Err(_), node) => {
            let pod = kubectl.pod(&args.pod)?;
            let actual = pod.node()?;
            ensure!(node.is_none_or(|node| node == actual), "the pod {} is on {actual}; leave out --node", pod.name());
            (actual.into(), addresses(&pod)?)
        }
    };
    let destination = Target::parse(args.destination.trim());
    let (targets, receiver) = match destination.address {
        Some(address) => (vec![address], None),
        None => {
            let pod = kubectl.pod(destination.host);
            let pod = pod.context("the destination is neither an address nor a pod, and berth resolves no names")?;
            (addresses(&pod)?, Some(pod))
        }
    };
    // With no family in common, the agent says so.
    let mut pairs = sources.iter().flat_map(|source| targets.iter().map(move |target| (*source, *target)));
    let (source, target) = pairs.find(|(a, b)| a.is_ipv4() == b.is_ipv4()).unwrap_or((sources[0], targets[0]));

    let ask = |node: &str, destination: String| -> Result<Explanation> {
        let mut arguments = forwarded("explain", matches, &["pod", "destination", "output"]);
        arguments.extend(["--output=json".into(), source.to_string().into(), destination.into()]);
        let answer = kubectl.ask(&kubectl.agent_on(node)?, &arguments)?;
        serde_json::from_slice(&answer).context("cannot understand the agent's answer")
    };
    let mut answer = ask(&node, destination.at(target))?;
    if let Some(at) = answer.steps.iter().position(|step| step.topic == POLICY_ELSEWHERE) {
        // For a Service, the receiver is the backend that conntrack shows.
        let backend = answer.flows.first().map(|flow| flow.endpoint).filter(|it| it.ip() != target);
        let (target, port) = backend.map_or((target, destination.port), |it| (it.ip(), Some(it.port())));
        let ask_receiver = || {
            let pod = receiver.map_or_else(|| pod_at(kubectl, target), |pod| Ok(Some(pod)))?;
            let pod = pod.with_context(|| format!("no running pod's first address is {target}"))?;
            ask(pod.node()?, Target { port, ..destination }.at(target))
        };
        match ask_receiver() {
            Ok(other) => add_ingress(&mut answer, at, other),
            Err(error) => {
                answer.steps[at].text = format!("cannot ask the receiver's node about its ingress: {error:#}")
            }
        }
    }
    print(&answer, args.output)
}

fn pod_at(kubectl: &Kubectl, address: IpAddr) -> Result<Option<Object>> {
    let selector = format!("--field-selector=status.podIP={address},status.phase=Running");
    Ok(kubectl.list::<Object>(&["pods", "--all-namespaces", &selector])?.into_iter().next())
}

/// Puts the receiver's node's word on ingress in place of the step `at`.
fn add_ingress(answer: &mut Explanation, at: usize, other: Explanation) {
    let Some(step) = other.steps.iter().find(|step| step.topic == <&str>::from(Direction::Ingress)) else {
        return answer.steps[at].text = "the receiver's node does not enforce network policy for it".into();
    };
    answer.steps[at] = step.clone();
    let verdict = other.summary.split_once(": ").map(|(_, verdict)| verdict).filter(|it| it.contains("receiver's"));
    if let Some(((ends, _), verdict)) = answer.summary.split_once(": ").zip(verdict)
        && answer.outcome != Outcome::Dropped
    {
        (answer.summary, answer.outcome, answer.source) = (format!("{ends}: {verdict}"), other.outcome, None);
    }
}

/// At least one.
fn addresses(pod: &Object) -> Result<Vec<IpAddr>> {
    let (name, addresses) = (pod.name(), pod.addresses());
    let is_over = pod.status["phase"].as_str().is_some_and(has_ended);
    ensure!(!is_over, "the pod {name} has ended, and its address may belong to another pod by now");
    ensure!(
        !addresses.is_empty(),
        "the pod {name} has no address yet; see its events, and `kubectl berth doctor --pod {name}`"
    );
    Ok(addresses)
}
