//! How a masqueraded connection gets its source port.

use std::str::FromStr;

use super::report::quote;

/// Each range costs a rule that new connections may have to pass.
const MAX_PORT_RANGES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Translation {
    /// Pick every source port at random, even where the sender's own is free.
    pub random_fully: bool,
    pub to_ports: PortRanges,
}

/// Inclusive ranges of source ports, written `1024-29999,32768`. None means any port.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortRanges(pub Vec<(u16, u16)>);

impl FromStr for PortRanges {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Ok(Self::default());
        }
        if text.split(',').count() > MAX_PORT_RANGES {
            return Err(format!("there are more than {MAX_PORT_RANGES} port ranges; merge some"));
        }
        text.split(',').map(port_range).collect::<Result<_, _>>().map(Self)
    }
}

fn port_range(text: &str) -> Result<(u16, u16), String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok((first, last)),
        (Ok(first), Ok(last)) => Err(format!("the range {first}-{last} runs backwards; write {last}-{first}")),
        _ => Err(format!("{} is not a port or a range of ports up to 65535; write it like 1024-29999", quote(text))),
    }
}
