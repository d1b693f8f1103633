//! Tables are written here as iptables lays them out, from structures that mirror the kernel's headers.

use std::mem::offset_of;

use berth_proto::net::Family;
use proptest::{collection::vec, prelude::*, sample::select};

use super::{
    socket::{counters_request, replace_request},
    table::{HOOKS, Table},
};
use crate::host_firewall::rule::{Action, Test};

/// `ipt_entry` and `ip6t_entry`, which start with the addresses, interfaces, protocol and flags to match.
#[repr(C)]
struct KernelEntry<const MATCH_WORDS: usize> {
    matched: [u32; MATCH_WORDS],
    cache: u32,
    target_offset: u16,
    next_offset: u16,
    come_from: u32,
    counters: [u64; 2],
}
type KernelEntry4 = KernelEntry<21>;
type KernelEntry6 = KernelEntry<34>;

/// `ipt_replace`, which the entries follow.
#[repr(C)]
struct KernelReplace {
    name: [u8; 32],
    valid_hooks: u32,
    num_entries: u32,
    size: u32,
    hook_entry: [u32; HOOKS],
    underflow: [u32; HOOKS],
    num_counters: u32,
    counters: *mut [u64; 2],
    entries: [u64; 0],
}

/// `xt_counters_info`.
#[repr(C)]
struct KernelCounters {
    name: [u8; 32],
    num_counters: u32,
    counters: [[u64; 2]; 0],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Accept,
    Drop,
    Return,
    Masquerade,
    /// A rule that only counts. It is stored as a jump to the next entry.
    None,
    /// To the user's chain with this number.
    Jump(u8),
    /// The entry that starts a user's chain, or with None, ends the table.
    Heading(Option<u8>),
}

/// A target, and the length of a comment, which makes entries differ in size.
type ModelRule = (Target, usize);

#[derive(Clone, Debug)]
struct Model {
    family: Family,
    /// None for a hook that the table lacks.
    built_in: Vec<Option<Vec<ModelRule>>>,
    chains: Vec<(u8, Vec<ModelRule>)>,
}

fn name(chain: u8) -> String {
    format!("CHAIN-{chain}")
}

/// A match or a target: its size, its name, and its data padded to 8 bytes.
fn extension(name: &str, data: &[u8]) -> Vec<u8> {
    let size = (32 + data.len()).next_multiple_of(8);
    let mut bytes = [&(size as u16).to_ne_bytes(), name.as_bytes()].concat();
    bytes.resize(32, 0);
    bytes.extend(data);
    bytes.resize(size, 0);
    bytes
}

/// `jump` is the offset that a jump goes to.
fn entry(family: Family, (target, comment): ModelRule, jump: usize) -> Vec<u8> {
    let verdict = |verdict: i32| extension("", &verdict.to_ne_bytes());
    let target = match target {
        Target::Accept => verdict(-libc::NF_ACCEPT - 1),
        Target::Drop => verdict(-libc::NF_DROP - 1),
        Target::Return => verdict(-libc::NF_REPEAT - 1),
        Target::Masquerade => extension("MASQUERADE", &[0; 20]),
        Target::None | Target::Jump(_) => verdict(jump as i32),
        Target::Heading(chain) => {
            extension("ERROR", format!("{:\0<30}", chain.map_or("ERROR".into(), name)).as_bytes())
        }
    };
    let mut bytes = vec![0; family.pick(size_of::<KernelEntry4>(), size_of::<KernelEntry6>())];
    if comment > 0 {
        bytes.extend(extension("comment", &vec![b'x'; comment]));
    }
    let at = family.pick(offset_of!(KernelEntry4, target_offset), offset_of!(KernelEntry6, target_offset));
    let offsets = [bytes.len(), bytes.len() + target.len()].map(|offset| (offset as u16).to_ne_bytes());
    bytes[at..at + 4].copy_from_slice(offsets.as_flattened());
    [bytes, target].concat()
}

