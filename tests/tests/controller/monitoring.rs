//! The alert rules, the dashboard and the manual, held against the metrics that an agent and the controller serve.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_tests::cluster::{EGRESS_POLICIES, Rig};
use berth_tests::lab::{Family, Node, Run, Scratch, http, wait_for, wait_some};
use berth_tests::scenarios;
use serde_json::{Value, json};

use crate::support::{bound, text};

const CONTROLLER_PORT: u16 = 9744;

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

/// The agent's and the controller's `/metrics`, and each name's labels with their values.
struct Served {
    rig: Rig<1>,
    texts: [String; 2],
    series: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
}

scenarios! {
    what_ships_for_monitoring_fits_the_metrics_served(scrape) {
        together { promtool_finds_no_fault, each_alert_fires, the_dashboard_parses, the_manual_lists_them_all }
        in_turn { prometheus_scrapes_both_and_finds_the_full_pool, the_controllers_probes_follow_the_api }
    }
}

fn scrape() -> Served {
    let mut rig = Rig::start().with_agents(["node1"], |api, object, launch| {
        object.create(api);
        // Off, so that the reason which the rules leave out is among those served.
        launch.args(["--fast-path=off", "--metrics-listen=0.0.0.0:9743"]).start()
    });
    rig.controller = Some(rig.controller_with(&format!("--listen []:{CONTROLLER_PORT}")));
    rig.nodes[0].client();
    rig.add_class("full", "10.17.0.0/31", json!({}));
    ["one", "two"].into_iter().for_each(|name| _ = bound(&rig, name, "full"));
    let spec = json!({"sources": [{}], "action": "KeepSource"});
    let policy =
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "EgressPolicy", "metadata": {"name": "all"}, "spec": spec});
    rig.create(EGRESS_POLICIES, &policy);
    let of_controller = wait_some("the controller's figures", || {
        let (_, text) = http(&rig.host, CONTROLLER_PORT, "GET", "/metrics", None).ok()?;
        let has_both =
            |name| text.lines().any(|line| line.starts_with(name) && line.trim_end_matches(".0").ends_with(" 2"));
        let has_claims = ["berth_class_used", "berth_claim_bind_duration_seconds_count"].into_iter().all(has_both);
        (has_claims && text.contains("berth_egress_policy_programmed{")).then_some(text)
    });
    rig.nodes[0].agent().wait_condition("APIConnected", "True", "Connected");
    let texts = [rig.nodes[0].agent().get("/metrics").unwrap().1, of_controller];
    let mut served = Served { rig, texts, series: BTreeMap::new() };
    // The rules leave out one more reason, which this agent serves.
    let other = Node::new();
    let without_bpffs = other.agent().args(["--bpffs", &other.config().join("bpf").to_string_lossy()]).start();
    without_bpffs.wait_condition("FastPath", "False", "Unsupported");
    let of_other = without_bpffs.get("/metrics").unwrap().1;
    for line in
        served.texts.iter().chain([&of_other]).flat_map(|text| text.lines()).filter(|line| !line.starts_with('#'))
    {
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
    served.texts.iter().for_each(|text| _ = promtool("check metrics").feed(text));
    promtool("check rules").arg(path("deploy/monitoring/alerts.yaml")).run();
}

fn alerts(rules: &str) -> impl Iterator<Item = &str> {
    rules.split("- alert: ").skip(1)
}

fn each_alert_fires(served: &Served) {
    let cases = "tests/tests/controller/alerts_test.yaml";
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
    assert_eq!(listed, served.texts.iter().flat_map(|text| text.lines()).filter_map(describe).collect());

    let rules = read("deploy/monitoring/alerts.yaml");
    let listed: Vec<_> = rows("| `Berth").map(|cells| cells[1].clone()).collect();
    assert_eq!(listed, alerts(&rules).map(word).collect::<Vec<_>>());
}

fn prometheus_scrapes_both_and_finds_the_full_pool(Served { rig, .. }: &Served) {
    let targets = [
        format!("{}:9743", rig.nodes[0].node.ip(Family::V4)),
        format!("{}:{CONTROLLER_PORT}", rig.host.ip(Family::V4)),
    ];
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "scrape_configs": [{"job_name": "berth", "static_configs": [{"targets": targets}]}],
        "rule_files": ["alerts.yaml"],
    });
    rig.host.write("/etc/prometheus/config.json", config.to_string());
    rig.host.write("/etc/prometheus/alerts.yaml", read("deploy/monitoring/alerts.yaml"));
    let program = Command::new("sh").args(["-c", "command -v prometheus"]).run();
    let _server = rig
        .host
        .daemon(program.trim(), "--config.file /etc/prometheus/config.json --storage.tsdb.path /var/lib/prometheus");
    let ask = |path: &str| {
        let answer = http(&rig.host, 9090, "GET", &format!("/api/v1/{path}"), None).unwrap_or_default().1;
        serde_json::from_str::<Value>(&answer).unwrap_or_default()["data"].take()
    };
    let value = |query: &str| ask(&format!("query?query={query}"))["result"][0]["value"][1].clone();
    for (query, expected) in [
        ("sum(up)", "2"),
        ("berth_ready", "1"),
        ("berth_controller_leader", "1"),
        ("berth_pool_capacity%7Bpool=%22full%22,unit=%22address%22%7D", "2"),
        ("berth_claims%7Bstate=%22bound%22%7D", "2"),
    ] {
        wait_for(query, || value(query) == expected);
    }
    wait_for("one alert, about the pool", || {
        let alerts = ask("alerts")["alerts"].take();
        let about = |it: &Value| format!("{} {}", text(&it["labels"]["alertname"]), text(&it["labels"]["pool"]));
        alerts.as_array().into_iter().flatten().map(about).eq(["BerthPoolNearlyFull full"])
    });
    let rules = ask("rules")["groups"][0]["rules"].take();
    assert!(rules.as_array().unwrap().iter().all(|rule| rule["health"] == "ok"), "{rules:#}");
}

fn the_controllers_probes_follow_the_api(Served { rig, .. }: &mut Served) {
    let probe = |rig: &Rig<1>, path| http(&rig.host, CONTROLLER_PORT, "GET", path, None).unwrap().0;
    assert_eq!([probe(rig, "/healthz"), probe(rig, "/readyz")], [200, 200]);
    rig.api.api_server = None;
    wait_for("the controller to say that it is behind", || {
        http(&rig.host, CONTROLLER_PORT, "GET", "/metrics", None).unwrap().1.contains("berth_controller_synced 0")
    });
    assert_eq!(probe(rig, "/healthz"), 200, "a restart would not help");
}
