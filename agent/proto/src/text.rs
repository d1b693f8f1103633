//! Small helpers for messages and derived names.

/// Cuts `text` to at most `limit` bytes, so that input cannot bloat a message.
pub fn clip(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// The first `N` bytes of the SHA-256 of `parts`. Names derive from it, so it must never change.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    use sha2::Digest;
    let mut hasher = sha2::Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    let sum = hasher.finalize();
    std::array::from_fn(|index| sum[index])
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Items separated by commas.
pub fn list(items: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
