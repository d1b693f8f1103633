//! Builds trees from YAML events: anchors, merge keys and repeated keys as in Go, within a budget.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use super::{
    Entry, MAX_VALUES, Node, Value,
    events::{Event, Events, SyntaxError},
    scalar, too_many_values,
};
use crate::masquerade::report::{Problem, quote};

const MAX_DEPTH: usize = 100;
/// libyaml compares each `%TAG` directive with all before it.
const MAX_TAG_DIRECTIVES: usize = 100;
/// Long text counts as several values, so that aliases cannot multiply it for free.
const BYTES_PER_VALUE: usize = 64;

#[derive(Clone)]
struct Anchored {
    node: Rc<Node>,
    values: usize,
    height: usize,
}

pub struct Documents<'a> {
    text: &'a str,
    events: Events<'a>,
    /// An anchor has no value yet while its own content is being read.
    anchors: HashMap<String, Option<Anchored>>,
    values: usize,
    /// The greatest depth reached within the node being read.
    deepest: usize,
}

impl<'a> Documents<'a> {
    pub fn new(text: &'a str) -> Result<Self, Problem> {
        if text.matches("%TAG").count() > MAX_TAG_DIRECTIVES {
            return Err(Problem::new(0, format!("there are over {MAX_TAG_DIRECTIVES} %TAG directives; remove them")));
        }
        Ok(Self { text, events: Events::new(text), anchors: HashMap::new(), values: 0, deepest: 0 })
    }

    /// Reads the next document.
    pub fn read(&mut self) -> Result<Option<Rc<Node>>, Problem> {
        self.anchors.clear();
        loop {
            match self.event()? {
                (Event::Boundary, _) => {}
                (Event::StreamEnd, _) => return Ok(None),
                (event, line) => {
                    let root = self.node(event, line, 0)?;
                    // Go reads the document's end and nothing after it.
                    self.event()?;
                    return Ok(Some(root));
                }
            }
        }
    }

    /// The line of whatever follows, valid or not, apart from empty documents.
    pub fn next_content(mut self) -> Option<usize> {
        for _ in 0..MAX_VALUES {
            match self.events.read() {
                Ok((Event::Boundary, _)) => {}
                Ok((Event::Scalar { text, .. }, _)) if text.is_empty() => {}
                Ok((Event::StreamEnd, _)) => break,
                Ok((_, line)) | Err(SyntaxError { line, .. }) => return Some(line),
            }
        }
        None
    }

    fn event(&mut self) -> Result<(Event, usize), Problem> {
        self.events.read().map_err(|error| explain(self.text, &error))
    }

    fn spend(&mut self, values: usize, depth: usize, line: usize) -> Result<(), Problem> {
        self.values += values;
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH {
            return Err(Problem::new(line, format!("values are nested more than {MAX_DEPTH} deep; flatten them")));
        }
        if self.values > MAX_VALUES { Err(too_many_values(line)) } else { Ok(()) }
    }

