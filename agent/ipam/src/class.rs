//! What a class's allocations look like, once its chain of parents is followed.

use std::collections::{BTreeMap, BTreeSet};

use berth_proto::{condition::State, net::Family, reason::Reason};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub family: Family,
    /// The prefix length of one allocation.
    pub length: u8,
    pub parent: Option<String>,
    pub pool_per: BTreeSet<String>,
    pub unique_within: BTreeSet<String>,
}

/// Adds what a class inherits to what it declares. A prefix is only unique within its own class's
/// roles, so whatever is carved from it needs those roles too.
pub fn resolve(name: &str, declared: &BTreeMap<&str, Shape>) -> Result<Shape, State> {
    let missing = |reason, name: &str| State::no(reason, format!("there is no IPClass named {name}"));
    let mut child = declared.get(name).ok_or_else(|| missing(Reason::ClassNotFound, name))?;
    let (mut shape, mut chain, mut mismatch) = (child.clone(), vec![name], None);
    while let Some(parent_name) = child.parent.as_deref() {
        let is_cycle = chain.contains(&parent_name);
        chain.push(parent_name);
        if is_cycle {
            return Err(State::no(
                Reason::ParentCycle,
                format!("the classes' parents form a cycle: {}", chain.join(" -> ")),
            ));
        }
        let parent = declared.get(parent_name).ok_or_else(|| missing(Reason::ParentNotFound, parent_name))?;
        if parent.family != child.family || parent.length >= child.length {
            mismatch.get_or_insert(format!(
                "the parent class {parent_name} must give {} prefixes shorter than /{}",
                child.family, child.length
            ));
        }
        shape.pool_per.extend(parent.pool_per.iter().chain(&parent.unique_within).cloned());
        shape.unique_within.extend(parent.unique_within.iter().cloned());
        child = parent;
    }
    mismatch.map_or(Ok(shape), |why| Err(State::no(Reason::ParentMismatch, why)))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn a_class_resolves_only_if_it_fits_a_resolved_parent_and_then_has_its_roles(
            links in vec((option::of(0..5_usize), 20..28_u8), 4),
        ) {
            let shape = |name: &str, (parent, length): &(Option<usize>, u8)| Shape {
                family: Family::V4,
                length: *length,
                parent: parent.map(|parent| NAMES[parent].into()),
                pool_per: BTreeSet::new(),
                unique_within: [name.into()].into(),
            };
            let declared: BTreeMap<_, _> = NAMES.iter().zip(&links).map(|(name, it)| (*name, shape(name, it))).collect();
            for (name, own) in &declared {
                match (resolve(name, &declared), own.parent.as_ref().map(|parent| resolve(parent, &declared))) {
                    (shape, None) => prop_assert_eq!(shape.as_ref(), Ok(own)),
                    (Ok(shape), Some(Ok(parent))) => {
                        prop_assert!(parent.length < shape.length);
                        prop_assert!(parent.unique_within.is_subset(&(&shape.unique_within & &shape.pool_per)));
                    }
                    (Err(_), Some(Ok(parent))) => prop_assert!(parent.length >= own.length),
                    (shape, Some(Err(_))) => prop_assert!(shape.is_err()),
                }
            }
        }
    }
}
