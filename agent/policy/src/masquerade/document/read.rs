//! From a file's bytes to its documents, within limits.

use berth_proto::config_files::MAX_FILE_BYTES;
use serde::{Deserialize, de::IgnoredAny};
use serde_saphyr::Error;

use super::{
    errors,
    go::{self, Source},
    limits,
    parser::{self, Written},
    tree::{Value, YamlNode},
};
use crate::masquerade::report::Problem;

pub struct First {
    pub root: YamlNode,
    /// Where text starts that is no part of the first document.
    pub ignored_from: Option<usize>,
}

/// Reads a file's first document, which is all that ip-masq-agent reads.
pub fn first(bytes: &[u8]) -> Result<First, Problem> {
    parser::with_enough_stack(|| read_first(bytes))?
}

fn read_first(bytes: &[u8]) -> Result<First, Problem> {
    let source = decode(bytes)?;
    limits::check(&source.text, 1)?;
    let mut root = None;
    let outcome = serde_saphyr::with_deserializer_from_str_with_options(&source.text, parser::options(), |document| {
        Written::deserialize(document).map(|written| root = Some(written))
    });
    let Some(root) = root else {
        return Err(errors::yaml(&source.text, &outcome.expect_err("only a fault keeps the root from being read")));
    };
    let root = source.root(root)?;
    // Go stops at the end of the first document, so neither a second one nor a fault after it counts.
    match (outcome, &root.value) {
        (Ok(()), _) => Ok(First { root, ignored_from: None }),
        // The fault is what cut the document short, and says more than its remains would.
        (Err(error @ Error::ExternalMessage { .. }), Value::Text(_)) => Err(errors::yaml(&source.text, &error)),
        (Err(error), _) => {
            let ignored_from = next_content(&source.text, errors::yaml(&source.text, &error).line);
            Ok(First { root, ignored_from })
        }
    }
}

/// The first line from `start` on that holds more than a document marker or a comment.
fn next_content(text: &str, start: usize) -> Option<usize> {
    let has_content = |line: &str| {
        let line = line.trim_start_matches("---").trim_start_matches("...").trim_start();
        !line.is_empty() && !line.starts_with('#')
    };
    (1..).zip(text.lines()).find(|(number, line)| *number >= start && has_content(line)).map(|(number, _)| number)
}

/// Reads every document that is not empty, up to the first fault.
pub fn all(bytes: &[u8]) -> (Vec<YamlNode>, Option<Problem>) {
    parser::with_enough_stack(|| read_all(bytes)).unwrap_or_else(|fault| (Vec::new(), Some(fault)))
}

fn read_all(bytes: &[u8]) -> (Vec<YamlNode>, Option<Problem>) {
    let source = match decode(bytes) {
        Ok(source) => source,
        Err(fault) => return (Vec::new(), Some(fault)),
    };
    let read = |text| -> Result<Vec<Written>, Problem> {
        limits::check(text, usize::MAX)?;
        serde_saphyr::from_str_multiple_with_options(text, parser::options()).map_err(|it| errors::yaml(text, &it))
    };
    let (documents, fault) = match read(&source.text) {
        Ok(documents) => (documents, None),
        // The parser then returns no document, so it is given those before the fault again.
        Err(fault) => {
            let lines: usize = source.text.split_inclusive('\n').take(fault.line).map(str::len).sum();
            let end = source.text[..lines].rfind("\n---").unwrap_or(0);
            (read(&source.text[..end]).unwrap_or_default(), Some(fault))
        }
    };
    let mut roots = Vec::new();
    let converted = documents.into_iter().try_for_each(|root| source.root(root).map(|root| roots.push(root)));
    (roots, converted.err().or(fault))
}

fn decode(bytes: &[u8]) -> Result<Source<'_>, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::new(0, format!("the file is over the limit of {} MiB; shorten it", MAX_FILE_BYTES >> 20)));
    }
    // UTF-8, or UTF-16 after a byte order mark.
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    // Go takes a file for JSON if a brace comes first, even before a byte order mark.
    let is_json = text.trim_start().starts_with('{') && encoding_rs::Encoding::for_bom(bytes).is_none();
    if is_json {
        // JSON is parsed as the YAML that it also is, but Go refuses what is only YAML, such as a comment.
        serde_json::from_str::<IgnoredAny>(&text).map_err(|error| errors::json(&error))?;
        return Ok(Source { text: go::json_as_yaml(&text).into(), is_json });
    }
    let text = go::respell(text);
    if is_damaged {
        return Err(errors::damaged(bytes, &text, encoding));
    }
    errors::check_characters(&text)?;
    Ok(Source { text, is_json })
}
