//! Reads berth's table from the kernel, and no other table's rules or elements.
//!
//! Replies are read in place. netlink-packet-netfilter's parser formats a whole message for each item of a list,
//! which would take minutes for a large set.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use berth_proto::{
    kernel::{self, Element},
    net::{Family, from_bytes},
};

use super::{
    features::gateway::grants,
    instruction::Instruction,
    keys::DataType,
    layout::PrefixSet,
    listing::{Chain, Hook, KEY_TYPES, Listing, Rule, Set, SetKind},
    model::{TABLE, has_intervals, set_name},
    policy_part::PolicyPart,
    set_elements::{Entry, SetElement, from_entries},
};
use crate::{
    nfnetlink::{Attributes, Request, terminated},
    nft_attributes as nfta,
    socket::{self, found},
};

const DUMP_TRIES: usize = 20;

/// Rises with every transaction in the namespace, whoever makes it.
pub fn generation() -> socket::Result<u32> {
    let request = Request::new(libc::NFT_MSG_GETGEN, libc::NFPROTO_UNSPEC, &[]);
    Ok(request.get(|answer| answer.get(nfta::GENERATION_ID).int())?.unwrap_or(0).cast_unsigned())
}

/// None if there is no table. If someone changes the table meanwhile, the listing may mix both states; the monitor
/// reports that change. Changes to other tables never make it start again.
pub fn read() -> Result<Option<Listing>> {
    read_beside(&PolicyPart::default())
}

/// The same. A set that is as in `known` shares its memory, which a large cluster's would otherwise take twice.
pub fn read_beside(known: &PolicyPart) -> Result<Option<Listing>> {
    read_family(libc::NFPROTO_INET, known)
}

pub(super) fn read_family(family: i32, known: &PolicyPart) -> Result<Option<Listing>> {
    let flags = about_table(family, libc::NFT_MSG_GETTABLE).get(|table| table.get(nfta::TABLE_FLAGS).int());
    let Some(flags) = found(flags).context("cannot read nftables; berth needs NET_ADMIN")? else { return Ok(None) };
    let mut is_odd = flags.unwrap_or(0) != 0;
    for verb in [libc::NFT_MSG_GETOBJ, nfta::GET_FLOWTABLE] {
        about_table(family, verb)
            .for_each(|object| is_odd |= is_ours(object))
            .context("cannot list the table's objects")?;
    }
    let chains = chains(family).context("cannot list the table's chains")?;
    Ok(Some(Listing::new(chains, sets(family, known).context("cannot list the table's sets")?, is_odd)))
}

fn about_table(family: i32, verb: i32) -> Request {
    Request::new(verb, family, &[(nfta::TABLE, &terminated(TABLE))])
}

fn is_ours(object: Attributes<'_>) -> bool {
    object.get(nfta::TABLE).text() == TABLE
}

fn chains(family: i32) -> Result<Vec<Chain>> {
    // The kernel lists the chains of every table in the family.
    let mut chains = about_table(family, libc::NFT_MSG_GETCHAIN).dump(|_, chain| {
        let hook = chain.get(nfta::CHAIN_HOOK);
        let hook = hook.get(nfta::HOOK_NUMBER).int().zip(hook.get(nfta::HOOK_PRIORITY).int());
        // A bound chain is part of a rule, and goes with it.
        let is_bound = chain.get(nfta::CHAIN_FLAGS).int().unwrap_or(0) & nfta::CHAIN_IS_BOUND != 0;
        (is_ours(chain) && !is_bound).then(|| Chain {
            name: chain.get(nfta::CHAIN_NAME).text(),
            hook: hook.map(|(number, priority)| Hook { kind: chain.get(nfta::CHAIN_TYPE).text(), number, priority }),
            drops: chain.get(nfta::CHAIN_POLICY).int() == Some(libc::NF_DROP),
            rules: [].into(),
        })
    })?;
    let mut rules = HashMap::<_, Vec<_>>::new();
    about_table(family, libc::NFT_MSG_GETRULE).for_each(|rule| {
        rules.entry(rule.get(nfta::RULE_CHAIN).text()).or_default().push(Rule {
            handle: rule.get(nfta::RULE_HANDLE).long().unwrap_or(0),
            comment: comment(rule.get(nfta::RULE_USERDATA).bytes()),
            instructions: rule.get(nfta::RULE_EXPRESSIONS).each().map(Instruction::parse).collect(),
        });
    })?;
    chains.iter_mut().for_each(|chain| chain.rules = rules.remove(&chain.name).unwrap_or_default().into());
    Ok(chains)
}

