//! Gives each rule that looks into a set of ranges a twin for each of that set's [prefix sets](crate::nft::layout).

use nftables::stmt::{Match, Operator};

use crate::nft::{
    layout::{Layout, PrefixSet},
    model::{Rule, Table},
    syntax::{Statement, is, masked, members, named_set},
};

/// Comes last, so that it sees every feature's rules. None of those may test that an address is *not* in such a set.
pub(super) fn add_to(table: &mut Table, layout: &Layout) {
    for &prefixes in &layout.0 {
        table.add_prefix_set(prefixes);
        for (_, rules) in &mut table.chains {
            let with_twin = |rule: Rule| {
                let twin = twin(&rule, prefixes);
                std::iter::once(rule).chain(twin)
            };
            *rules = std::mem::take(rules).into_iter().flat_map(with_twin).collect();
        }
    }
}

fn twin(rule: &Rule, prefixes: PrefixSet) -> Option<Rule> {
    let (ranges, any) = (members(prefixes.set, prefixes.family), prefixes.around(prefixes.family.address(0)));
    let (at, address) = rule.expr.iter().enumerate().find_map(|(at, statement)| match statement {
        Statement::Match(Match { left, right, op: Operator::EQ }) if *right == ranges => Some((at, left.clone())),
        _ => None,
    })?;
    let key = if any.prefix_len() == any.max_prefix_len() { address } else { masked(address, any.netmask()) };
    let mut twin = rule.clone();
    twin.expr.to_mut()[at] = is(key, named_set(&prefixes.name()));
    Some(twin)
}
