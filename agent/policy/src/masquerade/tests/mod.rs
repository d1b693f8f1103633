mod files;
mod limits;
mod properties;
mod values;

use super::{ConfigError, Options, Parsed, parse};

const DUAL_STACK: Options = Options { all_reserved: false, ipv6: true };
const PRIVATE: &str = "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16";

fn read(bytes: impl AsRef<[u8]>) -> Result<Parsed, ConfigError> {
    parse(&[("config".to_owned(), bytes.as_ref().to_vec())], &DUAL_STACK)
}

fn words<T: ToString>(items: &[T]) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn exempt(bytes: impl AsRef<[u8]>) -> String {
    words(&read(bytes).unwrap().policy.non_masquerade)
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, parts: &[&str]) {
    assert_mentions(&read(bytes).unwrap_err().to_string(), parts);
}

#[track_caller]
fn assert_warns(text: &str, parts: &[&str]) {
    assert_mentions(&read(text).unwrap().warnings.join("\n"), parts);
}
