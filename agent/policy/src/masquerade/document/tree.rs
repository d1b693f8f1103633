//! A document's values, each with its line.

use std::fmt;

use crate::masquerade::report::quote;

pub struct YamlNode {
    pub line: usize,
    pub value: Value,
    /// A `|` block, whose lines are the file's own, starting on the next.
    pub literal: bool,
}

pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    List(Vec<YamlNode>),
    /// Entries in the order that Go's decoder meets them.
    Map(Vec<Entry>),
}

pub struct Entry {
    pub key: String,
    pub line: usize,
    pub value: YamlNode,
    /// The line of an entry with the same key that this one displaced.
    pub replaces: Option<usize>,
}

impl YamlNode {
    pub fn new(line: usize, value: Value) -> Self {
        Self { line, value, literal: false }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&YamlNode> {
        let Value::Map(entries) = &self.value else { return None };
        entries.iter().rfind(|entry| entry.key == key).map(|entry| &entry.value)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("empty"),
            Self::Bool(value) => write!(f, "the boolean {value}"),
            Self::Integer(value) => write!(f, "the number {value}"),
            Self::Float(value) => write!(f, "the number {value:?}"),
            Self::Text(text) => write!(f, "the text {}", quote(text)),
            Self::List(_) => f.write_str("a list"),
            Self::Map(_) => f.write_str("a map"),
        }
    }
}
