//! Every developer command: `cargo xtask --help` lists them.

mod bench;
mod chaos;
mod chart;
mod demo;
mod dist;
mod ebpf;
mod kernel;
mod released;
mod shell;
mod suites;
mod test;
mod tools;

use clap::Parser;

/// berth's developer commands. Each installs what it lacks, with sudo when not root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show the real agent and plugin at work in throwaway namespaces.
    Demo,
    /// Rebuild the committed eBPF object and the digest of its sources.
    Ebpf,
    /// Build the static binaries and the image into target/dist.
    Dist(dist::Args),
    /// Write the manifests in deploy/ from the Helm chart.
    Manifests(chart::Args),
    /// Run the lints and the tests, or one stage of them.
    Test(test::Args),
    /// Run the datapath tests on Debian's 6.1 kernel in QEMU.
    TestKernel(kernel::Args),
    /// Put the real binaries through random calls, damage and kills under live traffic.
    Chaos(chaos::Args),
    /// Measure forwarding, pod set-up and memory against ptp, host-local and iptables.
    Bench(bench::Args),
    /// Measure what 500 and 5,000 Nodes cost an agent, against a real API server.
    BenchCluster(bench::cluster::Args),
    /// Measure the time from a claim's creation to Allocated, against a real API server.
    BenchClaims(bench::claims::Args),
    /// Count the pods that a kubelet fails while its node gets block after block, under CPU load.
    BenchGrowth(bench::growth::Args),
    /// Measure the gap in traffic when a fixed address moves between two kubelets.
    BenchMove(bench::moving::Args),
    /// Measure the gap in traffic when an egress address moves to another gateway.
    BenchFailover(bench::failover::Args),
    /// Measure how fast masquerade-only mode applies and repairs a policy, and what it costs.
    BenchMasquerade,
    /// Measure ADD and DEL beside a million routes, many connections and a burst of DELs.
    BenchBusy,
    /// Measure what 1,000 network policies and 50,000 Pods cost traffic, ADD and the agent.
    BenchPolicy,
    /// Measure what the address history and the flow log cost, and how fast they answer.
    BenchHistory,
}

fn main() -> std::process::ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Ebpf => ebpf::run(),
        Task::Dist(args) => dist::run(args).map(drop),
        Task::Manifests(args) => chart::run(&args),
        Task::Test(args) => test::run(args),
        Task::TestKernel(args) => kernel::run(args),
        Task::Chaos(args) => chaos::run(args),
        Task::Bench(args) => bench::run(args),
        Task::BenchFailover(args) => bench::failover::run(args),
        Task::BenchMove(args) => bench::moving::run(args),
        Task::BenchClaims(args) => bench::claims::run(&args),
        Task::BenchGrowth(args) => bench::growth::run(&args),
        Task::BenchCluster(args) => bench::cluster::run(args),
        Task::BenchPolicy => bench::network_policy::run(),
        Task::BenchHistory => bench::history::run(),
        Task::BenchBusy => bench::busy::run(),
        Task::BenchMasquerade => bench::masquerade::run(),
    };
    match outcome {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            std::process::ExitCode::FAILURE
        }
    }
}
