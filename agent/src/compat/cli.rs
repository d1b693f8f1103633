pub use berth_ctl::terminal::Output;

pub mod check_config {
    pub use berth_ctl::check_config::{Args, run};
}

pub mod compat {
    pub use berth_ctl::ip_masq_agent::{GoSwitch, MasqArgs, chain_name, normalise};
    pub use berth_policy::masquerade::DEFAULT_CHAIN;
}

pub mod location {
    use std::path::PathBuf;

    use berth_ctl::location::Location as Today;
    pub use berth_ctl::location::listen_address;
    use clap::{ArgMatches, Command};
    use serde::de::DeserializeOwned;

    use crate::compat::{convert::copy, model::wire::Request};

    old_struct! {
        #[derive(Debug)]
        Location = Today { socket: PathBuf, state_dir: PathBuf, bpffs: PathBuf }
    }

    impl Location {
        pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
            self.today().ask(&copy(request))
        }

        fn today(&self) -> Today {
            Today { socket: self.socket.clone(), state_dir: self.state_dir.clone(), bpffs: self.bpffs.clone() }
        }
    }

    impl clap::FromArgMatches for Location {
        fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
            Today::from_arg_matches(matches).map(Self::from)
        }

        fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
            let mut today = self.today();
            today.update_from_arg_matches(matches).map(|()| *self = today.into())
        }
    }

    impl clap::Args for Location {
        fn group_id() -> Option<clap::Id> {
            Today::group_id()
        }

        fn augment_args(command: Command) -> Command {
            Today::augment_args(command)
        }

        fn augment_args_for_update(command: Command) -> Command {
            Today::augment_args_for_update(command)
        }
    }
}

pub mod retire {
    pub use crate::commands::retire::{Args, run};
}

pub mod table {
    pub use berth_ctl::table::{Cell, Tone, harmless, shorten, table, table_within};
}
