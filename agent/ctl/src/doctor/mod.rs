//! The arguments and the output of `berth doctor`.

pub mod bundle;
pub mod report;

use std::path::PathBuf;

use crate::{ip_masq_agent::chain_name, location::Location, terminal::Output};

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth doctor                       # exits with 1 on a fault, and with 0 on mere warnings
  berth doctor -o json
  berth doctor --bundle node.tar.gz  # also write a support archive, which holds no secrets
  berth doctor --bundle - > node.tar.gz")]
pub struct Args {
    #[command(flatten)]
    pub location: Location,

    /// Also write a support archive (.tar.gz) to this file. With -, write only the archive, to standard output.
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,

    /// Where the container runtime looks for CNI configurations [default: the agent's setting, or /etc/cni/net.d].
    #[arg(long, env = "BERTH_CNI_CONF_DIR", value_name = "DIR")]
    pub cni_conf_dir: Option<PathBuf>,

    /// The iptables chain that ip-masq-agent used [default: the agent's setting, or IP-MASQ-AGENT].
    #[arg(long, env = "BERTH_MASQ_CHAIN", value_name = "NAME", value_parser = chain_name)]
    pub masq_chain: Option<String>,

    /// The output format. JSON has `findings`, each with `check`, `severity`, `cause` and the fix, in `cure`.
    #[arg(short, long, default_value = "table")]
    pub output: Output,
}
