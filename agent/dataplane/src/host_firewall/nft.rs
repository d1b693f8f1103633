//! Tables, chains and rules in nftables, which is also where iptables-nft keeps its own.

use std::io;

use berth_proto::net::Family;

use super::rule::{Action, Rule, Test};
use crate::{
    nfnetlink::{Attributes, Request, commit, terminated},
    nft_attributes as nfta,
};

const TABLE_DORMANT: i32 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    /// An `NFPROTO_*` number.
    pub family: i32,
    pub name: String,
}

/// A chain that a hook calls.
pub struct BaseChain {
    pub table: Table,
    pub name: String,
    pub drops: bool,
}

impl Table {
    /// iptables-nft's table of this name.
    pub fn iptables(family: Family, name: &str) -> Self {
        Self { family: family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6), name: name.to_owned() }
    }

    /// The one IP family that the table sees, unless it sees both or neither.
    pub fn ip_family(&self) -> Option<Family> {
        ip_family(self.family)
    }

    /// As `nft` names it.
    pub fn label(&self) -> String {
        format!("{} {}", self.ip_family().map_or("inet", |family| family.pick("ip", "ip6")), self.name.escape_debug())
    }

    fn request(&self, verb: i32, more: &[(u16, &[u8])]) -> Request {
        Request::new(verb, self.family, &[&[(nfta::TABLE, terminated(&self.name).as_slice())], more].concat())
    }

    /// Whether the table's chains are hooked; none if there is no such table.
    pub fn is_awake(&self) -> io::Result<Option<bool>> {
        let found = self.request(libc::NFT_MSG_GETTABLE, &[]).dump(|_, table| {
            let flags = table.get(nfta::TABLE_FLAGS).int().unwrap_or_default();
            (table.get(nfta::TABLE).text() == self.name).then_some(flags & TABLE_DORMANT == 0)
        })?;
        Ok(found.first().copied())
    }

    /// One chain's rules. The kernel picks them out, so the cost does not grow with the other chains' rules.
    pub fn rules(&self, chain: &str) -> io::Result<Vec<Rule>> {
        let request = self.request(libc::NFT_MSG_GETRULE, &[(nfta::RULE_CHAIN, &terminated(chain))]);
        request.dump(|_, rule| Some(decode(rule, self.ip_family())))
    }

    /// Deletes the jumps from `caller` to `chain`, and then the chain unless something else still uses it.
    pub fn remove_chain(&self, caller: &str, chain: &str) -> io::Result<()> {
        let delete = |rule: Rule| {
            self.request(
                libc::NFT_MSG_DELRULE,
                &[(nfta::RULE_CHAIN, &terminated(caller)), (nfta::RULE_HANDLE, &rule.id.to_be_bytes())],
            )
        };
        commit(&self.rules(caller)?.into_iter().filter(|rule| rule.jumps_to(chain)).map(delete).collect::<Vec<_>>())?;
        // A chain's rules go with it.
        match commit(&[self.request(libc::NFT_MSG_DELCHAIN, &[(nfta::CHAIN_NAME, &terminated(chain))])]) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EBUSY | libc::ENOENT)) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn delete(&self) -> io::Result<()> {
        commit(&[self.request(libc::NFT_MSG_DELTABLE, &[])])
    }
}

/// The chains on one of the IP hooks, `NF_INET_*`.
pub fn base_chains(hook: i32) -> io::Result<Vec<BaseChain>> {
    let request = Request::new(libc::NFT_MSG_GETCHAIN, libc::NFPROTO_UNSPEC, &[]);
    request.dump(|family, chain| {
        let sees_ip = family == libc::NFPROTO_INET || ip_family(family).is_some();
        (sees_ip && chain.get(nfta::CHAIN_HOOK).get(nfta::HOOK_NUMBER).int() == Some(hook)).then(|| BaseChain {
            table: Table { family, name: chain.get(nfta::TABLE).text() },
            name: chain.get(nfta::CHAIN_NAME).text(),
            drops: chain.get(nfta::CHAIN_POLICY).int() == Some(libc::NF_DROP),
        })
    })
}

fn ip_family(number: i32) -> Option<Family> {
    Family::BOTH.into_iter().find(|family| family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) == number)
}

/// What the expressions so far have put in the register that the next comparison reads.
enum Loaded {
    Address { is_source: bool, family: Family, mask: Vec<u8> },
    Meta(i32),
    Unknown,
}

