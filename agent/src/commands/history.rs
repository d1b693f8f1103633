//! `berth history`.

use anyhow::Result;
use berth_ctl::history::Args;
use berth_node::history::answer;
use berth_proto::wire::Request;
use jiff::Timestamp;

pub fn run(args: &Args) -> Result<()> {
    let now = Timestamp::now();
    let question = args.question(now)?;
    // Without an agent the files end sooner, and the answer shows that as a gap.
    _ = args.location.ask::<()>(&Request::SyncHistory(question.about));
    args.print(&question, &answer(&args.location.state_dir, &question, now)?)
}
