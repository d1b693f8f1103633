//! Reads one file's keys as Go's `encoding/json` fills ip-masq-agent's config structure.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;

use super::{
    cidr,
    document::{Entry, Value, YamlNode},
    duration, manifest,
    policy::{MAX_RANGES, MIN_RESYNC, Options, Policy},
    report::{Report, quote},
};

const NON_MASQUERADE: &str = "nonMasqueradeCIDRs";
const MASQUERADE: &str = "masqueradeCIDRs";
const LINK_LOCAL: &str = "masqLinkLocal";
const LINK_LOCAL_IPV6: &str = "masqLinkLocalIPv6";
const LIMIT: &str = "cidrLimit";
const RESYNC: &str = "resyncInterval";
const SNAT: &str = "snatAddresses";
const KEYS: [&str; 7] = [NON_MASQUERADE, MASQUERADE, LINK_LOCAL, LINK_LOCAL_IPV6, LIMIT, RESYNC, SNAT];

/// What one file says. Values that a later check may refuse keep their line.
#[derive(Default)]
pub(super) struct Settings {
    pub non_masquerade: Option<Vec<IpNet>>,
    pub masquerade: Vec<(usize, IpNet)>,
    pub masq_link_local: bool,
    pub masq_link_local_ipv6: bool,
    pub snat: Vec<(usize, IpAddr)>,
    pub resync_interval: Option<Duration>,
    pub cidr_limit: Option<(usize, i64)>,
}

pub(super) fn read(root: &YamlNode, options: &Options, report: &mut Report) -> Settings {
    let mut reader = Reader { options, report, settings: Settings::default() };
    match &root.value {
        Value::Null => {}
        Value::Map(entries) if manifest::is_config_map(root) && !entries.iter().any(|e| known(&e.key).is_some()) => {
            let remedy = "store only the text under data.config";
            reader
                .report
                .error(root.line, format!("a whole ConfigMap was stored where its config text belongs; {remedy}"));
        }
        Value::Map(entries) => reader.read_entries(entries),
        other => reader.report.error(
            root.line,
            format!("the file holds {other}, not keys and values; start with the line \"{NON_MASQUERADE}:\""),
        ),
    }
    reader.settings
}

/// Go ignores case by Unicode's rules, under which the long s and the Kelvin sign are letters of these keys.
fn known(key: &str) -> Option<&'static str> {
    let fold = |c: char| match c {
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        _ => c.to_ascii_lowercase(),
    };
    KEYS.into_iter().find(|name| name.chars().map(fold).eq(key.chars().map(fold)))
}

fn nearest(key: &str) -> Option<&'static str> {
    // Bounded, because a file may hold very many long keys.
    let key = key.chars().take(32).collect::<String>().to_ascii_lowercase();
    let scores = KEYS.map(|name| (strsim::normalized_damerau_levenshtein(&key, &name.to_ascii_lowercase()), name));
    scores.into_iter().filter(|(score, _)| *score > 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// The warning for an unknown key, worked out only if it is shown.
fn unknown(entry: &Entry) -> impl std::fmt::Display {
    std::fmt::from_fn(|f| {
        write!(f, "the unknown key {} is ignored; ", quote(&entry.key))?;
        let nested = match &entry.value.value {
            Value::Map(entries) => entries.iter().find_map(|inner| known(&inner.key)),
            Value::Text(text) => KEYS.into_iter().find(|name| text.contains(name)),
            _ => None,
        };
        match (nearest(&entry.key), nested) {
            (Some(name), _) => write!(f, "did you mean {name}?"),
            (None, Some(name)) => write!(f, "move {name} from inside it to the top level"),
            (None, None) => write!(f, "the keys are {}", KEYS.join(", ")),
        }
    })
}

struct Reader<'a> {
    options: &'a Options,
    report: &'a mut Report,
    settings: Settings,
}

