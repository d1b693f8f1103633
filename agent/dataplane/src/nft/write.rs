//! Sends transactions to the kernel.

use anyhow::{Context, Result, anyhow, bail};
use berth_proto::kernel::Element;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterProtoFamily,
    nftables::{
        self as nl, ChainAttribute, ChainMessage, DataAttribute, ExpressionAttribute, Expressions, HookNumber,
        ListAttribute, NfTablesMessage, RuleAttribute, RuleMessage, SetAttribute, SetDescription, SetElementAttribute,
        SetElementFlags, SetElementList, SetElementMessage, SetFlags, SetMessage, TableAttribute, TableMessage,
        Verdict, VerdictAttribute,
    },
};
use nix::errno::Errno;
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLM_F_APPEND, NLM_F_CREATE, NetlinkSerializable};

use super::{
    instruction::Instruction,
    keys::DataType,
    listing::{Hook, KEY_TYPES, Rule, SetKind},
    model::TABLE,
    set_elements::{Entry, SetElement, endpoint_key, to_entries},
    transaction::{Change, Elements, Transaction},
};
use crate::{
    netfilter::nest,
    nfnetlink::{Batch, BatchSocket, Refusal},
    nft_attributes as nfta,
};

/// An attribute holds at most 64 KiB, and a range of IPv6 addresses and ports takes 68 bytes.
const ELEMENTS_PER_MESSAGE: usize = 512;

pub struct Writer(BatchSocket, NetfilterProtoFamily);

impl Writer {
    pub fn open() -> Result<Self> {
        Self::for_family(NetfilterProtoFamily::Inet)
    }

    pub(super) fn for_family(family: NetfilterProtoFamily) -> Result<Self> {
        Ok(Self(BatchSocket::open().context("cannot open a netlink socket for nftables")?, family))
    }

    /// The netlink port that the kernel's notifications give as the author of this writer's transactions.
    pub fn port(&self) -> u32 {
        self.0.port()
    }

    pub fn commit(&self, transaction: &Transaction) -> Result<()> {
        self.send(transaction, BatchSocket::commit)
    }

    /// Fails as [`commit`](Self::commit) would, and changes nothing.
    pub fn check(&self, transaction: &Transaction) -> Result<()> {
        self.send(transaction, BatchSocket::check)
    }

    fn send(&self, transaction: &Transaction, how: fn(&BatchSocket, Batch) -> Result<(), Refusal>) -> Result<()> {
        let (mut batch, mut authors) = (Batch::default(), Vec::new());
        for change in &transaction.0 {
            encode(change, &mut |message, flags| {
                let message = NetfilterMessage::new(NetfilterHeader::new(self.1, 0, 0), message);
                let kind = NetlinkSerializable::message_type(&message);
                message.emit(batch.push(kind, flags, Emitable::buffer_len(&message)));
                authors.push(change);
            })?;
        }
        how(&self.0, batch).map_err(|Refusal { errno, message }| {
            let change = message.and_then(|at| authors.get(at));
            let change = change.map_or_else(|| "commit the transaction".into(), ToString::to_string);
            let hint = match errno {
                Errno::EPERM => "; berth needs NET_ADMIN, and no other program may own the table",
                Errno::EMSGSIZE => "; in a user namespace, raise the sysctl net.core.wmem_max",
                _ => "",
            };
            let family = if self.1 == NetfilterProtoFamily::Inet { "inet" } else { "arp" };
            anyhow!("in the table {family} {TABLE}, the kernel refused to {change}: {}{hint}", errno.desc())
        })
    }
}

