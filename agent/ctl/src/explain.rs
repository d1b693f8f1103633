//! The arguments and the output of `berth explain`.

use std::io::Write;

use anyhow::Result;
use berth_proto::explain::{Explanation, Outcome};

use crate::{
    location::Location,
    table::{Tone, table},
    terminal::Output,
};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth explain shop/web-0 203.0.113.7        # is it masqueraded, and by which rule?
  berth explain shop/web-0 10.96.0.10:53      # which endpoint do its flows to a Service reach?
  berth explain shop/web-0 shop/db-0:5432     # to another pod: which network policy decides?
  berth explain 10.244.1.17 10.0.0.9 -o json  # by address, as --masquerade-only needs")]
pub struct Args {
    /// The sender: NAMESPACE/POD, a container ID, or a source address.
    #[arg(value_name = "NAMESPACE/POD")]
    pub pod: String,

    /// An address or another pod, with an optional port, such as 10.0.0.9:443 or shop/dns-0:53/udp. berth resolves no
    /// DNS names and sends no packets.
    pub destination: String,

    #[command(flatten)]
    pub location: Location,

    /// The output format. JSON also has the outcome, source, device and flows as fields.
    #[arg(short, long, default_value = "table")]
    pub output: Output,
}

pub fn print(answer: &Explanation, output: Output) -> Result<()> {
    let text = match output {
        Output::Json => serde_json::to_string_pretty(answer)? + "\n",
        Output::Table => {
            let tone = match answer.outcome {
                Outcome::Dropped | Outcome::Unreachable => Tone::Bad,
                _ if answer.steps.iter().any(|step| step.fault) => Tone::Warning,
                _ => Tone::Good,
            };
            let rows = answer.steps.iter().map(|step| {
                [if step.fault { Tone::Bad } else { Tone::Plain }.cell(&step.topic), step.text.clone().into()]
            });
            format!("{}\n\n{}", tone.paint(&answer.summary), table(["STEP", "WHAT HAPPENS"], rows).unwrap_or_default())
        }
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
