//! Errors and warnings about a config. They end up in conditions and Events, so their size is bounded.

use std::fmt::{self, Write};

const MAX_ERRORS: usize = 10;
const MAX_WARNINGS: usize = 20;
const MAX_QUOTED_CHARS: usize = 50;
const MAX_NAME_CHARS: usize = 120;

/// Why a config was refused: one line that names the file, line, cause and remedy of each bad value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// Something to say about one line, counted from 1, or about the whole file if `line` is 0.
#[derive(Debug, PartialEq)]
pub(super) struct Problem {
    pub line: usize,
    pub message: String,
}

impl Problem {
    pub fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }

    pub fn in_file(&self, file: &str) -> ConfigError {
        ConfigError(locate(file, self.line, &self.message))
    }
}

/// Collects what is wrong with a set of files.
#[derive(Default)]
pub(super) struct Report {
    file: String,
    files: usize,
    errors: Capped<MAX_ERRORS>,
    warnings: Capped<MAX_WARNINGS>,
}

impl Report {
    /// Names the file that the next messages are about.
    pub fn enter(&mut self, file: &str) {
        file.clone_into(&mut self.file);
        self.files += 1;
    }

    pub fn error(&mut self, line: usize, message: impl fmt::Display) {
        self.errors.push((self.files, line), || locate(&self.file, line, &message));
    }

    pub fn warn(&mut self, line: usize, message: impl fmt::Display) {
        self.warnings.push((self.files, line), || locate(&self.file, line, &message));
    }

    /// The warnings, unless there was an error.
    pub fn finish(self) -> Result<Vec<String>, ConfigError> {
        if self.errors.kept.is_empty() {
            Ok(self.warnings.finish("warnings"))
        } else {
            Err(ConfigError(self.errors.finish("errors").join(" | ")))
        }
    }
}

#[derive(Default)]
struct Capped<const MAX: usize> {
    /// Messages by the number of their file and their line.
    kept: Vec<((usize, usize), String)>,
    dropped: usize,
}

impl<const MAX: usize> Capped<MAX> {
    fn push(&mut self, place: (usize, usize), message: impl FnOnce() -> String) {
        if self.kept.len() < MAX {
            self.kept.push((place, message()));
        } else {
            self.dropped += 1;
        }
    }

    fn finish(mut self, noun: &str) -> Vec<String> {
        self.kept.sort();
        let rest = (self.dropped > 0).then(|| format!("and {} more {noun}", self.dropped));
        self.kept.into_iter().map(|(_, message)| message).chain(rest).collect()
    }
}

fn locate(file: &str, line: usize, message: &dyn fmt::Display) -> String {
    // The end of a long path says more than its start.
    let skipped = file.chars().count().saturating_sub(MAX_NAME_CHARS);
    let file: String = file.chars().skip(skipped).map(|c| if c.is_control() { '?' } else { c }).collect();
    match line {
        0 => format!("{file}: {message}"),
        _ => format!("{file}, line {line}: {message}"),
    }
}

/// Quotes the start of a user's text, spelling out all but plain ASCII so that look-alike characters show.
pub(super) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        if quoted.len() > MAX_QUOTED_CHARS {
            quoted.push_str("...");
            break;
        }
        let _ = if c == '\'' { quoted.write_char(c) } else { write!(quoted, "{}", c.escape_default()) };
    }
    quoted + "\""
}