fn encode(change: &Change, send: &mut dyn FnMut(NfTablesMessage, u16)) -> Result<()> {
    let table = || TableMessage { attributes: vec![TableAttribute::Name(TABLE.into())] };
    match change {
        Change::AddTable => send(NfTablesMessage::NewTable(table()), NLM_F_CREATE),
        Change::DeleteTable => send(NfTablesMessage::DeleteTable(table()), 0),
        Change::AddChain { name, hook, drops } => {
            let settings = hook.iter().flat_map(|hook| base_chain(hook, *drops));
            send(NfTablesMessage::NewChain(chain(name, settings)), NLM_F_CREATE);
        }
        Change::DeleteChain(name) => send(NfTablesMessage::DeleteChain(chain(name, [])), 0),
        Change::AddRule { chain, before, rule } => {
            let place = [RuleAttribute::Chain(chain.clone())].into_iter().chain(before.map(RuleAttribute::Position));
            let flags = NLM_F_CREATE | if before.is_none() { NLM_F_APPEND } else { 0 };
            send(NfTablesMessage::NewRule(rules(place.chain(rule_content(rule)))), flags);
        }
        Change::DeleteRule { chain, handle } => {
            let rule = [RuleAttribute::Chain(chain.clone()), RuleAttribute::Handle(*handle)];
            send(NfTablesMessage::DeleteRule(rules(rule)), 0);
        }
        Change::DeleteRulesOf(chain) => {
            send(NfTablesMessage::DeleteRule(rules([RuleAttribute::Chain(chain.clone())])), 0)
        }
        Change::DeleteAllRules => send(NfTablesMessage::DeleteRule(rules([])), 0),
        Change::AddSet(name, kind) => send(NfTablesMessage::NewSet(set(name, set_settings(*kind)?)), NLM_F_CREATE),
        Change::DeleteSet(name) => send(NfTablesMessage::DeleteSet(set(name, [])), 0),
        Change::AddElements(list) => pages(list).for_each(|it| send(NfTablesMessage::NewSetElement(it), NLM_F_CREATE)),
        Change::DeleteElements(list) => pages(list).for_each(|it| send(NfTablesMessage::DeleteSetElement(it), 0)),
        Change::DeleteAllElements(name) => send(NfTablesMessage::DeleteSetElement(elements(name, None)), 0),
    }
    Ok(())
}

fn chain(name: &str, settings: impl IntoIterator<Item = ChainAttribute>) -> ChainMessage {
    let names = [ChainAttribute::Table(TABLE.into()), ChainAttribute::Name(name.into())];
    ChainMessage { attributes: names.into_iter().chain(settings).collect() }
}

fn base_chain(Hook { kind, number, priority }: &Hook, drops: bool) -> [ChainAttribute; 3] {
    let number = nl::Hook::Number(HookNumber::Inet(number.cast_unsigned().into()));
    [
        ChainAttribute::Hook(vec![number, nl::Hook::Priority(priority.cast_unsigned())]),
        ChainAttribute::Type(kind.clone()),
        ChainAttribute::Policy(if drops { libc::NF_DROP } else { libc::NF_ACCEPT }.cast_unsigned()),
    ]
}

fn rules(attributes: impl IntoIterator<Item = RuleAttribute>) -> RuleMessage {
    RuleMessage { attributes: [RuleAttribute::Table(TABLE.into())].into_iter().chain(attributes).collect() }
}

fn rule_content(rule: &Rule) -> impl Iterator<Item = RuleAttribute> {
    let expression = |it @ Instruction { name, .. }: &Instruction| {
        let attributes = it.attributes().into_iter().map(|(kind, bytes)| DefaultNla::new(kind, bytes.into())).collect();
        let data = Expressions::Other { expression_type: name.clone(), attributes };
        ListAttribute::Element(vec![ExpressionAttribute::Name(name.clone()), ExpressionAttribute::Data(data)])
    };
    let comment = userdata(nfta::USERDATA_COMMENT, &[rule.comment.as_bytes(), &[0]].concat());
    let comment = (!rule.comment.is_empty()).then_some(RuleAttribute::UserData(comment));
    [RuleAttribute::Expressions(rule.instructions.iter().map(expression).collect())].into_iter().chain(comment)
}

fn set(name: &str, settings: impl IntoIterator<Item = SetAttribute>) -> SetMessage {
    let names = [SetAttribute::Table(TABLE.into()), SetAttribute::Name(name.into())];
    SetMessage { attributes: names.into_iter().chain(settings).collect() }
}

