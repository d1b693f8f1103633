//! The names of Kubernetes objects.

use crate::{clip, digest, hex};

const MAX_NAME: usize = 253;

/// Names go into the paths of requests, so they must be DNS subdomains.
pub fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        is_plain && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    name.len() <= MAX_NAME && name.split('.').all(is_label)
}

/// Looser than [`is_name`], for a name that a person typed: whether it is safe in a selector or an argument.
pub fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(|it| it.is_ascii_alphanumeric() || b".-".contains(&it))
}

/// Shortens a name that is too long for an object, keeping it distinct.
pub fn fit(name: String) -> String {
    if name.len() <= MAX_NAME {
        return name;
    }
    format!("{}-{}", clip(&name, MAX_NAME - 17).trim_end_matches(['.', '-']), hex(&digest::<8>(&[name.as_bytes()])))
}
