//! Compiles one rule's statements, to the same instructions as `nft` does, so that `nft` can list them.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_proto::net::{Family, octets};
use ipnet::IpNet;
use nftables::{
    expr::{BinaryOperation, Expression, FibFlag, NamedExpression, NgMode, Numgen, Payload, PayloadBase, PayloadRaw},
    schema,
    stmt::{self, Counter, Limit, Log, Mangle, Match, NAT, NATFamily, NATFlag, Operator, Statement, VerdictMap},
};
use serde::Serialize;

use crate::{
    nft::{
        instruction::{Instruction, VALUE, register_at},
        keys::{self, DataType, KEYS, Key, Source},
        listing::{Rule, SetKind},
        syntax::{DELETE, GREATER, LESS, log, reject_as_unreachable, reject_with_reset},
    },
    nft_attributes as nfta,
};

/// `nft` allows no more.
const MAX_COMMENT: usize = 128;

pub(super) fn compile(rule: &schema::Rule, sets: &HashMap<&str, SetKind>) -> Result<Rule> {
    let comment = rule.comment.as_deref().unwrap_or_default();
    ensure!(comment.len() <= MAX_COMMENT, "its comment is longer than {MAX_COMMENT} bytes");
    let mut compiler = Compiler { sets, instructions: Vec::new(), established: Vec::new() };
    rule.expr.iter().try_for_each(|statement| compiler.statement(statement))?;
    Ok(Rule { handle: 0, comment: comment.into(), instructions: compiler.instructions })
}

struct Compiler<'a> {
    sets: &'a HashMap<&'a str, SetKind>,
    instructions: Vec<Instruction>,
    /// The keys whose value the rule has tested so far, such as `meta l4proto`.
    established: Vec<(&'static str, Vec<u8>)>,
}

