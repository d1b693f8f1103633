//! Where Go's libraries read a file otherwise than the YAML standard does.

use std::{borrow::Cow, collections::HashMap};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::{
    parser::{self, Shape, Written},
    tree::{Entry, Value, YamlNode},
};
use crate::masquerade::report::{Problem, quote};

/// What Go takes and the parser, which reads YAML 1.2, does not; and how to say the same to the parser. No valid
/// setting holds any of these, so it does no harm that they are also replaced within quotes.
const RESPELLINGS: [(&str, &str); 13] = [
    // YAML 1.1's line ends.
    ("\r\n", "\n"),
    ("\r", "\n"),
    ("\u{85}", "\n"),
    ("\u{2028}", "\n"),
    ("\u{2029}", "\n"),
    // A comment with no space before it.
    ("\"#", "\" #"),
    ("'#", "' #"),
    ("[#", "[ #"),
    ("]#", "] #"),
    ("}#", "} #"),
    (",#", ", #"),
    // Joining files leaves a byte order mark at the start of a line, which Go makes part of the key.
    ("\n\u{feff}", "\n\u{fffd}"),
    ("!!timestamp", "!!str"),
];

pub fn respell(mut text: Cow<'_, str>) -> Cow<'_, str> {
    for (from, to) in RESPELLINGS {
        if text.contains(from) {
            text = text.replace(from, to).into();
        }
    }
    if text.contains("\n\t") { indent_bracketed_items(&text).into() } else { text }
}

/// Within brackets Go lets a line start with a tab, where the parser wants a space first.
fn indent_bracketed_items(text: &str) -> String {
    let (mut indented, mut expects_item) = (String::with_capacity(text.len()), false);
    for line in text.split_inclusive('\n') {
        let content = line.split('#').next().unwrap_or_default().trim();
        if line.starts_with('\t') && (expects_item || content.is_empty() || content.starts_with([']', '}', ','])) {
            indented.push(' ');
        }
        indented.push_str(line);
        expects_item = content.ends_with(['[', '{', ',']) || (expects_item && content.is_empty());
    }
    indented
}

pub struct Source<'a> {
    pub text: Cow<'a, str>,
    pub is_json: bool,
}

impl Source<'_> {
    pub fn root(&self, written: Written) -> Result<YamlNode, Problem> {
        // The parser would count the tab as indentation, and end the document at the next line that has none.
        let indentation = self.text.get(..written.offset).and_then(|before| before.rsplit('\n').next());
        if !self.is_json && indentation.is_some_and(|it| it.trim().is_empty() && it.contains('\t')) {
            return Err(Problem::new(written.line, "the line starts with a tab; indent with spaces, not tabs"));
        }
        self.node(written)
    }

    fn node(&self, written: Written) -> Result<YamlNode, Problem> {
        let is_plain = self.is_plain(&written);
        let (line, literal) = self.block_header(&written).unwrap_or((written.line, false));
        let value = match written.shape {
            Shape::Scalar(value) if self.is_json => value,
            Shape::Scalar(Value::Text(text)) if has_tag(written.tag.as_deref(), "binary") => binary(&text, line)?,
            Shape::Scalar(Value::Text(text)) if is_plain => loose_number(&text).unwrap_or(Value::Text(text)),
            // `- !10.0.0.0/8` is a tag with no value. Taking it for an empty item would hide the mistake.
            Shape::Scalar(Value::Null) if written.tag.is_some() && !has_tag(written.tag.as_deref(), "null") => {
                Value::Text(String::new())
            }
            Shape::Scalar(value) => whole(value),
            Shape::List(items) => Value::List(self.list(written.offset, items)?),
            Shape::Map(pairs) => Value::Map(self.map(pairs)?),
        };
        Ok(YamlNode { line, value, literal })
    }

    /// Whether it is text with no quotes and no tag.
    fn is_plain(&self, written: &Written) -> bool {
        let Shape::Scalar(Value::Text(text)) = &written.shape else { return false };
        written.tag.is_none() && self.text.get(written.offset..).is_some_and(|rest| rest.starts_with(text))
    }

    /// The line of a block's `|` or `>`, and whether it is `|`. The parser places the block at its first line of text instead.
    fn block_header(&self, written: &Written) -> Option<(usize, bool)> {
        const LOOK_BACK: usize = 200;
        let Shape::Scalar(Value::Text(_)) = written.shape else { return None };
        let start = self.text.floor_char_boundary(written.offset.saturating_sub(LOOK_BACK));
        let before = self.text.get(start..written.offset)?;
        let (distance, line) = before.rsplit('\n').enumerate().find(|(_, line)| !line.trim().is_empty())?;
        let header = line.split('#').next()?.trim_end_matches(|c| " \t+-123456789".contains(c));
        (distance > 0 && header.ends_with(['|', '>']))
            .then(|| (written.line.saturating_sub(distance), header.ends_with('|')))
    }

    fn list(&self, offset: usize, items: Vec<Written>) -> Result<Vec<YamlNode>, Problem> {
        let is_bracketed = self.text.as_bytes().get(offset) == Some(&b'[');
        let item = |item: Written| {
            let starts_with_colon = item.offset > offset && self.text.as_bytes().get(item.offset) == Some(&b':');
            if is_bracketed && starts_with_colon && self.is_plain(&item) {
                let message = "an item within brackets starts with a colon; quote an IPv6 range that does";
                return Err(Problem::new(item.line, message));
            }
            self.node(item)
        };
        items.into_iter().map(item).collect()
    }

    /// JSON keeps its order and its repeated keys. In YAML the last of equal keys wins, even if it comes from a merge,
    /// and Go then sorts the keys on the way to JSON.
    fn map(&self, pairs: Vec<(Written, Written)>) -> Result<Vec<Entry>, Problem> {
        let (mut entries, mut lines) = (Vec::with_capacity(pairs.len()), HashMap::new());
        for (key, value) in pairs {
            let can_merge =
                self.is_plain(&key) || key.tag.as_deref() == Some("!") || has_tag(key.tag.as_deref(), "merge");
            let (line, key, value) = (key.line, key_text(self.node(key)?)?, self.node(value)?);
            if can_merge && key == "<<" {
                entries.extend(merged(value, line)?);
            } else {
                entries.push(Entry { replaces: lines.insert(key.clone(), line), key, line, value });
            }
        }
        if !self.is_json {
            entries.reverse();
            entries.sort_by(|a, b| a.key.cmp(&b.key));
            entries.dedup_by(|a, b| a.key == b.key);
        }
        Ok(entries)
    }
}

