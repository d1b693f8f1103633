//! Text for a terminal: tables, colour, and users' text made harmless.

use std::{io::IsTerminal, sync::LazyLock};

use anstyle::{AnsiColor, Style};
use berth_proto::findings::Severity;

const GAP: &str = "  ";
const STILL_LEGIBLE: usize = 20;

/// See <https://no-color.org>.
static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    !cfg!(test) && std::io::stdout().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Good,
    Warning,
    Bad,
    Faint,
    Strong,
}

impl Tone {
    pub fn of(severity: Option<Severity>) -> Self {
        match severity {
            Some(Severity::Fault) => Self::Bad,
            Some(Severity::Warning) => Self::Warning,
            None => Self::Good,
        }
    }

    /// One harmless line, coloured if standard output is a terminal.
    pub fn paint(self, text: &str) -> String {
        let style = match self {
            _ if !*HAS_COLOUR || text.is_empty() => Style::new(),
            Self::Plain => Style::new(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
            Self::Faint => Style::new().dimmed(),
            Self::Strong => Style::new().bold(),
        };
        format!("{style}{}{style:#}", harmless(text))
    }

    pub fn cell(self, text: impl Into<String>) -> Cell {
        Cell { text: text.into(), tone: self }
    }
}

/// A string converts to a plain cell, and [`Tone::cell`] makes a coloured one.
#[derive(Clone, Debug)]
pub struct Cell {
    text: String,
    tone: Tone,
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Tone::Plain.cell(text)
    }
}

impl Cell {
    fn width(&self) -> usize {
        self.text.chars().count()
    }
}

/// Puts a space for each character that would steer a terminal, break the line or reorder it.
pub fn harmless(text: &str) -> String {
    text.replace(|it: char| it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'), " ")
}

/// Cuts from the middle, as a pod's name ends with what tells it from its siblings, and a message with its cure.
pub fn shorten(text: &str, width: usize) -> String {
    let length = text.chars().count();
    if length <= width {
        return text.into();
    }
    let (head, tail) = (width - width / 3, width / 3);
    text.chars().take(head.saturating_sub(1)).chain(['…']).chain(text.chars().skip(length - tail)).take(width).collect()
}

/// Aligned lines, each with its newline. None without rows.
pub fn table<const N: usize, C: Into<Cell>>(header: [&str; N], rows: impl Iterator<Item = [C; N]>) -> Option<String> {
    table_within(usize::MAX, 0, header, rows)
}

/// A [`table`] no wider than `width`. The column `first_to_give` is cut first, and then whichever is widest.
pub fn table_within<const N: usize, C: Into<Cell>>(
    width: usize,
    first_to_give: usize,
    header: [&str; N],
    rows: impl Iterator<Item = [C; N]>,
) -> Option<String> {
    let rows: Vec<[Cell; N]> =
        [header.map(|it| Tone::Strong.cell(it))].into_iter().chain(rows.map(|row| row.map(Into::into))).collect();
    let mut widths: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    for _ in width..widths.iter().sum::<usize>() + GAP.len() * (N - 1) {
        let widest = (0..N).max_by_key(|at| widths[*at])?;
        let giver = if widths[first_to_give] > STILL_LEGIBLE { first_to_give } else { widest };
        widths[giver] = widths[giver].saturating_sub(1);
    }
    let line = |row: &[Cell; N]| {
        let pad = |(cell, width): (&Cell, usize)| {
            cell.tone.paint(&shorten(&cell.text, width)) + &" ".repeat(width.saturating_sub(cell.width()))
        };
        format!("{}\n", row.iter().zip(widths).map(pad).collect::<Vec<_>>().join(GAP).trim_end())
    };
    (rows.len() > 1).then(|| rows.iter().map(line).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cells_cannot_steer_the_terminal() {
        let rows = [["é\x1b[2J\n\u{202e}", "1"], ["b", ""]];
        assert_eq!(table(["POD", "N"], rows.into_iter()).unwrap(), "POD      N\né [2J    1\nb\n");
        assert_eq!(table(["POD"], std::iter::empty::<[String; 1]>()), None);
    }
}