fn comment(userdata: &[u8]) -> String {
    if let [nfta::USERDATA_COMMENT, _len, comment @ ..] = userdata { socket::text(comment) } else { String::new() }
}

fn sets(family: i32, known: &PolicyPart) -> Result<Vec<Set>> {
    let mut sets = Vec::new();
    about_table(family, libc::NFT_MSG_GETSET).for_each(|set| {
        let flags = set.get(nfta::SET_FLAGS).int().unwrap_or(0);
        // An anonymous set is part of a rule, and goes with it.
        if flags & libc::NFT_SET_ANONYMOUS == 0 {
            sets.push(Set::new(&set.get(nfta::SET_NAME).text(), set_kind(set, flags), Vec::new()));
        }
    })?;
    for set in &mut sets {
        let (elements, has_odd) = match set.kind {
            SetKind::Plain { key: DataType::Endpoint(_), .. } => read_entries(family, &set.name, endpoints)?,
            SetKind::Plain { key, has_intervals } => {
                let (elements, has_odd) = read_elements(family, &set.name, key, has_intervals)?;
                (elements.into_iter().map(SetElement::Plain).collect(), has_odd)
            }
            SetKind::Jumps => read_entries(family, &set.name, jump)?,
            SetKind::Learning { .. } | SetKind::Other => continue,
        };
        (set.elements, set.has_odd_elements) = (elements.into(), has_odd);
        known.share_with(set);
    }
    Ok(sets)
}

fn set_kind(set: Attributes<'_>, flags: i32) -> SetKind {
    let number = |kind| set.get(kind).int().unwrap_or(0).cast_unsigned();
    let size = set.get(nfta::SET_DESCRIPTION).get(nfta::DESCRIPTION_SIZE).int().map(i32::cast_unsigned);
    let seconds = set.get(nfta::SET_TIMEOUT).long().and_then(|milliseconds| (milliseconds / 1000).try_into().ok());
    let key = KEY_TYPES
        .iter()
        .find(|(key, id, _)| *id == number(nfta::SET_KEY_TYPE) && key.len() as u32 == number(nfta::SET_KEY_LEN));
    match (key.filter(|_| set.get(nfta::SET_EXPRESSION).bytes().is_empty()), size, seconds) {
        (Some(&(key, ..)), None, _) if flags & !(libc::NFT_SET_INTERVAL | nfta::SET_IS_CONCATENATED) == 0 => {
            SetKind::Plain { key, has_intervals: flags & libc::NFT_SET_INTERVAL != 0 }
        }
        (Some((DataType::Interface, ..)), None, _)
            if flags == libc::NFT_SET_MAP && number(nfta::SET_DATA_TYPE) == libc::NFT_DATA_VERDICT =>
        {
            SetKind::Jumps
        }
        (Some(&(key, ..)), Some(size), Some(seconds)) if flags == libc::NFT_SET_EVAL | libc::NFT_SET_TIMEOUT => {
            SetKind::Learning { key, seconds, size }
        }
        _ => SetKind::Other,
    }
}

/// The prefix sets that the kernel has for one of the table's sets.
pub(crate) fn prefix_sets(set: kernel::Set, family: Family) -> Result<Vec<PrefixSet>> {
    let mut all = about_table(libc::NFPROTO_INET, libc::NFT_MSG_GETSET)
        .dump(|_, it| PrefixSet::named(&it.get(nfta::SET_NAME).text()))?;
    all.retain(|it| (it.set, it.family) == (set, family));
    Ok(all)
}

