//! Decodes a YAML file's bytes: UTF-8, or UTF-16 after a byte order mark.

use std::borrow::Cow;

use crate::masquerade::report::Problem;

const CURE: &str = "save the file as UTF-8";

pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Problem> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?.into(),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?.into(),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Cow::from(str::from_utf8(rest).map_err(|error| {
            let (before, after) = rest.split_at(error.valid_up_to());
            Problem::new(last_line(before), format!("the byte {:#04x} is not UTF-8; {CURE}", after[0]))
        })?),
    };
    let forbidden = |c: char| (c.is_control() && !"\t\n\r\u{85}".contains(c)) || matches!(c, '\u{fffe}' | '\u{ffff}');
    let Some((at, c)) = text.char_indices().find(|&(_, c)| forbidden(c)) else { return Ok(keep_inner_marks(text)) };
    let message = match c {
        '\0' => format!("there is a NUL character, as in UTF-32 or in UTF-16 with no byte order mark; {CURE}"),
        _ => format!("YAML forbids the control character U+{:04X}; remove it", u32::from(c)),
    };
    Err(Problem::new(last_line(&text.as_bytes()[..at]), message))
}

/// Joining files leaves a byte order mark at the start of a line. Go makes it part of the key, while libyaml would
/// take it for indentation, so it gives way to a character that both treat as text.
fn keep_inner_marks(text: Cow<'_, str>) -> Cow<'_, str> {
    if text.contains("\n\u{feff}") { text.replace("\n\u{feff}", "\n\u{fffd}").into() } else { text }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Problem> {
    let (pairs, odd) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    let whole = char::decode_utf16(pairs.iter().copied().map(unit)).all(|c| c.map(|c| text.push(c)).is_ok());
    if whole && odd.is_empty() {
        return Ok(text);
    }
    Err(Problem::new(last_line(text.as_bytes()), format!("the UTF-16 text is damaged; {CURE}")))
}

/// The number of the line on which `bytes` ends.
pub fn last_line(bytes: &[u8]) -> usize {
    let ends_line = |(at, &byte): (usize, &u8)| byte == b'\n' || (byte == b'\r' && bytes.get(at + 1) != Some(&b'\n'));
    1 + bytes.iter().enumerate().filter(|&pair| ends_line(pair)).count()
}
