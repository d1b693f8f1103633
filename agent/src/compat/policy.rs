pub use berth_policy::masquerade::{
    ConfigError, MAX_RANGES, MIN_RESYNC, Options, PRIVATE, Parsed, Policy, PortRanges, Rule, Translation, Verdict,
    files_in_manifest, parse,
};
pub use berth_proto::config_files::MAX_FILE_BYTES;

pub mod duration {
    pub use berth_policy::masquerade::duration::{format, parse};
}

pub mod explain {
    pub use berth_policy::explain::source_for;
    use berth_policy::masquerade::Policy;
    use berth_proto::explain::Explanation;

    use crate::compat::{convert::copy, model::explain::Facts};

    #[deprecated = "kept only for older programs"]
    pub fn explain(facts: &Facts, policy: Option<&Policy>) -> Explanation {
        berth_policy::explain::explain(&copy(facts), policy)
    }
}