impl Model {
    /// The valid hooks, the offsets of their first and last entries, and the entries.
    fn encode(&self) -> (u32, [u32; 2 * HOOKS], Vec<u8>) {
        let (mut rules, mut hooked) = (Vec::new(), Vec::new());
        for (hook, chain) in self.built_in.iter().enumerate().filter_map(|(hook, it)| Some((hook, it.as_ref()?))) {
            hooked.push((hook, rules.len(), rules.len() + chain.len()));
            rules.extend(chain.iter().chain(&[(Target::Accept, 0)]));
        }
        for (chain, own) in &self.chains {
            rules.extend([(Target::Heading(Some(*chain)), 0)].iter().chain(own).chain(&[(Target::Return, 0)]));
        }
        rules.push((Target::Heading(None), 0));
        let mut starts = vec![0];
        for (index, rule) in rules.iter().enumerate() {
            starts.push(starts[index] + entry(self.family, *rule, 0).len());
        }
        let entries = rules.iter().enumerate().flat_map(|(index, rule)| {
            let before = match rule.0 {
                Target::Jump(chain) => rules.iter().position(|it| it.0 == Target::Heading(Some(chain))).unwrap(),
                _ => index,
            };
            entry(self.family, *rule, starts[before + 1])
        });
        let (mut valid, mut hooks) = (0, [u32::MAX; 2 * HOOKS]);
        for (hook, first, last) in hooked {
            valid |= 1 << hook;
            (hooks[hook], hooks[HOOKS + hook]) = (starts[first] as u32, starts[last] as u32);
        }
        (valid, hooks, entries.collect())
    }

    fn table(&self) -> Table {
        let (valid, hooks, bytes) = self.encode();
        Table::new(self.family, valid, hooks, bytes).unwrap()
    }

    fn without_chain(mut self, hook: usize, chain: u8) -> Self {
        let is_jump = |rule: &ModelRule| rule.0 == Target::Jump(chain);
        self.built_in[hook].iter_mut().for_each(|rules| rules.retain(|rule| !is_jump(rule)));
        let all = self.built_in.iter().flatten().chain(self.chains.iter().map(|(_, rules)| rules));
        if !all.flatten().any(is_jump) {
            self.chains.retain(|(other, _)| *other != chain);
        }
        self
    }
}

const CHAINS: u8 = 4;

fn model() -> impl Strategy<Value = Model> {
    let plain = select(&[Target::Accept, Target::Drop, Target::Return, Target::Masquerade, Target::None]);
    let rules = |jumps| {
        let target = prop_oneof![8 => plain.clone(), jumps => (0..CHAINS).prop_map(Target::Jump)];
        vec((target, 0..20_usize), 0..5)
    };
    (select(&Family::BOTH), vec(proptest::option::of(rules(4)), HOOKS), vec(rules(1), usize::from(CHAINS)))
        .prop_map(|(family, built_in, chains)| Model { family, built_in, chains: (0..).zip(chains).collect() })
}

/// ip-masq-agent's nat table, beside a chain of someone else's.
fn nat(family: Family) -> Model {
    let postrouting = vec![(Target::Jump(0), 9), (Target::Jump(1), 0)];
    let chains = vec![(0, vec![(Target::Return, 5), (Target::Masquerade, 0)]), (1, vec![(Target::Drop, 0)])];
    Model { family, built_in: vec![Some(vec![]), None, None, None, Some(postrouting)], chains }
}

fn field(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(*bytes[at..].first_chunk().unwrap())
}

#[test]
fn a_rules_addresses_and_interfaces_are_read_in_both_families() {
    for (family, net) in [(Family::V4, "10.1.0.0/16"), (Family::V6, "fd00:1::/32")] {
        let net: ipnet::IpNet = net.parse().unwrap();
        let [address, mask] = [net.addr(), net.netmask()].map(berth_proto::net::octets);
        let (none, interface) = (vec![0; address.len()], |start: &[u8]| [start, &[0; 16][start.len()..]].concat());
        // `! -d NET -i berth+`: the source, the destination and their masks; then the same for the interfaces.
        let mut matched = [none.clone(), address, none, mask].concat();
        matched.extend([&b"berth"[..], b"", &[0xff; 5], b""].map(interface).concat());
        // The protocol, in IPv6 the TOS, the flags, and the negations.
        matched.extend(family.pick(&[0, 0, 0, 0x10][..], &[0, 0, 0, 0, 0x10]));

        let (valid, hooks, mut bytes) = nat(family).encode();
        bytes[hooks[4] as usize..][..matched.len()].copy_from_slice(&matched);
        let (rules, _) = Table::new(family, valid, hooks, bytes).unwrap().built_in(4);
        assert_eq!(rules[0].tests, [Test::NotTo(net), Test::In(b"berth".into())]);
    }
}

