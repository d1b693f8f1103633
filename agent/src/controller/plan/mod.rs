//! Every decision of the controller, as a pure function from what it knows to the writes that are due.

mod binding;
pub mod blocks;
mod claims;
mod classes;
mod collect;
mod ipam_claims;
mod made;
mod placing;
mod pools;
mod stock;
mod view;

pub use collect::MIRROR_LABEL;
use jiff::Timestamp;
use placing::Placer;
use view::View;

use super::{step::Step, world::World};

pub struct Plan {
    /// The most urgent first.
    pub steps: Vec<Step>,
    /// When the next retention lease ends.
    pub wake: Option<Timestamp>,
}

pub fn plan(world: &World, now: Timestamp) -> Plan {
    let view = View::new(world, now);
    let (mut steps, mut placer) = (Vec::new(), Placer::new(&view));
    pools::plan(&view, &mut steps);
    classes::plan(&view, &mut steps);
    claims::plan(&view, &mut steps);
    ipam_claims::plan(&view, &mut steps);
    binding::plan(&view, &mut placer, &mut steps);
    made::plan(&view, &mut steps);
    collect::allocations(&view, &mut steps);
    collect::mirrors(&view, &mut steps);
    let ends = world.allocations.all().filter_map(|allocation| allocation.spec.retained?.until);
    Plan { steps, wake: ends.filter(|until| *until > now).min() }
}