/// Blanks out what valid JSON may hold and the parser refuses, none of which can be part of a setting: control
/// characters, half a surrogate pair, and values nested deeper than anything that is looked at.
pub fn json_as_yaml(json: &str) -> String {
    const DEEPEST_READ: usize = 8;
    let (mut yaml, mut chars) = (String::with_capacity(json.len()), json.chars());
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    while let Some(c) = chars.next() {
        depth -= usize::from(!in_string && matches!(c, ']' | '}'));
        let code = || u16::from_str_radix(chars.as_str().get(..4)?, 16).ok();
        if depth > DEEPEST_READ {
            yaml.push(if c == '\n' { c } else { ' ' });
        } else if escaped && c == 'u' && matches!(code(), Some(0xd800..=0xdfff)) {
            yaml.push_str("ufffd");
            chars.nth(3);
        } else if matches!(c, '\u{7f}'..='\u{9f}' | '\u{fffe}' | '\u{ffff}') {
            yaml.push(char::REPLACEMENT_CHARACTER);
        } else {
            yaml.push(c);
        }
        depth += usize::from(!in_string && matches!(c, '[' | '{'));
        in_string ^= c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
    }
    yaml
}

fn has_tag(tag: Option<&str>, name: &str) -> bool {
    tag.and_then(|tag| tag.strip_prefix("tag:yaml.org,2002:").or(tag.strip_prefix("!!"))) == Some(name)
}

/// Go takes the bytes for text, even if they are not UTF-8.
fn binary(text: &str, line: usize) -> Result<Value, Problem> {
    match BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")) {
        Ok(bytes) => Ok(Value::Text(String::from_utf8_lossy(&bytes).into_owned())),
        Err(_) => Err(Problem::new(line, format!("{} does not fit its tag; remove the tag", quote(text)))),
    }
}

/// Go also reads `0X40` and `6_4_` as numbers.
fn loose_number(text: &str) -> Option<Value> {
    let is_candidate = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        && text.contains(['_', 'X', 'O', 'B'])
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c));
    let tidy = is_candidate.then(|| text.replace('_', "").to_ascii_lowercase())?;
    match serde_saphyr::from_str_with_options(&tidy, parser::options()).ok()? {
        Shape::Scalar(number @ (Value::Integer(_) | Value::Float(_))) => Some(whole(number)),
        _ => None,
    }
}

/// Go passes YAML's values on as JSON, where a whole float loses its point and becomes an integer.
fn whole(value: Value) -> Value {
    match value {
        Value::Float(float) if float.fract() == 0.0 && float.abs() < i64::MAX as f64 => Value::Integer(float as i64),
        other => other,
    }
}

/// The entries that `<<` brings in, weakest first.
fn merged(node: YamlNode, line: usize) -> Result<Vec<Entry>, Problem> {
    let sources = if let Value::List(items) = node.value { items } else { vec![node] };
    let mut merged = Vec::new();
    for source in sources.into_iter().rev() {
        match source.value {
            Value::Map(entries) => merged.extend(entries),
            other => {
                return Err(Problem::new(line, format!("\"<<\" is given {other}; give it a map or a list of maps")));
            }
        }
    }
    Ok(merged)
}

fn key_text(YamlNode { line, value, .. }: YamlNode) -> Result<String, Problem> {
    match value {
        Value::Text(text) => Ok(text),
        Value::Bool(value) => Ok(value.to_string()),
        Value::Integer(value) => Ok(value.to_string()),
        Value::Float(value) => Ok(format!("{value:?}")),
        Value::Null | Value::List(_) | Value::Map(_) => {
            Err(Problem::new(line, format!("a key is {value}; name it, or quote a value that starts with a colon")))
        }
    }
}
