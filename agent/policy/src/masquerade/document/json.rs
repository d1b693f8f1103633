//! JSON, with repeated keys kept in order and each value's line.

use std::{borrow::Cow, fmt, rc::Rc};

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Entry, MAX_VALUES, Node, Value, text::last_line, too_many_values};
use crate::masquerade::report::Problem;

/// Nothing deeper is ever looked at: a List's items, a ConfigMap, its data and their text.
const DEPTH: usize = 4;

/// Go takes a file for JSON if it starts with a brace, and lets bad UTF-8 inside strings pass.
pub fn detect(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let start = bytes.utf8_chunks().next()?.valid();
    start.trim_start().starts_with('{').then(|| String::from_utf8_lossy(bytes))
}

pub fn read(text: &str) -> Result<Rc<Node>, Problem> {
    let root = serde_json::from_str(text).map_err(|error| {
        let error_text = error.to_string();
        let cause = error_text.split(" at line ").next().unwrap_or_default();
        let cure = "correct it, with double quotes and no comments or trailing commas, or write YAML without braces";
        let column = error.column();
        Problem::new(
            error.line(),
            format!("a file that starts with \"{{\" is JSON: {cause} at column {column}; {cure}"),
        )
    })?;
    Tree { rest: text, line: 1, values: 0 }.node(root, 0)
}

struct Tree<'a> {
    /// The text from the last value met, which is on `line`.
    rest: &'a str,
    line: usize,
    values: usize,
}

impl<'a> Tree<'a> {
    fn node(&mut self, raw: &'a RawValue, depth: usize) -> Result<Rc<Node>, Problem> {
        let text = raw.get();
        let (passed, rest) = self.rest.split_at(text.as_ptr().addr() - self.rest.as_ptr().addr());
        self.rest = rest;
        self.line += last_line(passed.as_bytes()) - 1;
        let line = self.line;
        let value = match text.as_bytes().first() {
            Some(b'n') => Value::Null,
            Some(b't' | b'f') => Value::Bool(text == "true"),
            // Only half a surrogate pair fails here. Go lets that pass too, and no valid value holds one.
            Some(b'"') => Value::Text(serde_json::from_str(text).unwrap_or_else(|_| text.to_owned())),
            Some(b'[') => Value::List(self.children(text, depth)?),
            Some(b'{') => {
                let children = self.children(text, depth)?;
                let entry = |[key, value]: &[Rc<Node>; 2]| Entry {
                    key: key.text().unwrap_or_default().into(),
                    line: key.line,
                    value: Rc::clone(value),
                    replaces: None,
                };
                Value::Map(children.as_chunks().0.iter().map(entry).collect())
            }
            _ => text.parse().map_or_else(|_| Value::Number(text.to_owned()), Value::Integer),
        };
        Ok(Rc::new(Node::new(line, value)))
    }

    fn children(&mut self, text: &'a str, depth: usize) -> Result<Vec<Rc<Node>>, Problem> {
        if depth == DEPTH {
            return Ok(Vec::new());
        }
        // The text is known to be JSON, so this fails only where the visitor stops early.
        let children = serde_json::Deserializer::from_str(text).deserialize_any(Children(MAX_VALUES - self.values));
        let children = children.map_err(|_| too_many_values(self.line))?;
        self.values += children.len();
        children.into_iter().map(|child| self.node(child, depth + 1)).collect()
    }
}

/// Collects at most so many of an array's items, or of an object's keys and values in turn.
struct Children(usize);

impl<'de> Visitor<'de> for Children {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).take(self.0).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let pairs = std::iter::from_fn(|| entries.next_entry().transpose()).take(self.0 / 2);
        pairs.map(|pair| pair.map(<[_; 2]>::from)).collect::<Result<Vec<_>, _>>().map(Vec::into_flattened)
    }
}
