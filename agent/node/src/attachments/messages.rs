//! What the attachments' machine takes from the plugin, and exchanges with the threads that work on veths.

use std::net::IpAddr;

use berth_proto::{
    attachment::{Attachment, Key},
    status::Drift,
    tombstones::Tombstone,
    wire::{Attached, Failure},
};

/// One call of the plugin. Later calls have higher numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// ADD and CHECK succeed with a result, and the other verbs without.
pub type Answer = Result<Option<Attached>, Failure>;

/// What an ADD waits for. Its span, and its error after a timeout, show the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Wait {
    #[strum(to_string = "an earlier call for the same interface")]
    EarlierCall,
    #[strum(to_string = "the API server to show the pod, since the caller passed no annotations")]
    Pod,
    #[strum(to_string = "another block")]
    Block,
    #[strum(to_string = "the masquerade rules; `berth status` says why they are missing")]
    Rules,
    #[strum(to_string = "a scan of the addresses in use on this node")]
    Survey,
    #[strum(to_string = "the API server to confirm this node's blocks after a reboot")]
    Confirmation,
    #[strum(to_string = "DELs that may free an address")]
    Removal,
    #[strum(to_string = "the API server to grant the pod's claims")]
    Take,
    #[strum(to_string = "the agent's watch of IPClaims to confirm that this node holds the pod's claims")]
    ClaimWatch,
    #[strum(to_string = "the routes and rules for the pod's claims")]
    Barrier,
    #[strum(to_string = "the address's old conntrack entries to be deleted")]
    Flush,
    #[strum(
        to_string = "other nodes to learn that the address's last pod has gone, so that the new pod does not inherit \
            its access"
    )]
    Cooldown,
    #[strum(to_string = "the API server to show the pod and its peers, since a network policy may select it")]
    NetworkPolicy,
    #[strum(to_string = "the API server to show the pod and its namespace, since an EgressPolicy may select it")]
    EgressPolicy,
    #[strum(to_string = "the kernel")]
    Kernel,
    #[strum(to_string = "the disk")]
    Disk,
}

/// Why an ADD has no addresses.
#[derive(Debug)]
pub enum NotAdmitted {
    Waits(Wait),
    Fails(Failure),
}

impl From<Wait> for NotAdmitted {
    fn from(wait: Wait) -> Self {
        Self::Waits(wait)
    }
}

impl From<Failure> for NotAdmitted {
    fn from(failure: Failure) -> Self {
        Self::Fails(failure)
    }
}

/// Work on the kernel. An attachment has one job at a time. `index` finds its veth even if that was renamed.
#[derive(Debug)]
pub enum VethJob {
    /// Open an ADD's namespace, and look for what would be in its way.
    Probe {
        call: CallId,
        key: Key,
        index: Option<u32>,
        netns: String,
    },
    /// Make the veth, or with `resume`, complete the one that the last agent began.
    Build {
        call: CallId,
        attachment: Attachment,
        resume: bool,
    },
    /// Read the veth back, and with `repair`, put right what differs.
    Check(VethCheck),
    Delete(VethDeletion),
    ListTombstones,
    RemoveTombstone(Tombstone),
}

#[derive(Debug)]
pub struct VethDeletion {
    pub key: Key,
    /// Where the veth was last seen.
    pub index: Option<u32>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug)]
pub struct VethCheck {
    pub attachment: Attachment,
    pub index: Option<u32>,
    /// Whether a program has deleted a neighbour entry. One that the kernel has evicted is no drift.
    pub lost_neighbour: bool,
    pub repair: bool,
    /// Whether a caller waits for the outcome.
    pub is_urgent: bool,
}

/// The outcome of a [`VethJob`].
#[derive(Debug)]
pub enum VethEvent {
    Probed(Key, Result<Probe, Failure>),
    /// With the veth's index.
    Built(Key, Result<(Attached, u32), Failure>),
    Checked(Key, CheckOutcome),
    Deleted(Key, Result<(), String>),
    Tombstones(Vec<Tombstone>),
}

#[derive(Debug)]
pub struct Probe {
    pub has_veth: bool,
    /// Whether the pod has an interface of the ADD's name, or why its namespace cannot be used.
    pub has_interface: Result<bool, Failure>,
    /// Those of this attachment. Without a veth they have nothing to undo, and their files are gone.
    pub tombstones: Vec<Tombstone>,
}

#[derive(Debug)]
pub enum CheckOutcome {
    Gone,
    /// With what was put right.
    InSync {
        index: u32,
        repaired: Vec<Drift>,
    },
    Drifted {
        index: u32,
        drift: Drift,
    },
    Refused(String),
}

/// How far an attachment has come, as the claims' machine needs to know it.
#[derive(Debug)]
pub enum Stage {
    Absent,
    Adding,
    /// With its `Programmed`, once that is known.
    Live(Option<berth_proto::condition::State>),
    Removing,
}