fn set_settings(kind: SetKind) -> Result<Vec<SetAttribute>> {
    let (key, flags, more) = match kind {
        SetKind::Plain { key: key @ DataType::Endpoint(family), has_intervals: true } => {
            let field = |len: u32| {
                DefaultNla::new(nfta::LIST_ELEMENT | NLA_F_NESTED, nest(&[(nfta::FIELD_LEN, &len.to_be_bytes())]))
            };
            let fields = SetDescription::Concat([family.pick(4, 16), 1, 2].map(field).into());
            (key, SetFlags::Interval | SetFlags::Concat, vec![SetAttribute::Description(vec![fields])])
        }
        SetKind::Jumps => (DataType::Interface, SetFlags::Map, vec![SetAttribute::DataType(libc::NFT_DATA_VERDICT)]),
        SetKind::Plain { key, has_intervals: true } => (key, SetFlags::Interval, Vec::new()),
        SetKind::Plain { key, .. } => (key, SetFlags::empty(), Vec::new()),
        SetKind::Learning { key, seconds, size } => {
            let size = SetAttribute::Description(vec![SetDescription::Size(size)]);
            (key, SetFlags::Eval | SetFlags::Timeout, vec![size, SetAttribute::Timeout(u64::from(seconds) * 1000)])
        }
        SetKind::Other => bail!("berth cannot make a set of this kind"),
    };
    let (_, key_type, _) = KEY_TYPES.iter().find(|(it, ..)| *it == key).context("a set cannot have such keys")?;
    // Without the byte order, nft prints names backwards. Newer versions also note the key's expression, on which
    // nft 1.0.6 crashes.
    let order = if key == DataType::Interface { nfta::HOST_ORDER } else { nfta::NETWORK_ORDER };
    let settings = [
        SetAttribute::Flags(flags),
        SetAttribute::KeyType(*key_type),
        SetAttribute::KeyLen(key.len() as u32),
        // The kernel demands one, though rules and elements find the set by its name.
        SetAttribute::Id(1),
        SetAttribute::UserData(userdata(nfta::USERDATA_KEY_ORDER, &order.to_ne_bytes())),
    ];
    Ok(settings.into_iter().chain(more).collect())
}

fn elements(set: &str, entries: Option<Vec<ListAttribute<SetElementAttribute>>>) -> SetElementMessage {
    let names = [SetElementList::Table(TABLE.into()), SetElementList::Set(set.into())];
    SetElementMessage { attributes: names.into_iter().chain(entries.map(SetElementList::Elements)).collect() }
}

fn pages(list: &Elements) -> impl Iterator<Item = SetElementMessage> {
    list.elements.chunks(ELEMENTS_PER_MESSAGE).map(move |page| {
        elements(&list.set, Some(page.iter().flat_map(|element| entries(element, list.has_intervals)).collect()))
    })
}

fn entries(element: &SetElement, has_intervals: bool) -> Vec<ListAttribute<SetElementAttribute>> {
    let entry = |key: &[u8], more: Option<SetElementAttribute>| {
        ListAttribute::Element(
            [SetElementAttribute::Key(DataAttribute::Value(key.into()))].into_iter().chain(more).collect(),
        )
    };
    match element {
        SetElement::Plain(element) => {
            let (start, end) = to_entries(element, has_intervals);
            let note = || userdata(nfta::USERDATA_ELEMENT_FLAGS, &nfta::RANGE_IS_OPEN.to_ne_bytes());
            let start =
                entry(start.key(), (has_intervals && end.is_none()).then(note).map(SetElementAttribute::UserData));
            let end_flag = || Some(SetElementAttribute::Flags(SetElementFlags::IntervalEnd));
            [start].into_iter().chain(end.map(|end: Entry| entry(end.key(), end_flag()))).collect()
        }
        SetElement::Endpoints(first, last, ports) => {
            let end = || vec![DefaultNla::new(nfta::DATA_VALUE, endpoint_key(*last, ports.protocol, ports.last))];
            let end = has_intervals.then(end).map(SetElementAttribute::KeyEnd);
            vec![entry(&endpoint_key(*first, ports.protocol, ports.first), end)]
        }
        SetElement::Jump(interface, chain) => {
            let jump = vec![VerdictAttribute::Code(Verdict::Jump), VerdictAttribute::Chain(chain.to_string())];
            let (key, _) = to_entries(&Element::Name(interface.clone()), false);
            vec![entry(key.key(), Some(SetElementAttribute::Data(DataAttribute::Verdict(jump))))]
        }
    }
}

/// A note that the kernel stores for `nft`.
fn userdata(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}
