//! `berth doctor`: `facts` reads the node, and `judge`, which is pure, finds what is wrong with it.

pub mod bundle;
mod facts;
pub mod files;
mod judge;
pub mod report;

use std::path::PathBuf;

use anyhow::Result;

use super::{Output, compat::chain_name, location::Location};
use report::Report;

/// How the agent's notice of a ConfigMap with the wrong key starts.
pub const MISNAMED_KEY: &str = "the ConfigMap has no key named config";
pub const RENAME_KEY: &str = "rename the key to config, with `kubectl -n kube-system edit configmap ip-masq-agent`";

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth doctor                       # exits with 1 on a fault, and with 0 on mere warnings
  berth doctor -o json
  berth doctor --bundle node.tar.gz  # also write a support archive, which holds no secrets
  berth doctor --bundle - > node.tar.gz")]
pub struct Args {
    #[command(flatten)]
    location: Location,

    /// Also write a support archive (.tar.gz) here. With -, it alone goes to standard output.
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,

    /// Where the runtime looks for network configurations [default: the agent's, or /etc/cni/net.d].
    #[arg(long, env = "BERTH_CNI_CONF_DIR", value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,

    /// The iptables chain that ip-masq-agent used [default: the agent's, or IP-MASQ-AGENT].
    #[arg(long, env = "BERTH_MASQ_CHAIN", value_name = "NAME", value_parser = chain_name)]
    masq_chain: Option<String>,

    /// The JSON has `findings`, each with a check, a severity, a cause and a cure.
    #[arg(short, long, default_value = "table")]
    pub output: Output,
}

pub fn run(args: &Args) -> Result<()> {
    let target = args.bundle.as_deref().map(bundle::Target::open).transpose()?;
    let facts = facts::gather(args)?;
    let report = Report::new(judge::CHECKS.map(|(name, _)| name), judge::findings(&facts));
    bundle::deliver(target, || bundle::contents(&facts, &report), &report, args.output)
}
