//! `berth doctor`.

use anyhow::Result;
use berth_ctl::doctor::{Args, bundle};
use berth_dataplane::inspect;
use berth_node::diagnose::doctor::{
    facts::{self, Facts},
    judge,
};
use berth_proto::{
    findings::Report,
    notice::Details,
    status::Status,
    wire::{Failure, Request},
};

pub fn run(args: &Args) -> Result<()> {
    let target = args.bundle.as_deref().map(bundle::Target::open).transpose()?;
    let silence = |error: anyhow::Error| format!("{}: {}", args.location.socket.display(), error.root_cause());
    // An agent of the last release knows only the request for its status.
    let from_status = |_| args.location.ask::<Status>(&Request::Status).map(Details::from);
    let is_refusal = |error: &anyhow::Error| error.is::<Failure>();
    let agent =
        args.location.ask(&Request::Details).or_else(|it| if is_refusal(&it) { from_status(it) } else { Err(it) });
    let agent = agent.map_err(silence);
    let facts = facts::gather(agent, args.cni_conf_dir.as_deref(), args.masq_chain.as_ref())?;
    let report = Report::new(judge::CHECKS.map(|(name, _)| name), judge::findings(&facts));
    bundle::deliver(target, || contents(&facts, &report), &report, args.output)
}

fn contents(facts: &Facts, report: &Report) -> Result<bundle::Contents> {
    let or_why = |text: Result<String>| text.unwrap_or_else(|error| format!("{error:#}\n")).into_bytes();
    let mut contents = vec![
        (bundle::REPORT.into(), serde_json::to_vec_pretty(report)?),
        ("node.json".into(), serde_json::to_vec_pretty(facts)?),
        ("table.nft".into(), or_why(inspect::own_table())),
    ];
    if let Ok(status) = &facts.agent {
        contents.push(("status.json".into(), serde_json::to_vec_pretty(status)?));
    }
    Ok(contents)
}
