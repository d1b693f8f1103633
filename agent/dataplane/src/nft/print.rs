//! Prints a listing for people, close to nft's syntax. An instruction that berth never uses appears in brackets.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use berth_proto::{hex, kernel::Element, net::from_bytes};
use ipnet::IpNet;

use super::{
    instruction::{Instruction, VALUE},
    keys::{self, DataType, KEYS},
    listing::{Chain, Hook, KEY_TYPES, Listing, Rule, Set, SetKind},
    model::TABLE,
    set_elements::SetElement,
};
use crate::nft_attributes as nfta;

impl fmt::Display for Listing {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "table inet {TABLE} {{")?;
        if self.is_odd {
            writeln!(out, "\t# It is dormant, or has other flags or objects that berth never makes.")?;
        }
        self.sets.iter().try_for_each(|set| write!(out, "{set}"))?;
        self.chains.iter().try_for_each(|chain| write!(out, "{chain}"))?;
        writeln!(out, "}}")
    }
}

impl fmt::Display for Set {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "\t{} {} {{", if self.kind == SetKind::Jumps { "map" } else { "set" }, self.name)?;
        let name = |key| KEY_TYPES.iter().find(|(it, ..)| *it == key).map_or("", |(.., name)| name);
        match self.kind {
            SetKind::Plain { key, has_intervals } => {
                writeln!(out, "\t\ttype {}{}", name(key), if has_intervals { "; flags interval" } else { "" })?;
            }
            SetKind::Learning { key, seconds, size } => {
                writeln!(out, "\t\ttype {}; size {size}; flags dynamic,timeout; timeout {seconds}s", name(key))?;
            }
            SetKind::Jumps => writeln!(out, "\t\ttype ifname : verdict")?,
            SetKind::Other => {}
        }
        if self.kind == SetKind::Other || self.has_odd_elements {
            writeln!(out, "\t\t# It has settings or elements that berth never makes.")?;
        }
        if !self.elements.is_empty() {
            writeln!(out, "\t\telements = {{")?;
            self.elements.iter().try_for_each(|it| writeln!(out, "\t\t\t{},", element(it)))?;
            writeln!(out, "\t\t}}")?;
        }
        writeln!(out, "\t}}")
    }
}

fn element(element: &SetElement) -> String {
    match element {
        SetElement::Plain(Element::Name(name)) => format!("{name:?}"),
        SetElement::Plain(Element::Range(first, last)) => addresses(*first, *last),
        SetElement::Endpoints(first, last, ports) => {
            let end = if ports.first == ports.last { String::new() } else { format!("-{}", ports.last) };
            format!("{} . {} . {}{end}", addresses(*first, *last), ports.protocol.name(), ports.first)
        }
        SetElement::Jump(interface, chain) => format!("{interface:?} : jump {chain}"),
    }
}

fn addresses(first: IpAddr, last: IpAddr) -> String {
    if first == last {
        return first.to_string();
    }
    let mut nets = std::iter::successors(Some(IpNet::from(first)), IpNet::supernet);
    let net = nets.find(|net| Element::from(*net) == Element::Range(first, last));
    net.map_or_else(|| format!("{first}-{last}"), |net| net.to_string())
}

impl fmt::Display for Chain {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "\tchain {} {{", self.name)?;
        if let Some(Hook { kind, number, priority }) = &self.hook {
            let hooks = ["prerouting", "input", "forward", "output", "postrouting", "ingress"];
            let hook = hooks.get(*number as usize).unwrap_or(&"unknown");
            let policy = if self.drops { "drop" } else { "accept" };
            writeln!(out, "\t\ttype {kind} hook {hook} priority {priority}; policy {policy};")?;
        }
        self.rules.iter().try_for_each(|rule| writeln!(out, "\t\t{rule}"))?;
        writeln!(out, "\t}}")
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut registers = Registers::default();
        let mut words: Vec<_> = self.instructions.iter().filter_map(|it| registers.run(it)).collect();
        words.extend((!self.comment.is_empty()).then(|| format!("comment {:?}", self.comment)));
        out.write_str(&words.join(" "))
    }
}

