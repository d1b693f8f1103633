//! `berth status`.

mod filter;
mod screen;

use std::{
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use anyhow::{Context, Result};
use berth_proto::{status::Status, wire::Request};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use self::{filter::Filter, screen::Size};
use super::location::Location;
use crate::{table::Tone, terminal::Output};

/// Moves the cursor to the top left, and clears from there.
const REDRAW: &str = "\x1b[H\x1b[J";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,

    /// Show every row in full, however many screens that takes.
    #[arg(short, long)]
    all: bool,

    /// Redraw the screen until interrupted. If the output is a pipe or JSON, print each change instead. JSON has one
    /// document per line.
    #[arg(short, long)]
    watch: bool,

    /// How often --watch asks the agent.
    #[arg(long, value_name = "SECONDS", default_value_t = 2, requires = "watch")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=3600))]
    interval: u16,

    /// The output format. JSON is the document at /status, without the attachments and events that a filter excludes.
    #[arg(short, long, default_value = "table")]
    output: Output,

    #[command(flatten)]
    location: Location,
}

pub fn run(args: &Args) -> Result<()> {
    if args.watch {
        return watch(args);
    }
    let text = match args.output {
        Output::Json => format!("{:#}\n", args.document()?),
        Output::Table => args.screen(&args.location.ask(&Request::Status)?),
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

/// Outlasts the agent, since its restart is often what is being watched.
fn watch(args: &Args) -> Result<()> {
    let redraws = stdout().is_terminal() && matches!(args.output, Output::Table);
    let mut last = None;
    loop {
        let now = args.location.ask(&Request::Status).and_then(|whole: Value| {
            let status = understand(&whole)?;
            Ok((args.filter.narrow(whole, &status), status))
        });
        let seen = Some(now.as_ref().map(|(document, _)| document.clone()).map_err(|error| format!("{error:#}")));
        if redraws || seen != last {
            let text = match (now, args.output) {
                (Ok((document, _)), Output::Json) => format!("{document}\n"),
                (Ok((_, status)), Output::Table) if redraws => format!("{REDRAW}{}", args.screen(&status)),
                (Ok((_, status)), Output::Table) => format!("{:.0}\n{}\n", Timestamp::now(), args.screen(&status)),
                (Err(error), _) if redraws => format!("{REDRAW}{}\n", Tone::Bad.paint(&format!("{error:#}"))),
                (Err(error), _) => {
                    eprintln!("error: {error:#}");
                    String::new()
                }
            };
            stdout().write_all(text.as_bytes())?;
        }
        last = seen;
        std::thread::sleep(Duration::from_secs(args.interval.into()));
    }
}

fn understand(document: &Value) -> Result<Status> {
    Status::deserialize(document).context("cannot understand the agent's status")
}

impl Args {
    fn document(&self) -> Result<Value> {
        let whole: Value = self.location.ask(&Request::Status)?;
        if !self.filter.is_set() {
            return Ok(whole);
        }
        let status = understand(&whole)?;
        Ok(self.filter.narrow(whole, &status))
    }

    fn screen(&self, status: &Status) -> String {
        screen::render(status, &self.filter, if self.all { Size::ENDLESS } else { size() }, Timestamp::now())
    }
}

/// The terminal's size. `kubectl exec` gives none by default, yet its output is read on one.
fn size() -> Size {
    let mut window = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the call writes one `winsize`, or fails and writes nothing.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut window) };
    match (window.ws_row, window.ws_col) {
        (0, _) | (_, 0) => Size::USUAL,
        (rows, columns) => Size { rows: rows.into(), columns: columns.into() },
    }
}
