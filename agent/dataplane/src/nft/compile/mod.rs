//! Compiles the model to what the kernel holds. It covers what berth's features use, and refuses the rest.

mod rule;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use berth_proto::net::Family;
use nftables::{
    schema::{self, SetFlag, SetType, SetTypeValue},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};

use super::{
    keys::DataType,
    listing::{Chain, Hook, Listing, Set, SetKind},
    model::{Members, Table, endpoint_type},
};

impl Table {
    /// The table as the kernel would list it, with `members` in its sets.
    pub fn compile(&self, members: &Members) -> Result<Listing> {
        let mut sets = Vec::new();
        for (head, filling) in &self.sets {
            let kind = set_kind(head).with_context(|| format!("cannot compile the set {}", head.name))?;
            sets.push(Set::new(&head.name, kind, self.elements(filling, members)));
        }
        sets.extend(self.maps.iter().map(|(head, jumps)| Set::new(&head.name, SetKind::Jumps, jumps.clone())));
        let kinds: HashMap<_, _> = sets.iter().map(|set| (set.name.as_str(), set.kind)).collect();
        let mut chains = Vec::new();
        for (head, rules) in &self.chains {
            let compile = |rule: &schema::Rule| {
                let comment = rule.comment.as_deref().unwrap_or_default();
                rule::compile(rule, &kinds)
                    .with_context(|| format!("cannot compile the rule \"{comment}\" of the chain {}", head.name))
            };
            chains.push(Chain {
                name: head.name.to_string(),
                hook: hook(head).with_context(|| format!("cannot compile the chain {}", head.name))?,
                drops: head.policy == Some(NfChainPolicy::Drop),
                rules: rules.iter().map(compile).collect::<Result<_>>()?,
            });
        }
        Ok(Listing::new(chains, sets, false))
    }
}

fn set_kind(set: &schema::Set) -> Result<SetKind> {
    let key = match &set.set_type {
        SetTypeValue::Single(SetType::Ipv4Addr) => DataType::Address(Family::V4),
        SetTypeValue::Single(SetType::Ipv6Addr) => DataType::Address(Family::V6),
        SetTypeValue::Single(SetType::Ifname) => DataType::Interface,
        SetTypeValue::Concatenated(parts) if **parts == endpoint_type(Family::V4) => DataType::Endpoint(Family::V4),
        SetTypeValue::Concatenated(parts) if **parts == endpoint_type(Family::V6) => DataType::Endpoint(Family::V6),
        other => bail!("the type {} is not supported", serde_json::to_string(other)?),
    };
    let flags = || set.flags.iter().flatten();
    if let (Some(seconds), Some(size)) = (set.timeout, set.size)
        && set.flags == Some([SetFlag::Dynamic, SetFlag::Timeout].into())
    {
        return Ok(SetKind::Learning { key, seconds, size });
    }
    let has_options =
        set.policy.is_some() || set.elem.is_some() || set.timeout.or(set.gc_interval).or(set.size).is_some();
    ensure!(!has_options && flags().all(|flag| *flag == SetFlag::Interval), "only the flag interval is supported");
    Ok(SetKind::Plain { key, has_intervals: flags().next().is_some() })
}

fn hook(chain: &schema::Chain) -> Result<Option<Hook>> {
    let Some(hook) = chain.hook else { return Ok(None) };
    let number = match hook {
        NfHook::Input if chain.family == NfFamily::ARP => libc::NF_ARP_IN,
        NfHook::Prerouting => libc::NF_INET_PRE_ROUTING,
        NfHook::Input => libc::NF_INET_LOCAL_IN,
        NfHook::Forward => libc::NF_INET_FORWARD,
        NfHook::Output => libc::NF_INET_LOCAL_OUT,
        NfHook::Postrouting => libc::NF_INET_POST_ROUTING,
        NfHook::Ingress | NfHook::Egress => bail!("a device's hooks are not supported"),
    };
    let (kind, priority) = chain._type.zip(chain.prio).context("a base chain needs a type and a priority")?;
    let kind = match kind {
        NfChainType::Filter => "filter",
        NfChainType::NAT => "nat",
        NfChainType::Route => "route",
    };
    Ok(Some(Hook { kind: kind.into(), number, priority }))
}
