//! A class's status: whether a pool backs it, and how full its fullest scope is.

use std::collections::BTreeMap;

use berth_ipam::scope::Scope;
use berth_proto::{condition::State, list, reason::Reason};

use super::{blocks, pools::READY, stock::Stock, view::View};
use crate::step::{Kind, Step};

pub fn plan(view: &View, steps: &mut Vec<Step>) {
    for (name, class) in view.world.classes.entries() {
        let open: Vec<_> = open_pools(view, name).collect();
        let mut status = class.status.clone().unwrap_or_default();
        let (scope, used, capacity) = fullest(&open);
        status.pools = open.len().try_into().unwrap_or(u32::MAX);
        (status.fullest_scope, status.used, status.capacity) = (scope, used.to_string(), capacity.to_string());
        let state = blocks::class_fault(view, class).unwrap_or_else(|| readiness(view, name));
        status.conditions.set(READY, &state, view.now);
        if class.status.as_ref() != Some(&status) {
            steps.push(Step::status(Kind::Class, &class.metadata, status));
        }
    }
}

fn open_pools<'a>(view: &'a View, class: &'a str) -> impl Iterator<Item = &'a Stock<'a>> {
    view.stocks.iter().filter(move |stock| stock.state.holds && stock.classes.contains(&class))
}

fn readiness(view: &View, class: &str) -> State {
    match view.shape(class).map(|shape| shape.parent) {
        Err(fault) => fault,
        Ok(_) if open_pools(view, class).next().is_some() => State::yes(Reason::PoolAvailable, ""),
        Ok(Some(parent)) if readiness(view, &parent).holds => {
            State::yes(Reason::CarvedOnDemand, format!("its pools are carved from the class {parent}"))
        }
        Ok(Some(parent)) => State::no(Reason::NoPool, format!("no pool backs its parent class {parent}")),
        Ok(None) => State::no(Reason::NoPool, format!("no pool backs it{}", closed_pools(view, class))),
    }
}

/// The end of a message: the pools that name `class` but cannot serve it, with the reasons.
pub fn closed_pools(view: &View, class: &str) -> String {
    let naming = view.stocks.iter().filter(|stock| stock.pool.spec.class_names.iter().any(|name| name == class));
    let closed = naming.filter(|stock| !(stock.state.holds && stock.classes.contains(&class)));
    let reason = |stock: &Stock| if stock.state.holds { Reason::ClassMismatch } else { stock.state.reason };
    let text = list(closed.take(8).map(|stock| format!("{} ({})", stock.name(), reason(stock))));
    if text.is_empty() { text } else { format!("; not in use: {text}") }
}

/// The scope with the largest share in use, its use and its capacity.
fn fullest(stocks: &[&Stock]) -> (Scope, u128, u128) {
    let (mut capacities, mut uses) = (BTreeMap::<_, u128>::new(), BTreeMap::<_, u128>::new());
    let anywhere = Scope::new();
    for stock in stocks {
        let scope = &stock.pool.spec.scope;
        let capacity = capacities.entry(scope).or_default();
        *capacity = capacity.saturating_add(stock.capacity());
        uses.entry((scope, &anywhere)).or_default();
        for (space, units) in &stock.taken {
            *uses.entry((scope, space)).or_default() += units.len() as u128;
        }
    }
    let share = |(scope, used): (&Scope, u128)| used as f64 / capacities[scope].max(1) as f64;
    let most = uses.into_iter().max_by(|a, b| share((a.0.0, a.1)).total_cmp(&share((b.0.0, b.1))));
    let joined = |scope: &Scope, space: &Scope| scope.clone().into_iter().chain(space.clone()).collect();
    most.map(|((scope, space), used)| (joined(scope, space), used, capacities[scope])).unwrap_or_default()
}
