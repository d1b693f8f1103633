pub mod attachment;
pub mod blocks;
pub mod condition;
pub mod explain;
pub mod holds;
pub mod kernel;
pub mod mesh;
pub mod peers;
pub mod status;
pub mod wire;

pub use berth_proto::{clip, digest, hex, list};

pub mod alias {
    pub use berth_proto::alias::MAX_ALIAS;

    use super::attachment::Attachment;
    use crate::compat::convert::{copy, maybe};

    #[deprecated = "kept only for older programs"]
    pub fn encode(attachment: &Attachment) -> String {
        berth_proto::alias::encode(&copy(attachment))
    }

    #[deprecated = "kept only for older programs"]
    pub fn decode(alias: &str, mtu: u32) -> Option<Attachment> {
        maybe(berth_proto::alias::decode(alias, mtu))
    }
}

pub mod damper {
    pub use berth_node::repair::RateLimiter as Damper;

    use super::condition::State;

    #[deprecated = "kept only for older programs"]
    pub fn contested(drift: &str) -> State {
        berth_node::repair::contested(drift).into()
    }
}

pub mod net {
    pub use berth_proto::net::{Family, Mac, check_block, from_bytes, is_host, number, octets, overlap};
}

pub mod placement {
    pub use berth_node::claims::placement::{Moves, Placement};
    use berth_node::claims::{
        messages::{ClaimFacts, ClaimName, Hold},
        placement::ClaimIndex,
    };
    use berth_proto::attachment::Key;

    #[deprecated = "kept only for older programs"]
    #[derive(Debug, Default)]
    pub struct Claims {
        today: ClaimIndex,
    }

    impl Claims {
        forward! {
            &self
            fn get(name: &ClaimName) -> Option<&ClaimFacts>;
            fn names() -> impl Iterator<Item = &ClaimName>;
            fn held_by(key: &Key) -> impl DoubleEndedIterator<Item = (&ClaimName, &ClaimFacts)>;
        }
        forward! { &mut self fn set(name: &ClaimName, facts: Option<ClaimFacts>, moves: &mut Moves); }

        pub fn rival(&self, name: &ClaimName) -> Option<(&ClaimName, &Hold)> {
            self.today.overlapping_hold(name)
        }
    }
}