impl Compiler<'_> {
    fn statement(&mut self, statement: &Statement) -> Result<()> {
        let last = match statement {
            Statement::Match(test) => self.test(test)?,
            Statement::Mangle(assignment) => self.assign(assignment)?,
            Statement::SNAT(Some(nat @ NAT { addr: Some(_), .. }))
            | Statement::Masquerade(Some(nat @ NAT { addr: None, .. })) => self.translate(nat)?,
            Statement::Set(stmt::Set { op, elem, set }) => self.edit_set(*op, elem, set)?,
            Statement::Counter(Counter::Anonymous(None)) => Instruction::new("counter", &[]),
            Statement::Notrack => Instruction::new("notrack", &[]),
            Statement::Limit(Limit {
                rate,
                per: Some(per),
                burst: Some(burst @ 1..),
                rate_unit: None,
                burst_unit: None,
                inv: None,
            }) if per == "second" => Instruction::limit(*rate, *burst),
            Statement::VerdictMap(dispatch) => self.dispatch(dispatch)?,
            Statement::Log(Some(Log { group: Some(group), prefix, .. }))
                if *statement == log(*group, prefix.as_deref()) =>
            {
                Instruction::log((*group).try_into().context("the log group is too high")?, prefix.as_deref())
            }
            _ if *statement == reject_with_reset() => Instruction::reject_with_reset(),
            _ if *statement == reject_as_unreachable() => Instruction::reject_as_unreachable(),
            Statement::Accept(_) => Instruction::verdict(libc::NF_ACCEPT, None),
            Statement::Drop(_) => Instruction::verdict(libc::NF_DROP, None),
            Statement::Return(_) => Instruction::verdict(libc::NFT_RETURN, None),
            Statement::Jump(to) => Instruction::verdict(libc::NFT_JUMP, Some(&to.target)),
            Statement::Goto(to) => Instruction::verdict(libc::NFT_GOTO, Some(&to.target)),
            _ => return Err(unsupported(statement)),
        };
        self.instructions.push(last);
        Ok(())
    }

    /// Like [`Self::assign`] and [`Self::translate`], it fills the registers and returns the closing instruction.
    fn test(&mut self, test @ Match { left, right, op }: &Match) -> Result<Instruction> {
        let key = self.load(left)?;
        if let (Expression::String(name), Operator::EQ | Operator::NEQ) = (right, op)
            && let Some(name) = name.strip_prefix('@')
        {
            let kind = self.sets.get(name).with_context(|| format!("there is no set {name}"))?;
            let suits = matches!(*kind, SetKind::Plain { key: data, .. } | SetKind::Learning { key: data, .. } if data == key.data);
            ensure!(suits, "the set {name} cannot hold {}", key.name);
            return Ok(Instruction::lookup(name, *op == Operator::NEQ));
        }
        let mut value = match right {
            Expression::Named(NamedExpression::Prefix(prefix)) => {
                let Expression::String(address) = &*prefix.addr else { return Err(unsupported(right)) };
                let net: IpNet = format!("{address}/{}", prefix.len).parse().context("the prefix is not valid")?;
                self.instructions.push(Instruction::mask(&octets(net.netmask())));
                key.data.encode(&Expression::String(net.network().to_string().into()))?
            }
            _ => key.data.encode(right)?,
        };
        match *op {
            Operator::EQ => {
                if matches!((left, right), (Expression::Named(_), Expression::String(_) | Expression::Number(_))) {
                    self.established.push((key.name, value.clone()));
                }
                Ok(Instruction::compare(libc::NFT_CMP_EQ, &value))
            }
            Operator::NEQ => Ok(Instruction::compare(libc::NFT_CMP_NEQ, &value)),
            // For any other key, `nft` takes "in" to mean "==".
            Operator::IN if matches!(key.name, "ct state" | "ct status") => {
                self.instructions.push(Instruction::mask(&value));
                Ok(Instruction::compare(libc::NFT_CMP_NEQ, &vec![0; value.len()]))
            }
            LESS | GREATER => {
                if key.data.is_in_host_order() {
                    self.instructions.push(Instruction::to_network_order(value.len() as u32));
                    if cfg!(target_endian = "little") {
                        value.reverse();
                    }
                }
                Ok(Instruction::compare(if *op == LESS { libc::NFT_CMP_LT } else { libc::NFT_CMP_GT }, &value))
            }
            _ => Err(unsupported(test)),
        }
    }

    fn assign(&mut self, Mangle { key, value }: &Mangle) -> Result<Instruction> {
        let key = find_key(key)?;
        if let Expression::Named(_) | Expression::BinaryOperation(_) = value {
            let source = self.load(value)?;
            ensure!(source.data == key.data, "{} cannot be set from {}", key.name, source.name);
        } else {
            self.instructions.push(Instruction::constant(VALUE, &key.data.encode(value)?));
        }
        key.store().with_context(|| format!("setting {} is not supported", key.name))
    }

    fn edit_set(&mut self, op: stmt::SetOp, value: &Expression, set: &str) -> Result<Instruction> {
        let (key, name) = (self.load(value)?, set.trim_start_matches('@'));
        let learns = matches!(self.sets.get(name), Some(SetKind::Learning { key: data, .. }) if *data == key.data);
        ensure!(learns, "no set {name} can learn {}", key.name);
        Ok(if op == DELETE { Instruction::delete(name) } else { Instruction::update(name) })
    }

    fn dispatch(&mut self, VerdictMap { key, data }: &VerdictMap) -> Result<Instruction> {
        let Expression::String(name) = data else { return Err(unsupported(data)) };
        let (key, name) = (self.load(key)?, name.trim_start_matches('@'));
        let suits = key.data == DataType::Interface && self.sets.get(name) == Some(&SetKind::Jumps);
        ensure!(suits, "no map {name} has verdicts for {}", key.name);
        Ok(Instruction::lookup_verdict(name))
    }

    fn translate(&mut self, nat: &NAT) -> Result<Instruction> {
        let mut flags = 0;
        for flag in nat.flags.iter().flatten() {
            ensure!(*flag == NATFlag::FullyRandom, unsupported(flag));
            flags |= nfta::NAT_RANDOM_FULLY;
        }
        let mut next_register = VALUE;
        let mut put = |data: DataType, value: &Expression| {
            if next_register == VALUE && matches!(value, Expression::Named(_)) {
                ensure!(self.load(value)?.data == data, unsupported(value));
            } else {
                self.instructions.push(Instruction::constant(next_register, &data.encode(value)?));
            }
            next_register += 1;
            anyhow::Ok(next_register - 1)
        };
        let family = match (&nat.addr, nat.family) {
            (None, _) => None,
            (Some(_), None) => bail!("snat needs the family of its address"),
            (Some(address), Some(family)) => {
                let family = if family == NATFamily::IP { Family::V4 } else { Family::V6 };
                put(DataType::Address(family), address)?;
                Some(family)
            }
        };
        let ports = match &nat.port {
            None => None,
            Some(Expression::Range(ports)) => {
                Some([put(keys::PORT, &ports.range[0])?, put(keys::PORT, &ports.range[1])?])
            }
            Some(port) => Some([put(keys::PORT, port)?; 2]),
        };
        flags |= ports.map_or(0, |_| nfta::NAT_HAS_PORTS);
        Ok(family.map_or_else(|| Instruction::masquerade(ports, flags), |it| Instruction::snat(it, ports, flags)))
    }

    /// Brings the expression's value into [`VALUE`].
    fn load(&mut self, expression: &Expression) -> Result<Key> {
        if let Expression::BinaryOperation(operation) = expression {
            return self.load_bits(operation);
        }
        if let Expression::Named(NamedExpression::Concat(parts)) = expression {
            let [address, protocol, port] = &parts[..] else { return Err(unsupported(expression)) };
            let (address, protocol, port) = (self.load(address)?, find_key(protocol)?, find_key(port)?);
            let DataType::Address(family) = address.data else { return Err(unsupported(expression)) };
            ensure!(protocol.name == keys::PROTOCOL.name && port.data == keys::PORT, unsupported(expression));
            let end = address.data.len();
            self.instructions.extend([protocol.load(register_at(end)), port.load(register_at(end + 4))]);
            return Ok(Key { data: DataType::Endpoint(family), ..address });
        }
        let key = find_key(expression)?;
        if let Some(family) = key.family {
            self.require(keys::FAMILY, family.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6) as u8, key)?;
        }
        if let Some(protocol) = key.protocol {
            self.require(keys::PROTOCOL, protocol, key)?;
        }
        self.instructions.push(key.load(VALUE));
        Ok(key)
    }

    /// `value & mask`, `value | bits`, or both in that order, as one instruction.
    fn load_bits(&mut self, operation: &BinaryOperation) -> Result<Key> {
        let (value, mask, bits) = match operation {
            BinaryOperation::AND(value, mask) => (value, Some(mask), None),
            BinaryOperation::OR(both) => match &both[..] {
                [Expression::BinaryOperation(first), bits] => match &**first {
                    BinaryOperation::AND(value, mask) => (value, Some(mask), Some(bits)),
                    _ => return Err(unsupported(operation)),
                },
                [value, bits] => (value, None, Some(bits)),
                _ => return Err(unsupported(operation)),
            },
            _ => return Err(unsupported(operation)),
        };
        let key = self.load(value)?;
        let encode =
            |it: Option<&Expression>, fill| it.map_or(Ok(vec![fill; key.data.len()]), |it| key.data.encode(it));
        self.instructions.push(Instruction::mask_and_set(&encode(mask, 0xff)?, &encode(bits, 0)?));
        Ok(key)
    }

    /// Adds the test that a header's field implies, unless the rule has it: `udp dport` implies `meta l4proto udp`.
    fn require(&mut self, key: Key, value: u8, field: Key) -> Result<()> {
        match self.established.iter().find(|(name, _)| *name == key.name) {
            Some((_, known)) => ensure!(*known == [value], "{} contradicts the rule's {}", field.name, key.name),
            None => {
                self.instructions.extend([key.load(VALUE), Instruction::compare(libc::NFT_CMP_EQ, &[value])]);
                self.established.push((key.name, vec![value]));
            }
        }
        Ok(())
    }
}

