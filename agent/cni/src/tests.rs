use std::{net::IpAddr, time::Duration};

use berth_proto::{
    alias,
    annotations::{Annotations, CLAIM, CLASS, DEFAULT_NETWORK, OVN_IPAM_CLAIM, Wants},
    list,
    wire::{Add, Attached, Code, Failure, Request, Response},
};
use proptest::{collection::vec, prelude::*, sample::Index};
use serde_json::{Value, json};

use crate::{
    call::{self, Call, Environment, MAX_CONFIG, VERSIONS},
    result,
};

const VERBS: [&str; 5] = ["ADD", "DEL", "CHECK", "GC", "STATUS"];
const CONFIG: &str = r#"{"cniVersion":"1.1.0","socket":"/run/a.sock","waitSeconds":2.5,
    "args":{"cni":{"ips":["10.0.0.2/24"]}},"cni.dev/valid-attachments":[{"containerID":"c","ifname":"eth0"}],
    "prevResult":{"interfaces":[{"name":"lo"}],"ips":[{"address":"127.0.0.1/8"}],"routes":[],"dns":{}},
    "runtimeConfig":{"ips":["10.0.0.1","fd00::1/64"],"bandwidth":{"egressRate":1000},
        "io.kubernetes.cri.pod-annotations":{"berth.dev/ips":"10.0.0.4","berth.dev/fast-path":"false"}}}"#;
const ARGUMENTS: &str = "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web;K8S_POD_UID=u-1;IP=10.0.0.3,fd00::3";
const REQUEST: &str = r#"{"op":"add","key":{"containerID":"c","ifname":"eth0"},"requested":["10.0.0.1"],
    "sandbox":{"netns":"/n","pod":{"namespace":"shop","name":"web"},"optedOut":true,"attempt":"1-2"}}"#;
const ANSWER: &str = r#"{"ok":{"addresses":["10.0.0.17","fd00::101"],"hostInterface":"berth0123456789",
    "hostMac":"02:00:00:00:00:01","podMac":"02:00:00:00:00:02","mtu":1500,"gateways":["169.254.1.1"]}}"#;
const ALIAS: &str = "berth c1 eth0 10.0.0.17,fd00::11 -os n=/run/netns/a p=shop/web";

fn parse(verb: &str, variables: &[(&str, &str)], config: &Value) -> Result<Call, Failure> {
    let usual = [("CNI_CONTAINERID", "c"), ("CNI_IFNAME", "eth0"), ("CNI_NETNS", "/n")];
    let environment: Environment =
        usual.iter().chain(variables).map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Call::parse(verb, &environment, config)
}

fn add(arguments: &str, mut config: Value) -> Result<Add, Failure> {
    config["cniVersion"] = "1.0.0".into();
    match parse("ADD", &[("CNI_ARGS", arguments)], &config)?.request {
        Some(Request::Add(add)) => Ok(add),
        other => panic!("ADD became {other:?}"),
    }
}

fn annotated(name: &str, value: &str) -> Value {
    json!({"runtimeConfig": {"io.kubernetes.cri.pod-annotations": {name: value}}})
}

fn attached() -> Attached {
    serde_json::from_value(serde_json::from_str::<Value>(ANSWER).unwrap()["ok"].take()).unwrap()
}

