pub mod api;
mod run;

pub use run::{Cluster, Listener};

pub mod demands {
    pub use berth_api::demands::{Demands, Taint, Term};
}

pub mod uninstall {
    pub use berth_ctl::uninstall::{NodeSurvey, Survey, Uninstall};
}