fn decode(rule: Attributes<'_>, family: Option<Family>) -> Rule {
    let id = rule.get(nfta::RULE_HANDLE).bytes().try_into().map_or(0, u64::from_be_bytes);
    let mut decoded = Rule { tests: Vec::new(), action: Action::Other, id };
    let mut loaded = Loaded::Unknown;
    for expression in rule.get(nfta::RULE_EXPRESSIONS).each() {
        let data = expression.get(nfta::EXPRESSION_DATA);
        match expression.get(nfta::EXPRESSION_NAME).text().as_str() {
            "counter" | "log" => {}
            "match" => decoded.tests.extend(Test::of_match(
                &data.get(nfta::EXTENSION_NAME).text(),
                data.get(nfta::EXTENSION_SETTINGS).bytes(),
            )),
            "meta" => loaded = data.get(nfta::META_KEY).int().map_or(Loaded::Unknown, Loaded::Meta),
            "payload" => {
                // In an inet table, a test of the family comes before any address.
                let tested =
                    decoded.tests.iter().find_map(|test| if let Test::Family(it) = test { Some(*it) } else { None });
                loaded = payload(data, family.or(tested));
            }
            "bitwise" => match &mut loaded {
                Loaded::Address { mask, .. } => {
                    *mask = data.get(nfta::BITWISE_MASK).get(nfta::DATA_VALUE).bytes().into()
                }
                _ => loaded = Loaded::Unknown,
            },
            "cmp" => decoded.tests.push(comparison(&std::mem::replace(&mut loaded, Loaded::Unknown), data)),
            "immediate" => decoded.action = verdict(data.get(nfta::IMMEDIATE_DATA).get(nfta::DATA_VERDICT)),
            "target" => decoded.action = Action::of_target(&data.get(nfta::EXTENSION_NAME).text()),
            "masq" => decoded.action = Action::Masquerade,
            "nat" => decoded.action = Action::Snat,
            "reject" => decoded.action = Action::Drop,
            _ => {
                loaded = Loaded::Unknown;
                decoded.tests.push(Test::Other);
            }
        }
    }
    decoded
}

fn payload(data: Attributes<'_>, family: Option<Family>) -> Loaded {
    let is_ip_header = data.get(nfta::PAYLOAD_BASE).int() == Some(libc::NFT_PAYLOAD_NETWORK_HEADER);
    let Some(family) = family.filter(|_| is_ip_header) else { return Loaded::Unknown };
    let offsets = family.pick([12, 16], [8, 24]);
    match offsets.iter().position(|offset| Some(*offset) == data.get(nfta::PAYLOAD_OFFSET).int()) {
        Some(end) => Loaded::Address { is_source: end == 0, family, mask: vec![0xff; 16] },
        None => Loaded::Unknown,
    }
}

fn comparison(loaded: &Loaded, data: Attributes<'_>) -> Test {
    let value = data.get(nfta::CMP_DATA).get(nfta::DATA_VALUE).bytes();
    let negated = match data.get(nfta::CMP_OPERATOR).int() {
        Some(libc::NFT_CMP_EQ) => false,
        Some(libc::NFT_CMP_NEQ) => true,
        _ => return Test::Other,
    };
    match loaded {
        Loaded::Address { is_source, family, mask } => {
            // A prefix of whole bytes is compared without the rest of the address.
            let padded = |bytes: &[u8]| -> Vec<u8> {
                bytes.iter().copied().take(value.len()).chain([0; 16]).take(family.pick(4, 16)).collect()
            };
            let test = if *is_source { Test::source } else { Test::destination };
            test(&padded(value), &padded(mask), negated)
        }
        Loaded::Meta(libc::NFT_META_IIFNAME) => Test::In(value.into()).negated_if(negated),
        Loaded::Meta(libc::NFT_META_OIFNAME) => Test::Out(value.into()).negated_if(negated),
        Loaded::Meta(libc::NFT_META_NFPROTO) if !negated => {
            value.first().and_then(|&number| ip_family(number.into())).map_or(Test::Other, Test::Family)
        }
        _ => Test::Other,
    }
}

fn verdict(verdict: Attributes<'_>) -> Action {
    match verdict.get(nfta::VERDICT_CODE).int() {
        Some(libc::NF_ACCEPT) => Action::Accept,
        Some(libc::NF_DROP) => Action::Drop,
        Some(libc::NFT_RETURN) => Action::Return,
        Some(libc::NFT_JUMP | libc::NFT_GOTO) => Action::Jump(verdict.get(nfta::VERDICT_CHAIN).text()),
        _ => Action::Other,
    }
}
