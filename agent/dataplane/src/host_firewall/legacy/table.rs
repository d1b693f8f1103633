//! A legacy table: a run of entries, in which chains and jumps are byte offsets.
//!
//! A built-in chain ends with an entry that holds its policy. A user's chain starts with an ERROR entry that
//! holds its name, and ends with a RETURN. One more ERROR entry ends the table.

use std::{io, ops::Range};

use berth_proto::net::Family;

use crate::{
    host_firewall::rule::{Action, Rule, Test},
    socket::text,
};

pub const HOOKS: usize = 5;
/// The size, name and revision that start a match or a target.
const EXTENSION_HEADER: usize = 32;
const INTERFACE_NAME: usize = 16;
const NEGATE_IN: u8 = 0x01;
const NEGATE_OUT: u8 = 0x02;
const NEGATE_SOURCE: u8 = 0x08;
const NEGATE_DESTINATION: u8 = 0x10;
const VERDICT_DROP: i32 = -1;
const VERDICT_ACCEPT: i32 = -2;
const VERDICT_RETURN: i32 = -5;

/// Where things are in `ipt_entry` and `ip6t_entry`, which start with four addresses and four interface names.
struct Layout {
    address: usize,
    negations: usize,
    /// The offset of the target, followed by that of the next entry.
    offsets: usize,
    size: usize,
}

const V4: Layout = Layout { address: 4, negations: 83, offsets: 88, size: 112 };
const V6: Layout = Layout { address: 16, negations: 132, offsets: 140, size: 168 };

struct Entry {
    start: usize,
    target: usize,
    end: usize,
}

