//! Reads JSON or YAML 1.1 into a tree with line numbers, the way Kubernetes' Go libraries do.

mod events;
mod json;
mod scalar;
mod text;
mod yaml;

use std::{fmt, rc::Rc};

use berth_proto::config_files::MAX_FILE_BYTES;

use super::report::{Problem, quote};

/// The most values in a file, with aliases expanded: several times what the largest policy needs.
const MAX_VALUES: usize = 400_000;

pub struct Node {
    pub line: usize,
    pub value: Value,
    /// A `|` block, whose lines are the file's own, starting on the next.
    pub literal: bool,
}

pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    /// Any other number, as written.
    Number(String),
    Text(String),
    List(Vec<Rc<Node>>),
    /// Entries in the order that Go's decoder meets them.
    Map(Vec<Entry>),
}

#[derive(Clone)]
pub struct Entry {
    pub key: Rc<str>,
    pub line: usize,
    pub value: Rc<Node>,
    /// The line of an entry with the same key that this one displaced.
    pub replaces: Option<usize>,
}

impl Node {
    pub fn new(line: usize, value: Value) -> Self {
        Self { line, value, literal: false }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        let Value::Map(entries) = &self.value else { return None };
        entries.iter().rfind(|entry| &*entry.key == key).map(|entry| &*entry.value)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("empty"),
            Self::Bool(value) => write!(f, "the boolean {value}"),
            Self::Integer(value) => write!(f, "the number {value}"),
            Self::Number(text) => write!(f, "the number {text:.32}"),
            Self::Text(text) => write!(f, "the text {}", quote(text)),
            Self::List(_) => f.write_str("a list"),
            Self::Map(_) => f.write_str("a map"),
        }
    }
}

pub struct First {
    pub root: Rc<Node>,
    /// Where text starts that is no part of the first document.
    pub ignored_from: Option<usize>,
}

/// Reads a file's first document, which is all that ip-masq-agent reads.
pub fn first(bytes: &[u8]) -> Result<First, Problem> {
    check_size(bytes)?;
    if let Some(text) = json::detect(bytes) {
        return Ok(First { root: json::read(&text)?, ignored_from: None });
    }
    let text = text::decode(bytes)?;
    let mut documents = yaml::Documents::new(&text)?;
    let root = documents.read()?.unwrap_or_else(|| Rc::new(Node::new(1, Value::Null)));
    Ok(First { root, ignored_from: documents.next_content() })
}

/// Reads every document up to the first fault.
pub fn all(bytes: &[u8]) -> (Vec<Rc<Node>>, Option<Problem>) {
    let mut roots = Vec::new();
    let mut read = || {
        check_size(bytes)?;
        if let Some(text) = json::detect(bytes) {
            roots.push(json::read(&text)?);
            return Ok(());
        }
        let text = text::decode(bytes)?;
        let mut documents = yaml::Documents::new(&text)?;
        while let Some(root) = documents.read()? {
            roots.push(root);
        }
        Ok(())
    };
    let fault = read().err();
    (roots, fault)
}

fn check_size(bytes: &[u8]) -> Result<(), Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::new(0, format!("the file is over the limit of {} MiB; shorten it", MAX_FILE_BYTES >> 20)));
    }
    Ok(())
}

fn too_many_values(line: usize) -> Problem {
    Problem::new(line, format!("the file expands to more than {MAX_VALUES} values; remove aliases or unused keys"))
}