/// What a rule's instructions have put in the registers so far.
#[derive(Default)]
struct Registers {
    /// The last key that was loaded, and its type if that is known.
    key: String,
    data: Option<DataType>,
    /// Whether its bytes were reversed since.
    is_reversed: bool,
    /// The last transport protocol that was matched. TCP and UDP have their ports in the same place.
    protocol: Option<u8>,
    constants: BTreeMap<u32, Vec<u8>>,
}

impl Registers {
    /// Returns the statement that the instruction completes, if any.
    fn run(&mut self, it: &Instruction) -> Option<String> {
        if it.name == "cmp" && self.key == "meta l4proto" {
            self.protocol = it.value(nfta::CMP_DATA).first().copied();
        }
        let register = it.number(nfta::DREG);
        let loaded = KEYS.iter().filter(|key| key.load(register) == *it);
        if let Some(key) = loaded.min_by_key(|key| key.protocol != self.protocol) {
            // A later register continues a concatenation.
            let earlier = if register == VALUE { String::new() } else { format!("{} . ", self.key) };
            return self.load(earlier + key.name, Some(key.data));
        }
        if let Some(key) = KEYS.iter().find(|key| key.store().as_ref() == Some(it)) {
            let value = self.constants.get(&VALUE).map_or_else(|| self.key.clone(), |it| show(Some(key.data), it));
            return Some(format!("{} set {value}", key.name));
        }
        match it.name.as_str() {
            "payload" if it.number(nfta::DREG) == VALUE => {
                let base = ["ll", "nh", "th", "ih"].get(it.number(nfta::PAYLOAD_BASE) as usize).unwrap_or(&"unknown");
                let [offset, len] =
                    [nfta::PAYLOAD_OFFSET, nfta::PAYLOAD_LEN].map(|kind| u64::from(it.number(kind)) * 8);
                self.load(format!("@{base},{offset},{len}"), None)
            }
            "numgen" if it.number(nfta::NUMGEN_TYPE) == libc::NFT_NG_RANDOM as u32 => {
                self.load(format!("numgen random mod {}", it.number(nfta::NUMGEN_MODULUS)), Some(keys::NUMBER))
            }
            "bitwise" if *it == Instruction::mask(it.value(nfta::BITWISE_MASK)) => {
                self.key = format!("{} & {}", self.key, show(self.data, it.value(nfta::BITWISE_MASK)));
                None
            }
            "bitwise"
                if *it == Instruction::mask_and_set(it.value(nfta::BITWISE_MASK), it.value(nfta::BITWISE_XOR)) =>
            {
                let [mask, bits] = [nfta::BITWISE_MASK, nfta::BITWISE_XOR].map(|kind| show(self.data, it.value(kind)));
                self.key = format!("{} & {mask} | {bits}", self.key);
                None
            }
            "byteorder" => {
                self.is_reversed = cfg!(target_endian = "little");
                None
            }
            "immediate" if it.number(nfta::IMMEDIATE_DREG) != 0 => {
                self.constants.insert(it.number(nfta::IMMEDIATE_DREG), it.value(nfta::IMMEDIATE_DATA).into());
                None
            }
            _ => Some(self.statement(it).unwrap_or_else(|| {
                self.load(String::new(), None);
                let attributes = it.attributes().into_iter().map(|(kind, bytes)| format!(" {kind}={}", hex(bytes)));
                format!("[{}{}]", it.name, attributes.collect::<String>())
            })),
        }
    }

    fn load(&mut self, key: String, data: Option<DataType>) -> Option<String> {
        (self.key, self.data, self.is_reversed) = (key, data, false);
        self.constants.remove(&VALUE);
        None
    }

