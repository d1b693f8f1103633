//! What the rule reconciler is told, and what it asks of its shell.

use std::{net::IpAddr, time::Instant};

use berth_dataplane::{
    config_watch::Touch,
    nft::{Listing, Transaction, monitor::Commit},
};
use berth_proto::{condition::State, status::PolicyStatus};

use super::messages::{Command, Event, Files};

pub enum Input {
    Command(Command),
    File(Touch),
    Commit(Commit),
    Due(Timer),
    // The answers to effects. The shell gives each before any other input.
    FilesRead(Result<Files, String>),
    GenerationRead(Option<u32>),
    TableRead(Result<Snapshot, String>),
    Written(Result<(), String>),
}

/// The kernel's table, if it has one. It shows at least the transactions up to `generation`.
pub struct Snapshot {
    pub generation: u32,
    pub listing: Option<Listing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    ReadFiles,
    Sync,
    CheckHostFirewall,
    CheckEgress,
    Resync,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    /// Sets a timer, unless it is set for an earlier time.
    Schedule(Timer, Instant),
    /// Sets a timer, even if that delays it.
    Reschedule(Timer, Instant),
    ReadFiles,
    ReadGeneration,
    ReadTable,
    /// Reads the counters of rules that may be about to go.
    SaveCounters,
    Write(Transaction),
    RevokeLeases,
    CheckHostFirewall,
    CheckEgress,
    /// Deletes the conntrack entries of flows that began while the rules were away, and are not `exempt`.
    RestartFlows {
        exempt: Vec<(IpAddr, IpAddr)>,
    },
    ReleaseMemory,
    Emit(Event),
    /// Shows the verdict on a config.
    ConfigJudged {
        is_accepted: bool,
        state: State,
    },
    /// Shows the policy that the kernel now has.
    ShowPolicy(PolicyStatus),
    ShowRules {
        state: State,
        in_force: bool,
    },
    CountRepair(String),
}
