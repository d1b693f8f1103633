//! Input at and past each stated limit.

use std::fmt::Write;

use berth_proto::config_files::MAX_FILE_BYTES;

use super::*;
use crate::masquerade::MAX_RANGES;

fn list(key: &str, first_octet: u8, count: usize) -> String {
    (0..count).fold(format!("{key}:\n"), |mut text, n| {
        writeln!(text, "- {}.{}.{}.0/25", usize::from(first_octet) + (n >> 16), (n >> 8) & 255, n & 255).unwrap();
        text
    })
}

#[test]
fn the_most_ranges_load_and_one_more_is_refused() {
    let full = list("nonMasqueradeCIDRs", 10, MAX_RANGES);
    assert_eq!(read(&full).unwrap().policy.exempt_ranges().len(), MAX_RANGES + 2);
    assert_refused(full + &list("masqueradeCIDRs", 20, 1), &["65537 ranges", "65536"]);
    assert_refused(list("nonMasqueradeCIDRs", 10, MAX_RANGES + 1) + "cidrLimit: 99999", &["65537 items"]);
}

#[test]
fn a_file_over_the_size_limit_is_refused() {
    let mut text = format!("{{}}{}", " ".repeat(MAX_FILE_BYTES - 2));
    assert_eq!(exempt(&text), PRIVATE);
    text.push(' ');
    assert_refused(text, &["8 MiB"]);
}

#[test]
fn yaml_that_expands_without_bound_is_refused() {
    let levels = |body: fn(String) -> String| {
        let level = |n: usize| format!("a{n}: &a{n} {}\n", body(format!("*a{},", n - 1).repeat(9)));
        format!("a0: &a0 {{k: v}}\n{}", (1..30).map(level).collect::<String>())
    };
    assert_refused(levels(|aliases| format!("[{aliases}]")), &["expands to more than"]);
    assert_refused(levels(|aliases| format!("{{<<: [{aliases}]}}")), &["expands to more than"]);
    assert_refused(format!("a: &a {}\nb: [{}]", "x".repeat(64_000), "*a,".repeat(1000)), &["expands to more than"]);
    assert_refused(format!("a: &a !{} v\nb: [{}]", "x".repeat(64_000), "*a,".repeat(1000)), &["expands to more than"]);
    assert_refused("a: &a [*a]", &["without end"]);
    assert_refused("%TAG !a! b\n".repeat(101), &["%TAG"]);
}

#[test]
fn deep_nesting_does_not_exhaust_the_stack() {
    let chain: String = (1..200).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    for text in ["[".repeat(100_000), "- ".repeat(100_000), format!("a0: &a0 x\n{chain}")] {
        assert_refused(text, &["nested more than 100 deep"]);
    }
    assert_eq!(exempt(format!("{{\"a\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000))), PRIVATE);
    assert_refused(format!("{{\"a\":[{}0]}}", "0,".repeat(400_000)), &["more than 400000 values"]);
}

#[test]
fn messages_stay_short_however_much_is_wrong() {
    let items = format!("- \"{}\"\n", "\\n\u{1f980}".repeat(100)).repeat(500);
    let error = read(format!("nonMasqueradeCIDRs:\n{items}")).unwrap_err().to_string();
    assert!(error.len() < 2000 && error.ends_with("and 490 more errors") && !error.contains('\n'), "{error}");
    let keys: String = (0..500).map(|n| format!("key{n}: 1\n")).collect();
    assert_eq!(read(keys).unwrap().warnings.len(), 21);
}
