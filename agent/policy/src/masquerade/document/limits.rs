//! Measures a file before anything is built from it.
//!
//! serde-saphyr's own budget stops an alias bomb only after copying up to the limit, and does not count copied tags.

use std::collections::HashMap;

use serde_saphyr::granit_parser::{self, Event, Parser};

use crate::masquerade::report::Problem;

/// The most values in a file, with aliases expanded: several times what the largest policy needs.
pub const MAX_VALUES: usize = 400_000;
/// Long text counts as several values, so that aliases cannot multiply it for free.
pub const BYTES_PER_VALUE: usize = 64;
pub const MAX_DEPTH: usize = 100;
const MAX_TAG_DIRECTIVES: usize = 100;

pub fn too_many_values() -> String {
    format!("the file expands to more than {MAX_VALUES} values; remove aliases or unused keys")
}

pub fn too_deep() -> String {
    format!("values are nested more than {MAX_DEPTH} deep; flatten them")
}

/// A list or map whose end has not come yet.
struct Open {
    anchor: usize,
    values_before: usize,
    /// None for a list.
    expects_key: Option<bool>,
}

/// Checks the first `documents`, up to any syntax error, which is left for the real parse to report.
pub fn check(text: &str, mut documents: usize) -> Result<(), Problem> {
    if text.matches("%TAG").count() > MAX_TAG_DIRECTIVES {
        return Err(Problem::new(0, format!("there are over {MAX_TAG_DIRECTIVES} %TAG directives; remove them")));
    }
    let options = granit_parser::options! { bom_inside_document_as_content: true, emit_comments: false };
    let (mut values, mut open, mut anchored) = (0, Vec::<Open>::new(), HashMap::new());
    for (event, span) in Parser::new_from_str_with_options(text, options).map_while(Result::ok) {
        let refuse = |message: String| Err(Problem::new(span.start.line(), message));
        let (anchor, tag, length) = match &event {
            Event::Scalar(text, _, anchor, tag) => (*anchor, tag.as_deref(), text.len()),
            Event::SequenceStart(_, anchor, tag) | Event::MappingStart(_, anchor, tag) => (*anchor, tag.as_deref(), 0),
            Event::Alias(_) => (0, None, 0),
            Event::SequenceEnd | Event::MappingEnd => {
                anchored.extend(open.pop().map(|closed| (closed.anchor, values - closed.values_before)));
                continue;
            }
            Event::DocumentEnd if documents == 1 => break,
            _ => {
                documents -= usize::from(event == Event::DocumentEnd);
                continue;
            }
        };
        let expects_key = open.last_mut().and_then(|parent| parent.expects_key.as_mut());
        let is_key = expects_key.is_some_and(|expects| std::mem::replace(expects, !*expects));
        let mut weight = 1 + (length + tag.map_or(0, |tag| tag.handle().len() + tag.suffix().len())) / BYTES_PER_VALUE;
        match event {
            // The parser would copy such a key once for each key around it.
            Event::MappingStart(..) | Event::SequenceStart(..) if is_key => return refuse(bad_key(&event).into()),
            Event::MappingStart(..) => open.push(Open { anchor, values_before: values, expects_key: Some(true) }),
            Event::SequenceStart(..) => open.push(Open { anchor, values_before: values, expects_key: None }),
            Event::Alias(anchor) => weight = anchored.get(&anchor).copied().unwrap_or(1),
            _ => _ = anchored.insert(anchor, weight),
        }
        values += weight;
        if values > MAX_VALUES {
            return refuse(too_many_values());
        } else if open.len() > MAX_DEPTH {
            return refuse(too_deep());
        }
    }
    Ok(())
}

fn bad_key(start: &Event) -> &'static str {
    match start {
        Event::MappingStart(..) => "a key is a map, as in an unfilled {{ template }}; fill it in",
        _ => "a key is a list; name it, or put it after a key and a colon",
    }
}
