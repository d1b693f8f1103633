//! The reasons of conditions and Events.

/// A variant's name is the text that users and their programs see, so none may be renamed.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
pub enum Reason {
    // Of `Allocated` on a node or an attachment.
    AddressesFree,
    BlockFull,
    BlockWithdrawn,
    NoBlock,
    Stored,
    StoreFailed,

    // Of `Programmed` and `FastPath`.
    Attached,
    Contested,
    Disabled,
    Drifted,
    InSync,
    KernelRefused,
    OldChain,
    PeerUnreachable,
    PluginMissing,
    RulesFailed,
    RulesMissing,
    Starting,
    Unsupported,

    // Of `PolicyValid`.
    Defaults,
    Invalid,
    Loaded,

    // Of `APIConnected`.
    Connected,
    Disconnected,

    // Of `PeersReachable` and `TunnelFallback`.
    AllPeers,
    LocalFirewall,
    NoAnswer,
    PacketTooBig,
    PeerFirewall,
    PodAddressesDropped,
    Reachable,
    SomePeers,
    TunnelBlocked,

    // Of `NetworkPolicy`, and of `Programmed` on an attachment that it has closed.
    Audited,
    Bypassed,
    Enforced,
    Forbidden,
    NoPolicies,
    PodUnknown,
    UnsupportedRule,

    // Of `Allocated` and `Programmed` on an EgressPolicy, and of its Events.
    GatewayLost,
    NodesPending,
    NoGateway,
    NotNeeded,
    Pending,
    TooManyAddresses,
    // Of the agent's Events.
    AddFailed,
    AnnounceFailed,
    BlockLost,
    BlockRefused,
    DelFailed,
    ErrorAllocatingPod,
    FlushFailed,
    HoldLost,
    LinkGone,
    Recovered,
    Repaired,
    StoreDamaged,
    UnknownLink,

    // Of `Allocated` on a claim.
    AddressInvalid,
    AddressOutsidePools,
    AddressTaken,
    Bound,
    ClassNotFound,
    FamilyMismatch,
    MissingRole,
    NamespaceNotAllowed,
    NoDefaultClass,
    NoMatchingNode,
    NotNodeBlockClass,
    PoolExhausted,
    SiblingRefused,

    // Of `Programmed` on a claim.
    NodeGone,
    NodeOutOfService,
    NoHolder,
    Programming,
    Released,

    // Of `Ready` on a class or a pool.
    Available,
    CarvedOnDemand,
    CarveLost,
    ClassMismatch,
    Deleting,
    Draining,
    InvalidCIDR,
    InvalidNodeBlockClass,
    InvalidReservation,
    NoPool,
    Overlap,
    ParentCycle,
    ParentMismatch,
    ParentNotFound,
    PoolAvailable,
    Preparing,

    AddressInUse,
    // Of `NearlyFull` on a pool.
    HasRoom,
    MostlyUsed,
    RunningOut,

    // Of `IPsAllocated` on an IPAMClaim, as OVN-Kubernetes names them.
    InternalError,
    IPAddressConflict,
    SubnetExhausted,
    SuccessfulAllocation,

    // Of the controller's Events.
    AgentDown,
    NodeFull,
    Restored,
    Unreadable,
    WaitingForAddress,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// A reason that was read stays text, since another release may have written one that this one lacks.
impl PartialEq<Reason> for String {
    fn eq(&self, reason: &Reason) -> bool {
        self == reason.as_str()
    }
}
