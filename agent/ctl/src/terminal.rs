//! What the commands share in talking to a person.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};

use crate::table::harmless;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Output {
    Table,
    Json,
}

/// Progress goes to standard error, where a reader that leaves cannot stop the work halfway.
pub fn say(line: &str) {
    _ = writeln!(io::stderr(), "{}", harmless(line));
}

pub fn confirm(yes: bool, question: &str) -> Result<()> {
    if yes {
        return Ok(());
    }
    ensure!(
        io::stdin().is_terminal(),
        "nothing was changed, because there is no terminal to ask for confirmation; give --yes"
    );
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}
