//! Whole files: syntax, encodings, merging and manifests.

use super::*;
use crate::masquerade::{Policy, files_in_manifest};

const ONE: &str = "10.20.0.0/16";
const CLEAN: &str = "nonMasqueradeCIDRs:\n  - 10.20.0.0/16\nmasqLinkLocal: true\n";

fn merge(texts: &[&str]) -> Result<Parsed, ConfigError> {
    let files: Vec<_> = texts.iter().enumerate().map(|(n, text)| (format!("ip-masq-{n}"), Vec::from(*text))).collect();
    parse(&files, &DUAL_STACK)
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn no_file_and_a_file_that_says_nothing_give_the_defaults() {
    let defaults = Parsed { policy: Policy::default(), warnings: Vec::new() };
    assert_eq!(words(&defaults.policy.non_masquerade), PRIVATE);
    assert_eq!(merge(&[]).unwrap(), defaults);
    for text in ["", "\n\n", "# later\n", "---\n", "null", "~", "{}", "cidrLimit:\nmasqLinkLocal:\n"] {
        assert_eq!(read(text).unwrap(), defaults, "{text:?}");
    }
}

#[test]
fn reserved_ranges_join_only_the_default_list() {
    let options = Options { all_reserved: true, ipv6: false };
    let count = |text: &str| parse(&[(String::new(), text.into())], &options).unwrap().policy.non_masquerade.len();
    assert_eq!((count(""), count(CLEAN)), (11, 1));
}

#[test]
fn every_spelling_of_a_file_gives_the_same_policy() {
    let json = r#"{"nonMasqueradeCIDRs":["10.20.0.0\/16"],"masqLinkLocal":true}"#;
    let spellings: Vec<Vec<u8>> = vec![
        CLEAN.replace('\n', "\r\n").into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace('\n', " \t# note\n").into(),
        CLEAN.trim_end().into(),
        CLEAN.to_uppercase().into(),
        CLEAN.replace('s', "\u{17f}").replace('k', "\u{212a}").into(),
        format!("\u{feff}{CLEAN}").into(),
        format!("%YAML 1.1\n---\n{CLEAN}...\n---\n").into(),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_be_bytes),
        utf16(&format!("\u{feff}{json}"), u16::to_le_bytes),
        format!("\n\t{json}\n").into(),
        "nonMasqueradeCIDRs: [\n10.20.0.0/16,\n]\nmasqLinkLocal: On\n".into(),
        "'nonMasqueradeCIDRs':\n- >-\n  10.20.0.0/16\n? masqLinkLocal\n: !!bool 'y'\n".into(),
        "nonMasqueradeCIDRs: [# ours\n\t'10.20.0.0/16'# the office\n]# end\nmasqLinkLocal: true\n".into(),
        CLEAN.replace('\n', "\u{85}").into(),
        json.replace(':', "\t:\t").replace(',', ",\r\n\t").into(),
        "nonMasqueradeCIDRs: [!!binary MTAuMjAuMC4wLzE2]\nmasqLinkLocal: YES\n".into(),
        "# flow YAML, since no brace comes first\n{nonMasqueradeCIDRs: [10.20.0.0/16], masqLinkLocal: y}".into(),
    ];
    for bytes in spellings {
        assert_eq!(read(&bytes), read(CLEAN), "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_damaged_file_is_refused_with_its_line_and_cure() {
    assert_refused("nonMasqueradeCIDRs:\n\t- 10.20.0.0/16\n", &["config, line 2", "not tabs"]);
    assert_refused("a: 1\nnonMasqueradeCIDRs:\n\u{a0}\u{a0}- 10.20.0.0/16\nb: 2\n", &["line 3", "no-break"]);
    assert_refused("nonMasqueradeCIDRs:\n  -10.20.0.0/16\n", &["line 2", "not a list"]);
    assert_refused("# ours\n\tnonMasqueradeCIDRs:\n- 10.20.0.0/16\n", &["line 2", "not tabs"]);
    assert_refused("nonMasqueradeCIDRs:\n- !10.20.0.0/16\n", &["line 2", "not a CIDR"]);
    assert_refused("nonMasqueradeCIDRs: [::/0]\n", &["line 1", "quote"]);
    assert_refused("resyncInterval: {{ .Values.resync }}\n", &["line 1", "template"]);
    assert_refused(format!("```yaml\n{CLEAN}```\n"), &["line 1", "Markdown fence"]);
    assert_refused("// ours\n{\"cidrLimit\": 9}", &["// comment"]);
    assert_refused("- 10.20.0.0/16\n", &["holds a list", "nonMasqueradeCIDRs:"]);
    assert_refused(b"a: 1\n# caf\xe9\n", &["line 2", "0xe9", "UTF-8"]);
    assert_refused("a: 1\r\nb: 2\r\n\u{1a}", &["line 3", "U+001A"]);
    assert_refused(utf16(CLEAN, u16::to_le_bytes), &["UTF-16"]);
    assert_refused(b"\xff\xfea\x00\x00\xd8", &["UTF-16 text is damaged"]);
    assert_refused("{\n\"masqLinkLocal\": true,\n}", &["line 3", "JSON", "trailing commas"]);
    assert_refused("{masqLinkLocal: true}", &["line 1", "is JSON"]);
    assert_refused("{\n\"nonMasqueradeCIDRs\": [\n\"10.20.0.0/16\",\n\"ten\"]}", &["line 4", "\"ten\""]);
}

#[test]
fn json_strings_may_hold_what_go_lets_pass() {
    assert_eq!(exempt(b"{\"a\":\"\xe9\\ud800\",\"\\udc00\":1e999,\"nonMasqueradeCIDRs\":[\"10.20.0.0/16\"]}"), ONE);
}

#[test]
fn an_unknown_key_may_hold_any_of_yamls_types() {
    for value in ["!!binary /w==", "!!timestamp 2001-01-01", "!!set {a, b}", "!own [1]", ".nan", "1e999"] {
        assert_eq!(exempt(format!("other: {value}\n{CLEAN}")), ONE, "{value}");
    }
}

#[test]
fn only_the_first_document_counts_and_the_rest_is_pointed_out() {
    let two = format!("{CLEAN}---\nnonMasqueradeCIDRs: [broken\n");
    assert_eq!(exempt(&two), ONE);
    assert_warns(&two, &["line 5", "first YAML document"]);
    let outdented = "  nonMasqueradeCIDRs: []\nmasqLinkLocal: true\n";
    assert!(!read(outdented).unwrap().policy.masq_link_local);
    assert_warns(outdented, &["line 2", "indent all keys alike"]);
}

#[test]
fn anchors_and_merge_keys_follow_go() {
    let anchors = "a: &a {nonMasqueradeCIDRs: [10.1.0.0/16]}\nb: &b {nonMasqueradeCIDRs: [10.2.0.0/16]}\n";
    let own = "nonMasqueradeCIDRs: [10.3.0.0/16]\n";
    assert_eq!(exempt("x: &x [10.20.0.0/16]\nnonMasqueradeCIDRs: *x\n"), ONE);
    assert_eq!(exempt(format!("{anchors}<<: [*a, *b]\n")), "10.1.0.0/16");
    assert_eq!(exempt(format!("{anchors}<<: *a\n{own}")), "10.3.0.0/16");
    assert_eq!(exempt(format!("{anchors}{own}<<: *b\n")), "10.2.0.0/16", "a later merge wins, unlike in the standard");
    assert_eq!(exempt(format!("{anchors}'<<': *a\n")), PRIVATE);
    assert_refused("<<: 3\n", &["give it a map"]);
    assert_refused("a: *nowhere\n", &["\"nowhere\" has no anchor"]);
}

#[test]
fn of_repeated_keys_the_one_that_go_reads_last_wins() {
    let repeated = "nonMasqueradeCIDRs: 7\nnonMasqueradeCIDRs: [10.20.0.0/16]\n";
    assert_eq!(exempt(repeated), ONE);
    assert_warns(repeated, &["line 2", "also set on line 1"]);
    assert_eq!(exempt("nonmasqueradecidrs: [10.20.0.0/16]\nNONMASQUERADECIDRS: [10.1.0.0/16]\n"), ONE);
    assert_eq!(exempt(r#"{"nonmasqueradecidrs": ["bad"], "NONMASQUERADECIDRS": ["10.20.0.0/16"]}"#), ONE);
    assert!(read(r#"{"masqLinkLocal": true, "masqLinkLocal": null}"#).unwrap().policy.masq_link_local);
}

#[test]
fn unknown_keys_warn_and_suggest() {
    assert_warns("non_masquerade_cidrs: []", &["line 1", "did you mean nonMasqueradeCIDRs?"]);
    assert_warns("masqLinkLocalV6: true", &["did you mean masqLinkLocalIPv6?"]);
    assert_warns("config: |\n  cidrLimit: 9\n", &["move cidrLimit"]);
    assert_warns("cidrLimit: 9\n\u{feff}masqLinkLocal: true", &["line 2", "did you mean masqLinkLocal?"]);
    assert_warns("colour: red", &["\"colour\"", "the keys are"]);
}

#[test]
fn several_files_join_their_lists_and_switches() {
    let second = "nonMasqueradeCIDRs: [fd00::/8, 10.20.0.0/16]\nmasqLinkLocal: false\nresyncInterval: 5m\n";
    let policy = merge(&[CLEAN, second, "resyncInterval: 2m\nmasqueradeCIDRs: [10.20.1.0/24]"]).unwrap().policy;
    assert_eq!(words(&policy.non_masquerade), "10.20.0.0/16 fd00::/8");
    assert_eq!(words(&policy.masquerade), "10.20.1.0/24");
    assert!(policy.masq_link_local);
    assert_eq!(policy.resync_interval.as_secs(), 120);

    let listless = merge(&["", "masqLinkLocal: true"]).unwrap();
    assert!(listless.policy.non_masquerade.is_empty());
    assert_mentions(&listless.warnings[0], &["none of the merged files"]);
}

#[test]
fn one_bad_file_refuses_all_and_each_is_named() {
    let error = merge(&["cidrLimit: x", CLEAN, "\nmasqLinkLocal: 1"]).unwrap_err().to_string();
    assert_mentions(&error, &["ip-masq-0, line 1", "ip-masq-2, line 2"]);
}

fn config_map(name: &str, data: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n  {data}\n")
}

fn read_manifest(text: &str) -> Result<Parsed, ConfigError> {
    parse(&files_in_manifest("map.yaml", text.as_bytes())?.expect("a manifest"), &DUAL_STACK)
}

#[test]
fn a_manifest_is_unwrapped_on_request_and_refused_as_a_config() {
    let ours = config_map("ip-masq-agent", "config: |\n    nonMasqueradeCIDRs: [10.20.0.0/16]");
    let bundle = format!("{}---\n{ours}---\napiVersion: apps/v1\nkind: DaemonSet\n", config_map("other", "config: x"));
    let list = r#"{"apiVersion":"v1","kind":"List","items":[{"kind":"ConfigMap","data":{"config":"nonMasqueradeCIDRs: [10.20.0.0/16]"}}]}"#;
    for text in [&ours, &bundle, list] {
        assert_eq!(words(&read_manifest(text).unwrap().policy.non_masquerade), ONE);
    }
    assert_eq!(files_in_manifest("config", CLEAN.as_bytes()), Ok(None));
    assert_refused(&ours, &["a whole ConfigMap", "data.config"]);
}

#[test]
fn faults_in_a_manifest_are_named_by_its_own_lines() {
    let error = |data| read_manifest(&config_map("ip-masq-agent", data)).unwrap_err().to_string();
    assert_mentions(&error("config: |\n    masqLinkLocal: true\n    cidrLimit: few"), &["map.yaml, line 8"]);
    assert_mentions(&error("config:\n    masqLinkLocal: true"), &["line 6", "\"|\""]);
    assert_mentions(&error("config: |- # ours\n\n    cidrLimit: few"), &["map.yaml, line 8"]);
    assert_mentions(&error("config: ''\n---\nkind: 'Broken"), &["map.yaml, line 8", "unclosed quote"]);
    assert_mentions(&error("conf: ''"), &["line 6", "\"conf\"", "data.config"]);
}

#[test]
fn a_stored_policy_opens_with_fields_missing_or_added() {
    let policy = read("masqueradeCIDRs: [10.1.0.0/16]\nsnatAddresses: [192.0.2.1]").unwrap().policy;
    assert_eq!(serde_json::from_value::<Policy>(serde_json::json!(policy)).unwrap(), policy);
    let sparse: Policy = serde_json::from_str(r#"{"masqLinkLocal": true, "later": 1}"#).unwrap();
    assert_eq!(sparse, Policy { masq_link_local: true, ..Policy::default() });
}
