//! Every decision of the controller, as a pure function from what it knows to the writes that are due.

mod binding;
pub mod blocks;
mod claims;
mod classes;
mod collect;
mod gates;
mod ipam_claims;
mod made;
mod places;
mod placing;
mod pools;
mod ranges;
mod stock;
mod taints;
mod view;

use jiff::Timestamp;
use placing::Placer;
pub use taints::plan as taints;
use view::View;

use crate::{step::Step, world::World};

pub struct Plan {
    /// The most urgent first.
    pub steps: Vec<Step>,
    /// When it may differ with no event: a retention lease ends, or a taint is old enough to go.
    pub wake: Option<Timestamp>,
}

pub fn plan(world: &World, now: Timestamp) -> Plan {
    let view = View::new(world, now);
    let (mut steps, mut placer) = (Vec::new(), Placer::new(&view));
    pools::plan(&view, &mut steps);
    classes::plan(&view, &mut steps);
    claims::plan(&view, &mut steps);
    ipam_claims::plan(&view, &mut steps);
    gates::plan(&view, &mut steps);
    binding::plan(&view, &mut placer, &mut steps);
    made::plan(&view, &mut steps);
    collect::allocations(&view, &mut steps);
    collect::mirrors(&view, &mut steps);
    let ends = world.allocations.all().filter_map(|allocation| allocation.spec.retained?.until);
    Plan { steps, wake: ends.filter(|until| *until > now).min() }
}
