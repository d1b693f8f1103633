//! The commands that `berth` and `kubectl berth` both have.

use crate::{check_config, doctor, explain, history, inventory, move_claims, plan, release, status, uninstall};

#[derive(Debug, clap::Subcommand)]
pub enum Shared {
    /// List the cluster's allocations, or find the pod that has an address.
    #[command(after_help = INVENTORY)]
    Inventory(inventory::Args),
    /// Release a claim that is held by a node that is off, or free a retained address.
    Release(release::Args),
    /// Give a pool's claims new addresses from other pools, so that the pool can be deleted.
    MoveClaims(move_claims::Args),
    /// Print berth's CustomResourceDefinitions.
    #[command(after_help = CRDS)]
    Crds,
    /// Show this node's faults, conditions, blocks and pods on one screen.
    #[command(after_help = STATUS)]
    Status(status::Args),
    /// Say what happens to a pod's traffic to a destination, and why.
    Explain(explain::Args),
    /// Check this node for faults, and say how to fix each.
    Doctor(doctor::Args),
    /// Say which pod had an address, or a masqueraded address and port, at a time.
    History(history::Args),
    /// Calculate the address ranges that a cluster needs, offline.
    Plan(Box<plan::Args>),
    /// Remove berth from the cluster or from one node, in an order that leaves no pod stuck.
    Uninstall(uninstall::command::Args),
    /// Validate a masquerade config offline, and print the effective policy.
    #[command(after_help = CHECK_CONFIG)]
    CheckConfig(check_config::Args),
    /// Print a shell's completion script.
    #[command(after_help = COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

const INVENTORY: &str = "\
Examples:
  berth inventory --address 10.40.0.7  # who has this address?
  berth inventory --node node2         # what does this node hold?
  berth inventory -n shop --state retained -o json";

const CRDS: &str = "\
Examples:
  berth crds | kubectl apply --server-side -f -";

const STATUS: &str = "\
Examples:
  berth status                  # one screen, faults first
  berth status --watch
  berth status 10.244.1.17      # who has this address?
  berth status -n shop web      # pods in shop with web in their name
  berth status --faulty --all   # every faulty pod, with its whole message
  berth status -n shop -o json";

const CHECK_CONFIG: &str = "\
Examples:
  berth check-config ip-masq-agent.yaml
  berth check-config /etc/config --destination 100.64.0.1  # is it masqueraded?
  kubectl -n kube-system get configmap ip-masq-agent -o yaml | berth check-config -";

const COMPLETIONS: &str = "\
Examples:
  berth completions bash > /etc/bash_completion.d/berth
  berth completions zsh > ~/.zfunc/_berth
  berth completions fish > ~/.config/fish/completions/berth.fish";