impl Reader<'_> {
    fn read_entries(&mut self, entries: &[Entry]) {
        let mut lines = std::collections::HashMap::new();
        let mut exempt_lists = Vec::new();
        for entry in entries {
            let Some(key) = known(&entry.key) else {
                self.report.warn(entry.line, unknown(entry));
                continue;
            };
            if let Some(earlier) = lines.insert(key, entry.line).or(entry.replaces) {
                self.report.warn(entry.line, format_args!("{key} is also set on line {earlier}; keep only one"));
            }
            match key {
                NON_MASQUERADE => exempt_lists.push(&entry.value),
                _ => self.read_value(key, &entry.value),
            }
        }
        self.read_exempt(&exempt_lists);
    }

    fn read_value(&mut self, key: &str, node: &YamlNode) {
        match (key, &node.value) {
            (MASQUERADE, _) => {
                let items = self.items(key, node).iter();
                self.settings.masquerade = items.filter_map(|item| Some((item.line, self.range(key, item)?))).collect();
            }
            (SNAT, _) => {
                let items = self.items(key, node).iter();
                let address = |item: &YamlNode| Some((item.line, self.item(key, item, cidr::source_address)?));
                self.settings.snat = items.filter_map(address).collect();
            }
            (RESYNC, _) => self.read_resync(node),
            (_, Value::Null) => {}
            (LIMIT, &Value::Integer(limit)) => self.settings.cidr_limit = Some((node.line, limit)),
            (LIMIT, other) => {
                self.report
                    .error(node.line, format_args!("{key} is {other}; write plain digits, with no quotes or point"));
            }
            (LINK_LOCAL, &Value::Bool(on)) => self.settings.masq_link_local = on,
            (LINK_LOCAL_IPV6, &Value::Bool(on)) => self.settings.masq_link_local_ipv6 = on,
            (_, other) => {
                self.report.error(node.line, format_args!("{key} is {other}; write true or false, without quotes"));
            }
        }
    }

    fn read_resync(&mut self, node: &YamlNode) {
        let text = node.text().unwrap_or_default();
        let Some(interval) = duration::parse(text) else {
            let seconds = match node.value {
                Value::Integer(seconds) => Some(seconds),
                _ => text.parse().ok(),
            };
            let remedy = match seconds {
                Some(seconds) => format!("which has no unit; write {seconds}s"),
                None => "which is not a duration; write one like 60s or 1h30m".to_owned(),
            };
            return self.report.error(node.line, format_args!("{RESYNC} is {}, {remedy}", node.value));
        };
        if interval < MIN_RESYNC {
            let used = duration::format(MIN_RESYNC);
            self.report.warn(node.line, format!("{RESYNC} is raised to {used}; changes apply at once without it"));
        }
        self.settings.resync_interval = Some(interval.max(MIN_RESYNC));
    }

    /// Go decodes each list over the one before it, the defaults first. So an empty item keeps what was in its place.
    fn read_exempt(&mut self, lists: &[&YamlNode]) {
        let Some(last) = lists.last() else { return };
        let defaults = Policy::defaults(self.options).non_masquerade;
        let as_node = |net: &IpNet| YamlNode::new(last.line, Value::Text(net.to_string()));
        let defaults: Vec<_> = defaults.iter().map(as_node).collect();
        let mut places: Vec<_> = defaults.iter().collect();
        let mut length = 0;
        for list in lists {
            let items = self.items(NON_MASQUERADE, list);
            length = items.len();
            if items.is_empty() {
                places.clear();
            }
            for (index, item) in items.iter().enumerate() {
                match (places.get_mut(index), &item.value) {
                    (Some(kept), Value::Null) => self.report.warn(
                        item.line,
                        format_args!(
                            "ip-masq-agent reads this empty item as {}, and so does berth; remove it",
                            kept.value
                        ),
                    ),
                    (Some(place), _) => *place = item,
                    (None, _) => places.push(item),
                }
            }
        }
        if matches!(last.value, Value::Null) {
            let effect = "so private ranges are masqueraded too; write [] if that is intended";
            self.report.warn(last.line, format!("the list {NON_MASQUERADE} is empty, {effect}"));
        }
        let ranges = places[..length].iter().filter_map(|item| self.range(NON_MASQUERADE, item));
        self.settings.non_masquerade = Some(ranges.collect());
    }

    fn items<'n>(&mut self, key: &str, node: &'n YamlNode) -> &'n [YamlNode] {
        match &node.value {
            Value::Null => {}
            Value::List(items) if items.len() <= MAX_RANGES => return items,
            Value::List(items) => self.report.error(
                node.line,
                format_args!("{key} has {} items, over the limit of {MAX_RANGES}; merge or remove some", items.len()),
            ),
            other => self.report.error(
                node.line,
                format_args!("{key} is {other}, not a list; put each item on a line of its own, after \"- \""),
            ),
        }
        &[]
    }

    fn range(&mut self, key: &str, item: &YamlNode) -> Option<IpNet> {
        let net = self.item(key, item, cidr::range)?;
        if item.text().is_some_and(|text| cidr::is_misleading(text, net)) {
            self.report.warn(item.line, format_args!("{} is read as {net}; write it that way", item.value));
        }
        Some(net)
    }

    fn item<T>(&mut self, key: &str, item: &YamlNode, parse: fn(&str, &Options) -> Result<T, String>) -> Option<T> {
        let cause = match &item.value {
            Value::Text(text) => match parse(text, self.options) {
                Ok(value) => return Some(value),
                Err(cause) => format!("{} in {key} {cause}", quote(text)),
            },
            Value::Null => format!("an item of {key} is empty; fill it in or remove it"),
            other => format!("an item of {key} is {other}; write only the range or address, in quotes if it is IPv6"),
        };
        self.report.error(item.line, cause);
        None
    }
}
