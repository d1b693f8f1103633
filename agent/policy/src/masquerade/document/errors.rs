//! Words the reasons why a file cannot be parsed, each with its line and a remedy.

use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter, budget::BudgetBreach};

use super::limits::{too_deep, too_many_values};
use crate::masquerade::report::{Problem, quote};

const SAVE_AS_UTF8: &str = "save the file as UTF-8";

/// The line of the first character that `is_bad`, and that character.
fn find(text: &str, is_bad: impl Fn(char) -> bool) -> Option<(usize, char)> {
    (1..).zip(text.lines()).find_map(|(number, line)| Some((number, line.chars().find(|c| is_bad(*c))?)))
}

pub fn damaged(bytes: &[u8], text: &str, encoding: &encoding_rs::Encoding) -> Problem {
    let line = find(text, |c| c == char::REPLACEMENT_CHARACTER).map_or(0, |(line, _)| line);
    match bytes.utf8_chunks().find_map(|chunk| chunk.invalid().first()).filter(|_| encoding == encoding_rs::UTF_8) {
        Some(byte) => Problem::new(line, format!("the byte {byte:#04x} is not UTF-8; {SAVE_AS_UTF8}")),
        None => Problem::new(line, format!("the UTF-16 text is damaged; {SAVE_AS_UTF8}")),
    }
}

/// Names an invisible character, which the parser's own message would not.
pub fn check_characters(text: &str) -> Result<(), Problem> {
    let Some((line, c)) = find(text, |c| (c.is_control() && c != '\t') || matches!(c, '\u{fffe}' | '\u{ffff}')) else {
        return Ok(());
    };
    let message = match c {
        '\0' => format!("there is a NUL character, as in UTF-32 or in UTF-16 with no byte order mark; {SAVE_AS_UTF8}"),
        _ => format!("YAML forbids the control character U+{:04X}; remove it", u32::from(c)),
    };
    Err(Problem::new(line, message))
}

pub fn json(error: &serde_json::Error) -> Problem {
    let (text, column) = (error.to_string(), error.column());
    let cause = text.split(" at line ").next().unwrap_or_default();
    let remedy = "correct it, with double quotes and no comments or trailing commas, or write YAML without braces";
    Problem::new(error.line(), format!("a file that starts with \"{{\" is JSON: {cause} at column {column}; {remedy}"))
}

pub fn yaml(text: &str, error: &Error) -> Problem {
    let (line, column) = error.location().map_or((0, 0), |at| (at.line() as usize, at.column() as usize));
    let mut cause = error;
    while let Error::AliasError { error, .. } = cause {
        cause = error;
    }
    let alias = || {
        let rest = text.lines().nth(line.saturating_sub(1)).unwrap_or_default().chars().skip(column);
        quote(&rest.take_while(|c| !" \t,[]{}".contains(*c)).collect::<String>())
    };
    let message = match cause {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep(),
        Error::ExternalMessage { msg, .. } if msg.contains("recursion limit") => too_deep(),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => too_many_values(),
        Error::UnknownAnchor { .. } => {
            format!("the alias {} has no anchor before it; define one with \"&\", or quote the text", alias())
        }
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            format!("the alias {} is inside its own anchor and expands without end; remove it", alias())
        }
        Error::InvalidScalar { ty, .. } => format!("a value does not fit its tag ({ty}); remove the tag"),
        _ => {
            let cause = UserMessageFormatter.format_message(cause).replace(char::is_control, " ");
            format!("bad YAML: {cause:.200}; {}", remedy(text, line))
        }
    };
    Problem::new(line, message)
}

/// Looks for the usual invisible causes of a syntax error, on its line and the two before.
fn remedy(text: &str, line: usize) -> &'static str {
    let any = |test: fn(&str) -> bool| text.lines().take(line).skip(line.saturating_sub(3)).any(test);
    if any(|line| line.trim_start_matches([' ', '-']).starts_with('\t')) {
        "indent with spaces, not tabs"
    } else if any(|line| line.contains('\u{a0}')) {
        "replace the no-break spaces with plain ones"
    } else if any(|line| line.trim_start().starts_with("```")) {
        "remove the Markdown fence"
    } else if any(|line| line.trim_start().starts_with("//")) {
        "remove the // comment"
    } else {
        "check the indentation, colons and quotes there"
    }
}
