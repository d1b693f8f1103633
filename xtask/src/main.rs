//! Every developer command: `cargo xtask --help` lists them.

mod ebpf;
mod shell;
mod tools;

use clap::Parser;

/// berth's developer commands. Each installs what it lacks, with sudo when not root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed eBPF object and the digest of its sources.
    Ebpf,
}

fn main() -> std::process::ExitCode {
    let outcome = match Task::parse() {
        Task::Ebpf => ebpf::run(),
    };
    match outcome {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            std::process::ExitCode::FAILURE
        }
    }
}
