//! The arguments and the output of `berth history`.

mod text;
pub mod time;

use std::{io::Write, time::Duration};

use anyhow::{Result, anyhow, ensure};
use berth_proto::history::{Answer, Endpoint, Question, Window};
use jiff::{Timestamp, tz::TimeZone};

use crate::{
    location::Location,
    terminal::{Output, say},
};

pub const EXAMPLES: &str = "Examples:
  berth history 10.244.1.17                    # every pod that has had this address
  berth history 10.244.1.17 --at '2h ago'
  berth history 192.0.2.11:40312 --at 2027-03-01T14:03:07Z --to 203.0.113.7:443

A masqueraded or egress address can be traced only if the agents run with --flow-log translated.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pod's address, or the address and port that a host outside the cluster saw.
    #[arg(value_name = "ADDRESS[:PORT]")]
    pub about: Endpoint,
    /// Only at this time: with a zone, in local time, or as in `2h ago`. `14:03` means that whole minute.
    #[arg(long, value_name = "TIME")]
    at: Option<String>,
    /// Also look this long before and after --at, for a log whose clock may be off.
    #[arg(long, value_name = "DURATION", requires = "at", value_parser = time::duration)]
    margin: Option<Duration>,
    /// Only connections to this destination.
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    to: Option<Endpoint>,
    #[command(flatten)]
    pub location: Location,
    /// The output format. The JSON is a list, and gaps in the records go to standard error.
    #[arg(short, long, default_value = "table")]
    output: Output,
    /// With -o json: print an object with the lists `entries` and `gaps`.
    #[arg(long)]
    with_gaps: bool,
}

impl Args {
    pub fn question(&self, now: Timestamp) -> Result<Question> {
        let mut window = Window::ALWAYS;
        if let Some(text) = &self.at {
            // Without TZ, a machine that has no zone is in UTC, as the agent's container is.
            let zone = std::env::var("TZ").unwrap_or_default();
            ensure!(
                zone.is_empty() || TimeZone::try_system().is_ok(),
                "this machine does not know the zone {zone:?} in TZ"
            );
            let Window { from, until } =
                time::window(text, &now.to_zoned(TimeZone::system())).map_err(|why| anyhow!(why))?;
            let margin = self.margin.unwrap_or_default();
            window = Window { from: from.saturating_sub(margin)?, until: until.saturating_add(margin)? };
            let is_past = window.from.duration_since(now).as_mins() < 1;
            ensure!(is_past, "{text:?} is {from}, which is in the future; check its zone");
        }
        Ok(Question { about: self.about, to: self.to, window })
    }

    pub fn print(&self, question: &Question, answer: &Answer) -> Result<()> {
        let zone = TimeZone::system();
        let text = match self.output {
            Output::Table => text::time_asked(question.window, &zone) + &text::entries(answer, self.about, &zone),
            Output::Json if self.with_gaps => serde_json::to_string_pretty(answer)? + "\n",
            Output::Json => serde_json::to_string_pretty(&answer.entries)? + "\n",
        };
        std::io::stdout().write_all(text.as_bytes())?;
        let gaps = text::gaps(&answer.gaps, &zone);
        match self.output {
            Output::Table => gaps.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"))?,
            Output::Json if self.with_gaps => {}
            Output::Json => gaps.iter().for_each(|line| say(line)),
        }
        Ok(())
    }
}