    fn node(&mut self, mut event: Event, line: usize, depth: usize) -> Result<Rc<Node>, Problem> {
        let anchor = match &mut event {
            Event::Alias(name) => return self.alias(name, line, depth),
            Event::Scalar { anchor, .. } | Event::ListStart { anchor } | Event::MapStart { anchor } => anchor.take(),
            _ => return Err(Problem::new(line, "the YAML ends in the middle of a value; complete it")),
        };
        if let Some(name) = &anchor {
            self.anchors.insert(name.clone(), None);
        }
        let (values_before, deepest_before) = (self.values, std::mem::take(&mut self.deepest));
        self.spend(1, depth, line)?;
        let node = Rc::new(match event {
            Event::Scalar { tag, text, plain, literal, .. } => {
                self.spend((text.len() + tag.as_ref().map_or(0, String::len)) / BYTES_PER_VALUE, depth, line)?;
                let value = scalar::resolve(text, tag.as_deref(), plain).map_err(|cause| Problem::new(line, cause))?;
                Node { line, value, literal }
            }
            Event::ListStart { .. } => Node::new(line, Value::List(self.list(depth + 1)?)),
            _ => Node::new(line, Value::Map(self.map(depth + 1)?)),
        });
        // If the name was used again inside this node, that later use keeps it.
        if let Some(slot @ None) = anchor.and_then(|name| self.anchors.get_mut(&name)) {
            let (values, height) = (self.values - values_before, self.deepest - depth);
            *slot = Some(Anchored { node: Rc::clone(&node), values, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn alias(&mut self, name: &str, line: usize, depth: usize) -> Result<Rc<Node>, Problem> {
        let cause = match self.anchors.get(name).cloned() {
            Some(Some(target)) => return self.spend(target.values, depth + target.height, line).map(|()| target.node),
            Some(None) => "is inside its own anchor and expands without end; remove it",
            None => "has no anchor before it; define one with \"&\", or quote the text",
        };
        Err(Problem::new(line, format!("the alias {} {cause}", quote(name))))
    }

    fn list(&mut self, depth: usize) -> Result<Vec<Rc<Node>>, Problem> {
        let mut items = Vec::new();
        loop {
            match self.event()? {
                (Event::CollectionEnd, _) => return Ok(items),
                (event, line) => items.push(self.node(event, line, depth)?),
            }
        }
    }

    /// The last of equal keys wins, even if it comes from a merge. Go then sorts the keys on the way to JSON.
    fn map(&mut self, depth: usize) -> Result<Vec<Entry>, Problem> {
        let mut entries = BTreeMap::new();
        let mut written = HashMap::new();
        loop {
            let (event, line) = self.event()?;
            let is_merge = match &event {
                Event::CollectionEnd => return Ok(entries.into_values().collect()),
                Event::Scalar { text, plain, tag, .. } => {
                    text == "<<" && (*plain || tag.as_deref() == Some("tag:yaml.org,2002:merge"))
                }
                _ => false,
            };
            let key = self.node(event, line, depth)?;
            let (event, value_line) = self.event()?;
            let value = self.node(event, value_line, depth)?;
            if is_merge {
                entries.extend(merged(&value, line)?.into_iter().map(|entry| (Rc::clone(&entry.key), entry.clone())));
            } else {
                let key = key_text(&key.value, line)?;
                let replaces = written.insert(Rc::clone(&key), line);
                entries.insert(Rc::clone(&key), Entry { key, line, value, replaces });
            }
        }
    }
}

/// The entries that `<<` brings in, weakest first.
fn merged(value: &Rc<Node>, line: usize) -> Result<Vec<&Entry>, Problem> {
    let sources = match &value.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(value),
    };
    let mut merged = Vec::new();
    for source in sources.iter().rev() {
        let Value::Map(entries) = &source.value else {
            return Err(Problem::new(
                line,
                format!("\"<<\" is given {}; give it a map or a list of maps", source.value),
            ));
        };
        merged.extend(entries);
    }
    Ok(merged)
}

fn key_text(key: &Value, line: usize) -> Result<Rc<str>, Problem> {
    match key {
        Value::Text(text) | Value::Number(text) => Ok(text.as_str().into()),
        Value::Bool(value) => Ok(value.to_string().into()),
        Value::Integer(value) => Ok(value.to_string().into()),
        Value::Map(_) => Err(Problem::new(line, "a key is a map, as in an unfilled {{ template }}; fill it in")),
        Value::Null | Value::List(_) => {
            Err(Problem::new(line, format!("a key is {key}; name it, or quote a value that starts with a colon")))
        }
    }
}

/// Words a syntax error, looking on its lines for the usual invisible causes.
fn explain(text: &str, error: &SyntaxError) -> Problem {
    let began = error.context.as_ref().map_or(error.line, |(_, line)| *line);
    let lines = || [error.line, began, began - 1].into_iter().filter_map(|n| text.lines().nth(n.checked_sub(1)?));
    let cure = if lines().any(|line| line.trim_start_matches([' ', '-']).starts_with('\t')) {
        "indent with spaces, not tabs"
    } else if lines().any(|line| line.contains('\u{a0}')) {
        "replace the no-break spaces with plain ones"
    } else if lines().any(|line| line.trim_start().starts_with("```")) {
        "remove the Markdown fence"
    } else if lines().any(|line| line.trim_start().starts_with("//")) {
        "remove the // comment"
    } else if error.problem.contains("node content") && lines().any(|line| line.contains("::")) {
        "quote an IPv6 range that starts with a colon"
    } else {
        "check the indentation, colons and quotes there"
    };
    let context =
        error.context.as_ref().filter(|_| began != error.line).map(|(what, _)| format!(" {what} from line {began}"));
    Problem::new(error.line, format!("bad YAML: {}{}; {cure}", error.problem, context.unwrap_or_default()))
}
