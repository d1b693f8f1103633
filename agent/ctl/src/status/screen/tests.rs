use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

const THEN: &str = "2026-01-01T00:00:00Z";

fn condition(kind: &str, holds: bool, message: &str) -> Value {
    let (status, reason) = if holds { ("True", "InSync") } else { ("False", "KernelRefused") };
    json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": THEN})
}

/// The last `faulty` pods are.
fn node(pods: usize, faulty: usize, blocks: usize, troubles: usize, text: &str) -> Status {
    let attachment = |at: usize| {
        json!({
            "containerID": format!("c{at}"), "ifname": "eth0", "pod": format!("shop/{text}-{at:04}"),
            "addresses": [format!("10.0.{}.{}", at / 256, at % 256), "fd00:244:1::101"], "hostInterface": "",
            "conditions": [condition(ALLOCATED, true, ""), condition(PROGRAMMED, at + faulty < pods, text)],
            "fastPath": "Hooked",
        })
    };
    let kinds = ["Allocated", "Programmed", "PolicyValid", "FastPath"].into_iter().enumerate();
    let block = |at| json!({"cidr": format!("10.1.{at}.0/29"), "capacity": "8", "used": "8"});
    let document = json!({
        "conditions": kinds.map(|(at, kind)| condition(kind, at >= troubles, text)).collect::<Value>(),
        "attachments": (0..pods).map(attachment).collect::<Value>(),
        "blocks": (0..blocks).map(block).collect::<Value>(),
        "notices": vec![text; troubles / 2],
        "events": vec![json!({"time": THEN, "reason": "Repaired", "message": text}); troubles],
    });
    serde_json::from_value(document).unwrap()
}

fn show(status: &Status, size: Size) -> String {
    render(status, &Filter::default(), size, THEN.parse().unwrap())
}

#[test]
fn the_one_faulty_pod_of_2000_comes_first_and_the_rest_are_counted() {
    let status = node(2000, 1, 30, 0, "web");
    let screen = show(&status, Size::USUAL);
    let lines: Vec<_> = screen.lines().collect();
    assert_eq!(lines.len(), 23, "{screen}");
    assert_eq!(lines[0], "Faulty pods: 2000 pods (1 faulty) on this node");
    assert_eq!(lines[2], "! shop/web-1999 (KernelRefused): web");
    let shown: Vec<_> = lines.iter().filter(|line| line.starts_with("shop/")).collect();
    assert!(shown[0].starts_with("shop/web-1999"), "{screen}");
    assert!(screen.contains(&format!("and {} more pods, 0 of them faulty", 2000 - shown.len())), "{screen}");
    assert!(screen.contains("in all 240 of 240 IPv4"), "{screen}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..berth_proto::seeded() })]

    #[test]
    fn any_status_fits_the_screen_and_all_of_it_an_endless_one(
        (pods, faulty, blocks, troubles) in (0..40usize, 0..8usize, 0..12usize, 0..7usize),
        text in "([a-zé\x1b\n]{1,30} ){0,12}",
        (rows, columns) in (21..50usize, 60..140usize),
    ) {
        let status = node(pods, faulty, blocks, troubles, &text);
        let screen = show(&status, Size { rows, columns });
        prop_assert!(screen.lines().count() < rows, "{screen}");
        prop_assert!(screen.lines().all(|line| line.chars().count() <= columns && !line.contains('\x1b')), "{screen}");
        prop_assert!(troubles == 0 || screen.lines().nth(2).unwrap().starts_with("! Allocated"), "{screen}");

        let whole = show(&status, Size::ENDLESS);
        let count = |start| whole.lines().filter(|line| line.starts_with(start)).count();
        // The fourth trouble is the fast path's, which is only a warning.
        let warnings = troubles / 2 + usize::from(troubles >= 4);
        prop_assert_eq!(["shop/", "10.1.", "Repaired", "* "].map(count), [pods, blocks, troubles, warnings]);
        prop_assert!(!whole.contains('…'), "{whole}");
    }
}
