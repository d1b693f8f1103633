mod ledger;
mod record;
pub mod supply;

pub use berth_ipam::{Block, RecordId, Usage, static_band_len};
pub use ledger::{Ledger, Load};
pub use record::{Journal, Record};

pub mod class {
    use std::collections::BTreeMap;

    pub use berth_ipam::class::Shape;

    use crate::compat::model::condition::State;

    #[deprecated = "kept only for older programs"]
    pub fn resolve(name: &str, declared: &BTreeMap<&str, Shape>) -> Result<Shape, State> {
        berth_ipam::class::resolve(name, declared).map_err(State::from)
    }
}

pub mod pool {
    pub use berth_ipam::pool::Layout;
}

pub mod scope {
    pub use berth_ipam::scope::{Scope, fingerprint, includes, project, show};
}

pub mod sizing {
    pub use berth_ipam::sizing::{
        Bands, Blocks, Fit, MAX_NODES, MAX_SERVICES, Offer, PRIVATE, Plan, Purpose, Range, Request, Scheme, Size,
        Space, Workload, check_range, plan, size,
    };

    pub mod amount {
        pub use berth_ipam::sizing::amount::{Milli, cpu, headroom, memory};
    }
}