fn find_key(expression: &Expression) -> Result<Key> {
    let Expression::Named(named) = expression else { return Err(unsupported(expression)) };
    let words = match named {
        &NamedExpression::Payload(Payload::PayloadRaw(PayloadRaw { base: PayloadBase::TH, offset, len }))
            if offset % 8 == 0 && matches!(len, 8 | 16 | 24 | 32) =>
        {
            let source = Source::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset: offset / 8 };
            return Ok(keys::key("@th", source, DataType::Network(len as usize / 8, &[])));
        }
        &NamedExpression::Numgen(Numgen { mode: NgMode::Random, ng_mod, offset: None }) => {
            return Ok(keys::key("numgen", Source::Random { below: ng_mod }, keys::NUMBER));
        }
        NamedExpression::Payload(Payload::PayloadField(it)) => vec![word(&it.protocol), word(&it.field)],
        NamedExpression::Meta(it) => vec![word("meta"), word(it.key)],
        NamedExpression::CT(it) => vec![word("ct"), word(it.dir), word(it.family), word(&it.key)],
        NamedExpression::RT(it) => vec![word("rt"), word(it.family), word(it.key)],
        NamedExpression::TcpOption(it) => vec![word("tcp option"), word(&it.name), word(&it.field)],
        NamedExpression::Fib(it) => {
            let in_order = [FibFlag::Saddr, FibFlag::Daddr, FibFlag::Mark, FibFlag::Iif, FibFlag::Oif];
            let flags: Vec<_> = in_order.iter().filter(|flag| it.flags.contains(flag)).filter_map(word).collect();
            vec![word("fib"), Some(flags.join(" . ")), word(it.result)]
        }
        _ => return Err(unsupported(expression)),
    };
    let name = words.into_iter().flatten().collect::<Vec<_>>().join(" ");
    KEYS.iter().find(|key| key.name == name).copied().with_context(|| format!("{name} is not supported"))
}

/// nft's word for a value of the crate's enums.
fn word(value: impl Serialize) -> Option<String> {
    Some(serde_json::to_value(value).ok()?.as_str()?.into())
}

fn unsupported(what: &impl Serialize) -> anyhow::Error {
    anyhow!("{} is not supported", serde_json::to_string(what).unwrap_or_default())
}
