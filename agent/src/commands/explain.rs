//! `berth explain`.

use anyhow::{Context, Result};
use berth_ctl::explain::{Args, print};
use berth_node::diagnose::explain::from_kernel;
use berth_policy::masquerade::DEFAULT_CHAIN;
use berth_proto::{client::Silence, explain::Question, wire::Request};

pub fn run(args: &Args) -> Result<()> {
    let question = Question { pod: args.pod.clone(), destination: args.destination.clone() };
    let answer = match args.location.ask(&Request::Explain(question.clone())) {
        Err(error) if error.downcast_ref::<Silence>().is_some() => {
            let silence = format!("the agent does not answer at {}", args.location.socket.display());
            from_kernel(&question, &silence, DEFAULT_CHAIN).context(silence)?
        }
        answer => answer?,
    };
    print(&answer, args.output)
}