#[test]
fn the_plugin_the_agent_and_the_controller_agree_on_whether_a_pod_names_claims() {
    for (key, text, names_claims) in [
        (DEFAULT_NETWORK, r#"[{"name": "n", "ipam-claim-reference": "vm"}]"#, true),
        (DEFAULT_NETWORK, r#"{"ipam\u002dclaim-reference": "vm"}"#, true),
        (DEFAULT_NETWORK, r#"[{"name": "n", "ipam-claim-reference": ""}]"#, false),
        (DEFAULT_NETWORK, r#"{"ipam-claim-reference": null}"#, false),
        (DEFAULT_NETWORK, r#"{"name": "ipam-claim-reference"}"#, false),
        (DEFAULT_NETWORK, "kube-system/ipam-claim-reference", false),
        (CLAIM, "db", true),
        (CLAIM, " , ", false),
        (CLAIM, "../db", true),
        (CLASS, ",", false),
        (OVN_IPAM_CLAIM, " ", false),
    ] {
        let in_the_pod = [(key.to_owned(), text.to_owned())].into();
        let answers = [
            add("", annotated(key, text)).unwrap().names_claims,
            Annotations::read(&in_the_pod).names_claims,
            Wants::read(&in_the_pod) != Ok(Wants::default()),
        ];
        assert_eq!(answers, [names_claims; 3], "{key}: {text}");
    }
}

#[test]
fn a_bare_config_has_the_default_socket_and_wait() {
    let call = parse("STATUS", &[], &json!({"cniVersion": "1.1.0", "socket": null})).unwrap();
    assert_eq!((call.socket.to_str(), call.wait), (Some("/run/berth/agent.sock"), Duration::from_secs(5)));
}

#[test]
fn a_config_may_have_a_byte_order_mark_and_reach_the_limit_but_not_pass_it() {
    assert_eq!(call::decode("\u{feff}{}".as_bytes()), Ok(json!({})));
    let padded = |len: usize| call::decode(format!("{{}}{}", " ".repeat(len - 2)).as_bytes()).map_err(|it| it.code);
    assert_eq!([padded(MAX_CONFIG), padded(MAX_CONFIG + 1)], [Ok(json!({})), Err(Code::DECODING)]);
}

#[test]
fn the_capitalised_keys_of_old_containerd_are_read() {
    let add = add("", json!({"runtimeConfig": {"IPs": ["10.0.0.1"], "bandwidth": {"IngressRate": 1}}})).unwrap();
    assert_eq!((list(&add.requested).as_str(), add.sandbox.shaped), ("10.0.0.1", true));
}

#[test]
fn a_rate_of_zero_is_no_limit() {
    let unlimited = json!({"runtimeConfig": {"bandwidth": {"ingressRate": 0, "egressRate": 0}}});
    assert!(!add("", unlimited).unwrap().sandbox.shaped);
}

#[test]
fn an_empty_request_yields_to_the_next_and_a_granted_one_hides_a_bad_one() {
    let empty = json!({"runtimeConfig": {"ips": []}, "args": {"cni": {"ips": null}}});
    assert_eq!(list(add("IP=10.0.0.3", empty).unwrap().requested), "10.0.0.3");
    assert_eq!(list(add("IP=", annotated("berth.dev/ips", "10.0.0.4,")).unwrap().requested), "10.0.0.4");
    assert_eq!(list(add("IP=10.0.0.3", annotated("berth.dev/ips", "?")).unwrap().requested), "10.0.0.3");
}

#[test]
fn an_ipv4_mapped_address_is_its_ipv4_address() {
    assert_eq!(list(add("IP=::ffff:10.0.0.3", json!({})).unwrap().requested), "10.0.0.3");
}

#[test]
fn a_bad_address_is_refused_with_its_source() {
    for bad in
        ["10.0.0", "010.0.0.1", "10.0.0.1/33", "10.0.0.1/", "fe80::1%eth0", "10.0.0.1 10.0.0.2", &"::1,".repeat(17)]
    {
        let failure = add("", annotated("berth.dev/ips", bad)).unwrap_err();
        assert!(failure.code == Code::INVALID_CONFIG && failure.message.contains("berth.dev/ips"), "{bad}: {failure}");
    }
}

#[test]
fn a_pod_is_known_by_its_namespace_and_name_together() {
    let pod = add(ARGUMENTS, json!({})).unwrap().sandbox.pod.unwrap();
    assert_eq!((pod.to_string().as_str(), pod.uid.as_str()), ("shop/web", "u-1"));
    assert_eq!(add("K8S_POD_NAME=web;;OTHER=a=b", json!({})).unwrap().sandbox.pod, None);
}

#[test]
fn del_accepts_whatever_made_its_add_fail() {
    let config = json!({"cniVersion": "1.0.0", "prevResult": 1, "runtimeConfig": {"ips": 1}});
    assert!(parse("DEL", &[("CNI_ARGS", "stray"), ("CNI_NETNS", "")], &config).unwrap().request.is_some());
    assert_eq!(parse("DEL", &[("CNI_IFNAME", "a/b")], &config).unwrap().request, None);
}

#[test]
fn gc_tells_a_null_list_from_none_under_either_name() {
    let gc = |name: &str| parse("GC", &[], &json!({"cniVersion": "1.1.0", name: null})).unwrap().request;
    let everything = Some(Request::Gc { valid: Vec::new(), network: Default::default() });
    assert_eq!(
        ["cni.dev/valid-attachments", "cni.dev/attachments", "other"].map(gc),
        [everything.clone(), everything, None]
    );
}

/// `seed` after a few edits: a cut, a repeat, a stray byte, or a piece of syntax.
fn mutations(seed: &'static str) -> impl Strategy<Value = Vec<u8>> {
    let pieces = ["\"", ",", ";", "=", "/", ":", " ", "[", "}", "null", "-1", "1e999", "\\u0000", "é", "\n", "%", ".."];
    let edit = (0..4_u8, any::<Index>(), 0..12_usize, any::<u8>(), proptest::sample::select(pieces.to_vec()));
    vec(edit, 0..4).prop_map(move |edits| {
        let mut bytes = seed.as_bytes().to_vec();
        for (kind, at, len, byte, piece) in edits {
            let start = at.index(bytes.len() + 1);
            let span = start..(start + len).min(bytes.len());
            let (span, with) = match kind {
                0 => (span, Vec::new()),
                1 => (span.clone(), bytes[span].repeat(byte.into())),
                2 => (start..start, vec![byte]),
                _ => (span, piece.into()),
            };
            bytes.splice(span, with);
        }
        bytes
    })
}

fn mutated_text(seed: &'static str) -> impl Strategy<Value = String> {
    mutations(seed).prop_map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The JSON `seed` with some of its values replaced, which reaches further than broken syntax does.
fn mutated_json(seed: &'static str) -> impl Strategy<Value = Value> {
    fn pointers(value: &Value, at: &str) -> Vec<String> {
        let fields = value.as_object().into_iter().flatten().map(|(name, it)| (name.replace('/', "~1"), it));
        let items = value.as_array().into_iter().flatten().enumerate().map(|(index, it)| (index.to_string(), it));
        let below = fields.chain(items).map(|(name, child)| (format!("{at}/{name}"), child));
        below.flat_map(|(at, child)| pointers(child, &at).into_iter().chain([at])).collect()
    }
    let odd = json!([null, true, -1, 1e300, u64::MAX, "", "é".repeat(999), [], [[]], [null], {}, {"ips": {}}]);
    let odd = proptest::sample::select(odd.as_array().unwrap().clone());
    vec((any::<Index>(), odd), 1..4).prop_map(move |edits| {
        let mut document = serde_json::from_str(seed).unwrap();
        for (at, value) in edits {
            let pointer = at.get(&pointers(&document, "")).clone();
            *document.pointer_mut(&pointer).unwrap() = value;
        }
        document
    })
}

/// A refusal is brief and has one of the specification's codes. Anything else can be sent and answered.
fn check(outcome: Result<Call, Failure>) {
    let call = match outcome {
        Ok(call) => call,
        Err(Failure { code, message }) => {
            assert!([1, 4, 6, 7].contains(&code.0) && (10..1000).contains(&message.len()), "{code:?}: {message}");
            return;
        }
    };
    assert!(call.socket.is_absolute() && call.wait <= Duration::from_secs(120));
    let Some(request) = call.request else { return };
    let line = serde_json::to_string(&request).unwrap();
    assert!(!line.contains('\n'));
    assert_eq!(serde_json::from_str::<Request>(&line).unwrap(), request);
    let Request::Add(add) = request else { return };
    assert_eq!(add.key.check(), Ok(()));
    for version in VERSIONS {
        let result = result::success(version, call.previous.clone(), &add, &attached());
        assert_eq!(result::compare(result.as_object().unwrap(), &attached()), Ok(()));
        let index = result["ips"].as_array().unwrap().last().unwrap()["interface"].as_u64().unwrap();
        assert_eq!(result["interfaces"][index as usize]["name"], *add.key.ifname);
    }
}

fn fuzzing() -> ProptestConfig {
    let seeded = berth_proto::seeded();
    ProptestConfig { cases: seeded.cases * 8, ..seeded }
}

proptest! {
    #![proptest_config(fuzzing())]

    #[test]
    fn a_config_with_damaged_bytes_is_understood_or_refused(bytes in mutations(CONFIG), verb: Index) {
        check(call::decode(&bytes).and_then(|config| parse(verb.get::<&str>(&VERBS), &[], &config)));
    }

    #[test]
    fn a_config_with_values_of_any_type_is_understood_or_refused(config in mutated_json(CONFIG)) {
        VERBS.iter().for_each(|verb| check(parse(verb, &[], &config)));
    }

    #[test]
    fn damaged_variables_are_understood_or_refused(
        text in mutated_text(ARGUMENTS), name in mutated_text("eth0"), variable: Index,
    ) {
        let config = json!({"cniVersion": "1.1.0"});
        check(parse("ADD", &[("CNI_ARGS", &text)], &config));
        let variable = *variable.get(&["CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"]);
        VERBS.iter().for_each(|verb| check(parse(verb, &[(variable, &name)], &config)));
    }

    #[test]
    fn a_damaged_annotation_gives_only_what_it_says(ips in mutated_text("10.0.0.4/24, fd00::4"), flag in mutated_text("False")) {
        if let Ok(add) = add("", annotated("berth.dev/ips", &ips)) {
            let written = ips.split([',', '/']).filter_map(|word| word.trim().parse::<IpAddr>().ok());
            prop_assert_eq!(add.requested, written.map(|address| address.to_canonical()).collect::<Vec<_>>());
        }
        let opted_out = add("", annotated("berth.dev/fast-path", &flag)).map(|add| add.sandbox.opted_out);
        prop_assert_eq!(opted_out == Ok(true), flag.trim().eq_ignore_ascii_case("false"));
    }

    #[test]
    fn a_damaged_alias_is_ignored_or_names_a_valid_attachment(text in mutated_text(ALIAS)) {
        if let Some(read) = alias::decode(&text, 1500) {
            prop_assert!(read.key.check().is_ok() && !read.addresses.is_empty());
            let again = alias::decode(&alias::encode(&read), 1500).unwrap();
            prop_assert_eq!((again.key, again.addresses), (read.key, read.addresses));
        }
    }

    #[test]
    fn a_damaged_request_is_refused_or_read_the_same_twice(bytes in mutations(REQUEST), value in mutated_json(REQUEST)) {
        for request in [serde_json::from_slice::<Request>(&bytes), serde_json::from_value(value)].into_iter().flatten() {
            prop_assert_eq!(serde_json::from_value::<Request>(json!(request)).unwrap(), request);
        }
    }

    #[test]
    fn a_damaged_answer_is_refused_or_becomes_a_result(bytes in mutations(ANSWER), value in mutated_json(ANSWER)) {
        for answer in [serde_json::from_slice(&bytes), serde_json::from_value(value)] {
            if let Ok(Response::Ok(attached)) = answer {
                let result = result::success("1.0.0", None, &add("", json!({})).unwrap(), &attached);
                prop_assert_eq!(result::compare(result.as_object().unwrap(), &attached), Ok(()));
            }
        }
    }
}