pub struct Table {
    pub(super) valid_hooks: u32,
    /// Each hook's first entry, then each hook's policy entry.
    hooks: [u32; 2 * HOOKS],
    layout: &'static Layout,
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

/// A table with some entries taken out.
pub struct Edit {
    pub hooks: [u32; 2 * HOOKS],
    pub bytes: Vec<u8>,
    /// Each entry's index in the old table.
    pub kept: Vec<usize>,
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

impl Table {
    pub(super) fn new(family: Family, valid_hooks: u32, hooks: [u32; 2 * HOOKS], bytes: Vec<u8>) -> io::Result<Self> {
        let layout = family.pick(&V4, &V6);
        let entry_at = |start: usize| {
            let target = start + length_at(&bytes, start + layout.offsets)?;
            let end = start + length_at(&bytes, start + layout.offsets + 2)?;
            let fits = start + layout.size <= target && target + EXTENSION_HEADER <= end && end <= bytes.len();
            fits.then_some(Entry { start, target, end })
        };
        let entries: Vec<_> = std::iter::successors(entry_at(0), |entry| entry_at(entry.end)).collect();
        if entries.last().is_none_or(|entry| entry.end != bytes.len()) {
            return Err(io::Error::other("its entries have an unknown layout"));
        }
        Ok(Self { valid_hooks, hooks, layout, bytes, entries })
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The rules of a hook's built-in chain, and its policy.
    pub fn built_in(&self, hook: i32) -> (Vec<Rule>, Action) {
        let (first, last) = (self.hooks[hook as usize], self.hooks[HOOKS + hook as usize]);
        let entries = self.entries.get(self.index(first as usize)..=self.index(last as usize));
        match entries.and_then(<[_]>::split_last) {
            Some((policy, rules)) if self.valid_hooks & 1 << hook != 0 => (self.decode(rules), self.action(policy)),
            _ => (Vec::new(), Action::Accept),
        }
    }

    /// The rules of a user's chain.
    pub fn chain(&self, name: &str) -> Vec<Rule> {
        let rules = self.span(name).and_then(|span| self.entries.get(span.start + 1..span.end - 1));
        self.decode(rules.unwrap_or_default())
    }

    /// Takes out a hook's jumps to `name`, and that chain unless another one jumps to it.
    pub(super) fn without_chain(&self, hook: i32, name: &str) -> Edit {
        let jumps = self.built_in(hook).0.into_iter().filter(|rule| rule.jumps_to(name));
        let mut removed: Vec<usize> = jumps.map(|rule| self.index(rule.id as usize)).collect();
        if let Some(span) = self.span(name) {
            let first_rule = self.entries[span.start].end as i32;
            if self.entries.iter().filter(|entry| self.verdict(entry) == Some(first_rule)).count() == removed.len() {
                removed.extend(span);
            }
        }
        removed.sort_unstable();

        // An offset that pointed to a removed entry will point to the next one that stays.
        let mut new_starts = Vec::with_capacity(self.len() + 1);
        let mut edit = Edit { hooks: self.hooks, bytes: Vec::with_capacity(self.bytes.len()), kept: Vec::new() };
        for (index, entry) in self.entries.iter().enumerate() {
            new_starts.push(edit.bytes.len());
            if removed.binary_search(&index).is_err() {
                edit.bytes.extend(&self.bytes[entry.start..entry.end]);
                edit.kept.push(index);
            }
        }
        new_starts.push(edit.bytes.len());
        let moved = |offset: u32| new_starts[self.index(offset as usize)] as u32;
        for &index in &edit.kept {
            let entry = &self.entries[index];
            if let Some(offset) = self.verdict(entry).and_then(|verdict| u32::try_from(verdict).ok()) {
                let at = new_starts[index] + (entry.target - entry.start) + EXTENSION_HEADER;
                edit.bytes[at..at + 4].copy_from_slice(&moved(offset).to_ne_bytes());
            }
        }
        for slot in (0..2 * HOOKS).filter(|slot| self.valid_hooks & 1 << (slot % HOOKS) != 0) {
            edit.hooks[slot] = moved(self.hooks[slot]);
        }
        edit
    }

    fn index(&self, offset: usize) -> usize {
        self.entries.partition_point(|entry| entry.start < offset)
    }

    /// The indices of a user's chain, with its first and last entries.
    fn span(&self, name: &str) -> Option<Range<usize>> {
        let start = self.entries.iter().position(|entry| self.heading(entry).is_some_and(|found| found == name))?;
        let length = self.entries[start + 1..].iter().position(|entry| self.heading(entry).is_some())?;
        Some(start..start + 1 + length)
    }

    /// The name of the chain that this entry starts.
    fn heading(&self, entry: &Entry) -> Option<String> {
        let (name, data) = self.target(entry);
        name.starts_with(b"ERROR\0").then(|| text(data))
    }

    fn target(&self, entry: &Entry) -> (&[u8], &[u8]) {
        let (header, data) = self.bytes[entry.target..entry.end].split_at(EXTENSION_HEADER);
        (&header[2..], data)
    }

    /// The nameless standard target holds a verdict if negative, or else the offset of the entry to run next.
    fn verdict(&self, entry: &Entry) -> Option<i32> {
        let (name, data) = self.target(entry);
        data.first_chunk().filter(|_| name[0] == 0).copied().map(i32::from_ne_bytes)
    }

    fn action(&self, entry: &Entry) -> Action {
        match self.verdict(entry) {
            None => Action::of_target(&text(self.target(entry).0)),
            Some(VERDICT_DROP) => Action::Drop,
            Some(VERDICT_ACCEPT) => Action::Accept,
            Some(VERDICT_RETURN) => Action::Return,
            Some(..0) => Action::Other,
            Some(offset) => {
                let before = self.entries[..self.index(offset as usize)].last();
                before.and_then(|entry| self.heading(entry)).map_or(Action::Other, Action::Jump)
            }
        }
    }

    fn decode(&self, entries: &[Entry]) -> Vec<Rule> {
        let rule =
            |entry: &Entry| Rule { tests: self.tests(entry), action: self.action(entry), id: entry.start as u64 };
        entries.iter().map(rule).collect()
    }

    fn tests(&self, entry: &Entry) -> Vec<Test> {
        let Layout { address, negations, size, .. } = *self.layout;
        let (fixed, mut matches) = self.bytes[entry.start..entry.target].split_at(size);
        let addresses = |index: usize| &fixed[index * address..][..address];
        let interfaces = |index: usize| &fixed[4 * address + index * INTERFACE_NAME..][..INTERFACE_NAME];
        let prefix =
            |index: usize| interfaces(index)[..interfaces(index + 2).partition_point(|&byte| byte != 0)].to_vec();
        let any = |bytes: &[u8]| bytes.iter().any(|&byte| byte != 0);
        let protocol = &fixed[4 * (address + INTERFACE_NAME)..][..2];
        let negated = |bits: u8| fixed[negations] & bits != 0;
        let understood = NEGATE_IN | NEGATE_OUT | NEGATE_SOURCE | NEGATE_DESTINATION;

        let mut tests = Vec::new();
        tests.extend(
            any(addresses(3)).then(|| Test::destination(addresses(1), addresses(3), negated(NEGATE_DESTINATION))),
        );
        tests.extend(any(addresses(2)).then(|| Test::source(addresses(0), addresses(2), negated(NEGATE_SOURCE))));
        tests.extend(any(interfaces(2)).then(|| Test::In(prefix(0)).negated_if(negated(NEGATE_IN))));
        tests.extend(any(interfaces(3)).then(|| Test::Out(prefix(1)).negated_if(negated(NEGATE_OUT))));
        tests.extend((any(protocol) || negated(!understood)).then_some(Test::Other));
        while let Some((found, rest)) =
            length_at(matches, 0).and_then(|length| matches.split_at_checked(length.max(EXTENSION_HEADER)))
        {
            tests.extend(Test::of_match(&text(&found[2..EXTENSION_HEADER - 1]), &found[EXTENSION_HEADER..]));
            matches = rest;
        }
        tests
    }
}
