//! `kubectl berth history`: finds the nodes that know of an address.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, anyhow, ensure};
use berth_api::objects::Node;
use berth_proto::history::{Answer, Entry, Gap, Identity, Question, Records, TOO_MANY, Window};
use clap::ArgMatches;
use jiff::{SignedDuration, Timestamp};

use super::{
    command::NODE,
    objects::Agent,
    tool::{Kubectl, for_each},
};
use crate::{history::Args, terminal::say};

/// Each costs a question to a node, or to all of them.
const MAX_SOURCES: usize = 50;
/// A gateway keeps the entry of a pod that has gone for this long, by conntrack's default.
const STALE_FOR: SignedDuration = SignedDuration::from_hours(5 * 24);

struct Cluster<'a> {
    kubectl: &'a Kubectl,
    nodes: Vec<Node>,
    agents: Vec<Agent>,
}

pub fn run(kubectl: &Kubectl, args: &Args, matches: &ArgMatches) -> Result<()> {
    let (question, nodes) = (args.question(Timestamp::now())?, kubectl.nodes()?);
    let cluster = Cluster { kubectl, agents: kubectl.agents(&nodes)?, nodes };
    let mut answer = match matches.get_one::<String>(NODE) {
        Some(node) => cluster.ask(&kubectl.agent_on(node)?, &question)?,
        None => cluster.search(&question)?,
    };
    cluster.name_remote_pods(&mut answer)?;
    answer.entries.sort_by_key(|entry| entry.from);
    args.print(&question, &answer)?;
    if answer.entries.is_empty() {
        say("A node that has left the cluster took its records with it.");
    }
    Ok(())
}

/// The time is sent exactly, since the agent's container has another zone than the user.
fn arguments(Question { about, to, window }: &Question) -> Vec<String> {
    let mut arguments = ["history", "--output=json", "--with-gaps"].map(String::from).to_vec();
    if *window != Window::ALWAYS {
        let margin = window.until.duration_since(window.from) / 2;
        arguments.extend([format!("--at={:.9}", window.from + margin), format!("--margin={margin:#}")]);
    }
    arguments.into_iter().chain(to.map(|to| format!("--to={to}"))).chain([about.to_string()]).collect()
}

impl Cluster<'_> {
    fn ask(&self, agent: &Agent, question: &Question) -> Result<Answer> {
        let answer = self.kubectl.ask(agent, &arguments(question)).and_then(|it| Ok(serde_json::from_slice(&it)?));
        // This is how the previous release refuses a command that it lacks.
        let is_older = answer.as_ref().is_err_and(|error: &anyhow::Error| error.to_string().contains("'--help'"));
        let answer = if is_older { Err(anyhow!("its agent is of a release that keeps no history")) } else { answer };
        answer.with_context(|| format!("cannot ask {}", agent.node))
    }

    /// A node that cannot be asked counts as one long gap.
    fn ask_each(&self, agents: &[&Agent], question: &Question) -> Result<(Answer, usize)> {
        let (mut all, mut answered) = (Answer::default(), 0);
        for (agent, answer) in agents.iter().zip(for_each(agents, |agent| self.ask(agent, question))) {
            match answer {
                Ok(Answer { entries, gaps }) => {
                    all.entries.extend(entries);
                    all.gaps.extend(gaps);
                    answered += 1;
                }
                Err(error) if error.root_cause().to_string() == TOO_MANY => return Err(error),
                Err(error) => {
                    say(&format!("warning: {error:#}"));
                    let (node, records) = (agent.node.clone(), Records::Addresses);
                    all.gaps.push(Gap { node, records, from: None, until: None, pod_before: None, pod_after: None });
                }
            }
        }
        Ok((all, answered))
    }

    /// Asks the node that has the address or its podCIDR. Any other address can move, and so needs all nodes.
    fn search(&self, question: &Question) -> Result<Answer> {
        let address = question.about.address;
        let has_it = |node: &Node| {
            node.addresses().any(|it| it == address) || node.blocks().iter().any(|it| it.contains(&address))
        };
        let is_likely = |agent: &&Agent| self.nodes.iter().any(|node| node.name() == agent.node && has_it(node));
        let (likely, others): (Vec<_>, Vec<_>) = self.agents.iter().partition(is_likely);
        let (mut answer, mut answered) = self.ask_each(&likely, question)?;
        if answer.entries.is_empty() {
            let (Answer { entries, mut gaps }, count) = self.ask_each(&others, question)?;
            if entries.is_empty() && !likely.is_empty() {
                // The others can hardly have had the address. Only those that gave no answer at all are worth a line.
                gaps.retain(|gap| gap.records == Records::Addresses && gap.from.or(gap.until).is_none());
            }
            answer.entries = entries;
            answer.gaps.extend(gaps);
            answered += count;
        }
        ensure!(answered > 0, "no node answered");
        // An address is on one node at a time, so it does not matter what the others missed meanwhile.
        let covers = |entry: &Entry, gap: &Gap| {
            let (from, until) = (gap.from.unwrap_or(Timestamp::MIN), gap.until.unwrap_or(Timestamp::MAX));
            let known = entry.window();
            entry.translation.is_none()
                && known.from <= from.max(question.window.from)
                && until.min(question.window.until) <= known.until
        };
        answer.gaps.retain(|gap| !answer.entries.iter().any(|entry| covers(entry, gap)));
        if answer.entries.iter().any(|entry| entry.translation.is_none()) {
            answer.gaps.retain(|gap| gap.records == Records::Addresses);
        }
        Ok(answer)
    }

    /// An egress gateway knows only the address of another node's pod.
    fn name_remote_pods(&self, answer: &mut Answer) -> Result<()> {
        let unknown_source = |entry: &Entry| -> Option<IpAddr> {
            Some(entry.translation.as_ref().filter(|_| entry.identity == Identity::default())?.source.ip())
        };
        let sources: BTreeSet<IpAddr> = answer.entries.iter().filter_map(unknown_source).collect();
        if sources.len() > MAX_SOURCES {
            say(&format!("warning: only the first {MAX_SOURCES} sources are looked up; give a port, --at or --to"));
        }
        for source in sources.into_iter().take(MAX_SOURCES) {
            let (own, rest): (Vec<_>, _) = answer.entries.drain(..).partition(|it| unknown_source(it) == Some(source));
            // If the start is unknown, any pod that has lately had the address is a candidate.
            let began = |it: &Entry| match it.began_by {
                Some(until) => Window { from: it.from, until },
                None => Window { from: it.from.saturating_sub(STALE_FOR).unwrap_or(it.from), until: it.from },
            };
            let join = |all: Window, it: Window| Window { from: all.from.min(it.from), until: all.until.max(it.until) };
            let window = own.iter().map(began).reduce(join).unwrap_or(Window::ALWAYS);
            let holders = self.search(&Question { about: source.into(), to: None, window })?;
            answer.entries = rest;
            answer.entries.extend(own.into_iter().flat_map(|it| it.clone().attributed(&holders.entries, began(&it))));
            let gaps =
                holders.gaps.into_iter().filter(|it| it.records == Records::Addresses && !answer.gaps.contains(it));
            answer.gaps.extend(Vec::from_iter(gaps));
        }
        Ok(())
    }
}