/// The members of one of the table's sets of addresses, in order. A missing set has none.
pub(crate) fn elements(set: kernel::Set, family: Family) -> Result<Vec<Element>> {
    let key = DataType::Address(family);
    let mut members = read_elements(libc::NFPROTO_INET, &set_name(set, family), key, has_intervals(set))?.0;
    for prefixes in prefix_sets(set, family)? {
        members.extend(
            read_elements(libc::NFPROTO_INET, &prefixes.name(), key, false)?
                .0
                .iter()
                .filter_map(|it| prefixes.member(it)),
        );
    }
    members.sort_unstable();
    Ok(members)
}

/// The egress addresses that the kernel has a grant for.
pub fn granted() -> Result<BTreeSet<IpAddr>> {
    let address = |entry: Attributes<'_>| from_bytes(key_of(entry));
    let [v4, v6] = Family::BOTH.map(|family| read_entries(libc::NFPROTO_INET, &grants(family), address));
    Ok(v4?.0.into_iter().chain(v6?.0).collect())
}

fn read_elements(family: i32, set: &str, key: DataType, has_intervals: bool) -> Result<(Vec<Element>, bool)> {
    let (entries, has_odd) = read_entries(family, set, |entry| {
        let is_end = entry.get(nfta::ELEMENT_FLAGS).int().unwrap_or(0) & libc::NFT_SET_ELEM_INTERVAL_END != 0;
        // A catch-all has no key.
        (key_of(entry).len() == key.len()).then(|| Entry::new(key_of(entry), !is_end))
    })?;
    let (elements, has_strays) = from_entries(&entries, key, has_intervals);
    Ok((elements, has_odd || has_strays))
}

fn key_of(entry: Attributes<'_>) -> &[u8] {
    entry.get(nfta::ELEMENT_KEY).get(nfta::DATA_VALUE).bytes()
}

fn endpoints(entry: Attributes<'_>) -> Option<SetElement> {
    let last = entry.get(nfta::ELEMENT_KEY_END).get(nfta::DATA_VALUE).bytes();
    SetElement::endpoints(key_of(entry), if last.is_empty() { key_of(entry) } else { last })
}

fn jump(entry: Attributes<'_>) -> Option<SetElement> {
    let verdict = entry.get(nfta::ELEMENT_DATA).get(nfta::DATA_VERDICT);
    let is_jump = !key_of(entry).is_empty() && verdict.get(nfta::VERDICT_CODE).int() == Some(libc::NFT_JUMP);
    is_jump
        .then(|| SetElement::Jump(socket::text(key_of(entry)).into(), verdict.get(nfta::VERDICT_CHAIN).text().into()))
}

/// What `parse` makes of the entries, in order, and whether any is of a kind that berth never makes.
fn read_entries<T: Ord>(family: i32, set: &str, parse: impl Fn(Attributes<'_>) -> Option<T>) -> Result<(Vec<T>, bool)> {
    let names = [(nfta::TABLE, &terminated(TABLE)[..]), (nfta::SET_NAME, &terminated(set))];
    // The kernel resizes a hash table soon after a large write. A dump meanwhile repeats some entries for each that it
    // misses.
    for _ in 0..DUMP_TRIES {
        let (mut entries, mut has_odd) = (Vec::new(), false);
        Request::new(libc::NFT_MSG_GETSETELEM, family, &names).for_each(|page| {
            for entry in page.get(nfta::SET_ELEMENTS).each() {
                let parsed = parse(entry);
                has_odd |= parsed.is_none()
                    || !entry.get(nfta::ELEMENT_EXPRESSION).bytes().is_empty()
                    || !comment(entry.get(nfta::ELEMENT_USERDATA).bytes()).is_empty();
                entries.extend(parsed);
            }
        })?;
        entries.sort_unstable();
        if entries.is_sorted_by(|a, b| a < b) {
            return Ok((entries, has_odd));
        }
        thread::sleep(Duration::from_millis(5));
    }
    bail!("the set {set} kept changing while it was read")
}