    fn statement(&self, it: &Instruction) -> Option<String> {
        let long = |kind| it.get(kind).long().unwrap_or(0);
        Some(match it.name.as_str() {
            "cmp" => {
                let operator = ["", "!= ", "< ", "<= ", "> ", ">= "].get(it.number(nfta::CMP_OPERATOR) as usize)?;
                let mut value = it.value(nfta::CMP_DATA).to_vec();
                if self.is_reversed {
                    value.reverse();
                }
                format!("{} {operator}{}", self.key, show(self.data, &value))
            }
            "lookup" if it.get(nfta::LOOKUP_DREG).int() == Some(0) => {
                format!("{} vmap @{}", self.key, it.get(nfta::LOOKUP_SET).text())
            }
            "lookup" => {
                let operator = if it.number(nfta::LOOKUP_FLAGS) == 0 { "" } else { "!= " };
                format!("{} {operator}@{}", self.key, it.get(nfta::LOOKUP_SET).text())
            }
            "dynset" => {
                let set = it.get(nfta::DYNSET_SET).text();
                let verbs = [(Instruction::update(&set), "update"), (Instruction::delete(&set), "delete")];
                format!("{} @{set} {{ {} }}", verbs.iter().find(|(known, _)| known == it)?.1, self.key)
            }
            "immediate" => {
                let verdict = it.get(nfta::IMMEDIATE_DATA).get(nfta::DATA_VERDICT);
                match verdict.get(nfta::VERDICT_CODE).int()? {
                    libc::NF_ACCEPT => "accept".into(),
                    libc::NF_DROP => "drop".into(),
                    libc::NFT_RETURN => "return".into(),
                    libc::NFT_JUMP => format!("jump {}", verdict.get(nfta::VERDICT_CHAIN).text()),
                    libc::NFT_GOTO => format!("goto {}", verdict.get(nfta::VERDICT_CHAIN).text()),
                    _ => return None,
                }
            }
            "counter" => format!("counter packets {} bytes {}", long(nfta::COUNTER_PACKETS), long(nfta::COUNTER_BYTES)),
            "notrack" => "notrack".into(),
            "log" => {
                let prefix = Some(it.get(nfta::LOG_PREFIX).text()).filter(|text| !text.is_empty());
                let prefix = prefix.map(|text| format!(" prefix {text:?}")).unwrap_or_default();
                format!("log{prefix} group {}", u16::from_be_bytes(it.get(nfta::LOG_GROUP).bytes().try_into().ok()?))
            }
            "reject" if *it == Instruction::reject_with_reset() => "reject with tcp reset".into(),
            "reject" if *it == Instruction::reject_as_unreachable() => "reject with icmpx host-unreachable".into(),
            "limit" => {
                let (rate, burst) = (long(nfta::LIMIT_RATE).try_into().ok()?, it.number(nfta::LIMIT_BURST));
                (*it == Instruction::limit(rate, burst))
                    .then(|| format!("limit rate {rate}/second burst {burst} packets"))?
            }
            "masq" => {
                format!("masquerade{}", self.ports(it, [nfta::MASQ_PORT_MIN, nfta::MASQ_PORT_MAX], nfta::MASQ_FLAGS))
            }
            "nat" if it.number(nfta::NAT_TYPE) == libc::NFT_NAT_SNAT as u32 => {
                let address = match self.constants.get(&it.number(nfta::NAT_ADDRESS_MIN)) {
                    Some(bytes) => from_bytes(bytes)?.to_string(),
                    None => self.key.clone(),
                };
                format!(
                    "snat to {address}{}",
                    self.ports(it, [nfta::NAT_PORT_MIN, nfta::NAT_PORT_MAX], nfta::NAT_FLAGS)
                )
            }
            _ => return None,
        })
    }

    fn ports(&self, nat: &Instruction, ends: [u16; 2], flags: u16) -> String {
        let [first, last] = ends.map(|end| self.constants.get(&nat.number(end)).map(|it| show(Some(keys::PORT), it)));
        let ports = first.zip(last).map(|(first, last)| format!(" ports {first}-{last}")).unwrap_or_default();
        ports + if nat.number(flags) & nfta::NAT_RANDOM_FULLY == 0 { "" } else { " fully-random" }
    }
}

fn show(data: Option<DataType>, bytes: &[u8]) -> String {
    data.and_then(|data| data.show(bytes)).unwrap_or_else(|| format!("0x{}", hex(bytes)))
}
