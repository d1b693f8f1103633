//! The alert rules, the dashboard and the manual, held against the metrics that an agent serves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_tests::lab::{Node, Run, Scratch};
use berth_tests::scenarios;
use serde_json::{Value, json};

/// What Prometheus and the chart's PodMonitor add to every series.
const TARGET_LABELS: [&str; 3] = ["job", "instance", "node"];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

fn promtool(args: &str) -> Command {
    let mut command = Command::new("promtool");
    command.args(args.split(' '));
    command
}

/// The text of `/metrics`, and each name's labels with their values.
struct Served {
    text: String,
    series: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
}

scenarios! {
    what_ships_for_monitoring_fits_the_metrics_served(scrape) {
        together { promtool_finds_no_fault, each_alert_fires, the_dashboard_parses, the_manual_lists_them_all }
    }
}

fn scrape() -> Served {
    let node = Node::new();
    // Off, so that the reason which the rules leave out is among those served.
    let agent = node.agent().args(["--fast-path=off"]).start();
    let _pod = node.add_pod();
    let mut served = Served { text: agent.get("/metrics").unwrap().1, series: BTreeMap::new() };
    for line in served.text.lines().filter(|line| !line.starts_with('#')) {
        let (name, rest) = line.split_at(line.find(['{', ' ']).unwrap());
        let labels = served.series.entry(name.into()).or_default();
        for (label, value) in matchers(rest) {
            labels.entry(label.into()).or_default().insert(value.into());
        }
    }
    served
}

/// The labels and values between the braces that `text` starts with.
fn matchers(text: &str) -> Vec<(&str, &str)> {
    let inside = text.strip_prefix('{').and_then(|text| text.split_once('}')).map_or("", |(inside, _)| inside);
    let pairs = inside.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(label, value)| (label.trim_matches([' ', '!']), value.trim_matches(['~', '"']))).collect()
}

fn word(text: &str) -> &str {
    text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').next().unwrap()
}

impl Served {
    /// Checks the names, labels and values in one rule or query, and in the texts that go with it.
    fn check(&self, text: &str) {
        let mut known: BTreeSet<&str> = TARGET_LABELS.into();
        for (at, _) in text.match_indices("berth_") {
            let name = word(&text[at..]);
            let labels = self.series.get(name).unwrap_or_else(|| panic!("{name} is not served: {text}"));
            known.extend(labels.keys().map(String::as_str));
            for (label, value) in matchers(&text[at + name.len()..]) {
                let is_served =
                    TARGET_LABELS.contains(&label) || labels.get(label).is_some_and(|it| it.contains(value));
                assert!(is_served, "{name} has no {label}={value}: {text}");
            }
        }
        assert!(text.contains("berth_"), "{text}");
        let after = |start| text.split(start).skip(1);
        let groups = [" by (", " without (", " on ("].into_iter().flat_map(after);
        let grouped = groups.flat_map(|rest| rest.split(')').next().unwrap().split(", "));
        for label in grouped.chain(["$labels.", "{{"].into_iter().flat_map(after).map(word)) {
            assert!(label.is_empty() || known.contains(label), "no metric here has the label {label}: {text}");
        }
    }
}

fn promtool_finds_no_fault(served: &Served) {
    promtool("check metrics").feed(&served.text);
    promtool("check rules").arg(path("deploy/monitoring/alerts.yaml")).run();
}

fn alerts(rules: &str) -> impl Iterator<Item = &str> {
    rules.split("- alert: ").skip(1)
}

fn each_alert_fires(served: &Served) {
    let cases = "tests/tests/status/alerts_test.yaml";
    for rule in alerts(&read("deploy/monitoring/alerts.yaml")) {
        served.check(rule);
        assert!(read(cases).contains(&format!("alertname=\"{}\"", word(rule))), "{} has no test", word(rule));
    }
    promtool("test rules").arg(path(cases)).run();
}

fn the_dashboard_parses(served: &Served) {
    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")).unwrap();
    served.check(dashboard["templating"]["list"][1]["query"].as_str().unwrap());
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(at, target): (usize, &Value)| {
        let query = target["expr"].as_str().unwrap();
        served.check(&format!("{query} {}", target["legendFormat"]));
        json!({"record": format!("query:{at}"), "expr": query.replace("$__rate_interval", "5m")})
    };
    let rules: Vec<_> = targets.enumerate().map(rule).collect();
    let folder = Scratch::new();
    fs::write(folder.join("rules"), json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    let report = promtool("check rules").arg(folder.join("rules")).run();
    assert!(rules.len() > 10 && report.contains(&format!("{} rules found", rules.len())), "{report}");
}

fn the_manual_lists_them_all(served: &Served) {
    let manual = read("docs/monitoring.md");
    let rows = |start: &'static str| {
        let rows = manual.lines().filter(move |line| line.starts_with(start));
        rows.map(|row| row.split('|').map(|cell| cell.trim().replace('`', "")).collect::<Vec<_>>())
    };
    let listed: BTreeSet<_> = rows("| `berth_").map(|cells| cells[1..4].join(" ")).collect();
    let describe = |line: &str| {
        let (name, kind) = line.strip_prefix("# TYPE ")?.split_once(' ')?;
        let labels = served.series.get(name).or(served.series.get(&format!("{name}_count")));
        let labels: Vec<_> = labels.into_iter().flat_map(BTreeMap::keys).map(String::as_str).collect();
        Some(format!("{name} {kind} {}", labels.join(", ")))
    };
    assert_eq!(listed, served.text.lines().filter_map(describe).collect());

    let rules = read("deploy/monitoring/alerts.yaml");
    let listed: Vec<_> = rows("| `Berth").map(|cells| cells[1].clone()).collect();
    assert_eq!(listed, alerts(&rules).map(word).collect::<Vec<_>>());
}