#[test]
fn requests_have_the_kernels_layout() {
    let (name, old) = (std::array::from_fn(|at| *b"nat".get(at).unwrap_or(&0)), nat(Family::V4).table());
    let new = old.without_chain(4, "CHAIN-0");
    let mut counters: Vec<_> = (0..old.len() as u8).map(|index| [index; 16]).collect();

    let request = replace_request(&name, &old, &new, &mut counters);
    let at = |offset| field(&request, offset);
    assert_eq!(request[..32], name);
    assert_eq!(at(offset_of!(KernelReplace, valid_hooks)), 0b10001);
    assert_eq!(at(offset_of!(KernelReplace, num_entries)), 7);
    assert_eq!(at(offset_of!(KernelReplace, size)) as usize, new.bytes.len());
    assert_eq!(at(offset_of!(KernelReplace, hook_entry) + 4 * 4), new.hooks[4]);
    assert_eq!(at(offset_of!(KernelReplace, underflow) + 4 * 4), new.hooks[HOOKS + 4]);
    // The kernel writes this many counters through the pointer.
    assert_eq!((at(offset_of!(KernelReplace, num_counters)), counters.len()), (12, 12));
    assert!(request[offset_of!(KernelReplace, counters)..].starts_with(&counters.as_ptr().addr().to_ne_bytes()));
    assert_eq!(request[offset_of!(KernelReplace, entries)..], new.bytes);

    let request = counters_request(&name, &new, &counters);
    assert_eq!(field(&request, offset_of!(KernelCounters, num_counters)), 7);
    let kept = [0, 2, 3, 8, 9, 10, 11].map(|index| [index; 16]);
    assert_eq!(&request[offset_of!(KernelCounters, counters)..], kept.as_flattened());
}

/// Calls everything that reads a table. An edit of any table must be a table again.
fn exercise(family: Family, valid: u32, hooks: [u32; 2 * HOOKS], bytes: Vec<u8>) {
    let Ok(table) = Table::new(family, valid, hooks, bytes) else { return };
    for (hook, chain) in (0..HOOKS as i32).zip((0..CHAINS).map(name).chain(["ERROR".into()])) {
        assert!(table.built_in(hook).0.len().max(table.chain(&chain).len()) < table.len());
        let edit = table.without_chain(hook, &chain);
        assert_eq!(Table::new(family, valid, edit.hooks, edit.bytes).unwrap().len(), edit.kept.len());
    }
}

proptest! {
    #![proptest_config(berth_proto::seeded())]

    #[test]
    fn a_table_reads_as_it_was_written(model in model()) {
        let table = model.table();
        let action = |(target, _): &ModelRule| match target {
            Target::Accept => Action::Accept,
            Target::Drop => Action::Drop,
            Target::Return => Action::Return,
            Target::Masquerade => Action::Masquerade,
            Target::Jump(chain) => Action::Jump(name(*chain)),
            Target::None | Target::Heading(_) => Action::Other,
        };
        let built_in = (0..).zip(&model.built_in).map(|(hook, it)| (table.built_in(hook).0, it.clone().unwrap_or_default()));
        let chains = model.chains.iter().map(|(chain, rules)| (table.chain(&name(*chain)), rules.clone()));
        for (read, written) in built_in.chain(chains) {
            prop_assert!(read.iter().all(|rule| rule.tests.is_empty()));
            prop_assert_eq!(Vec::from_iter(read.into_iter().map(|rule| rule.action)), Vec::from_iter(written.iter().map(action)));
        }
    }

    #[test]
    fn removing_a_chain_keeps_every_other_rule_jump_and_hook(model in model(), hook in 0..HOOKS, chain in 0..=CHAINS) {
        let edit = model.table().without_chain(hook as i32, &name(chain));
        let (_, hooks, bytes) = model.without_chain(hook, chain).encode();
        prop_assert_eq!((edit.hooks, edit.bytes), (hooks, bytes));
    }

    #[test]
    fn arbitrary_bytes_cause_no_panic(
        family in select(&Family::BOTH),
        (valid, hooks) in any::<(u32, [u32; 2 * HOOKS])>(),
        bytes in vec(prop_oneof![3 => Just(0), 1 => any::<u8>()], 0..600),
    ) {
        exercise(family, valid, hooks, bytes);
    }

    /// Arbitrary bytes seldom pass the first check, so this one damages a real table.
    #[test]
    fn a_damaged_table_causes_no_panic(
        model in model(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..60),
        (slot, offset) in (0..2 * HOOKS, 0..5000_u32),
    ) {
        let (valid, mut hooks, mut bytes) = model.encode();
        hooks[slot] = offset;
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        exercise(model.family, valid, hooks, bytes);
    }
}
