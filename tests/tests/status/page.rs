//! The page, in a real browser on the node.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use berth_tests::lab::{Agent, Family, Node, Pair, Pod, Protocol, wait_for};
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::support::{FAULTY, HOSTILE, add_named, crowded, exchange};

const NAMES: &str = "all('#attachments bdi')";

/// The least contrast between any text and what lies behind it, by WCAG's formula.
const LEAST_CONTRAST: &str = "Math.min(...[...document.body.querySelectorAll(':not(script, noscript, option)')]
    .filter(it => it.checkVisibility() && [...it.childNodes].some(node => node.nodeType == 3 && node.data.trim()))
    .map(it => {
        const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => ((value / 255 + .055) / 1.055) ** 2.4)
            .reduce((sum, value, at) => sum + value * [.2126, .7152, .0722][at], .05);
        let back = it;
        while (getComputedStyle(back).backgroundColor == 'rgba(0, 0, 0, 0)') back = back.parentElement;
        const ratio = light(getComputedStyle(it).color) / light(getComputedStyle(back).backgroundColor);
        return Math.max(ratio, 1 / ratio);
    }))";

/// One browser serves every step, as it is slow to start.
#[test]
fn the_page_shows_the_node_and_works_by_keyboard() {
    let node = Node::new();
    let mut agent = node.agent().args(["--node-name=node1"]).start();
    let mut browser = Browser::start(&node);
    let mut pods = populate(&node, &agent);
    browser.open("http://127.0.0.1:9742/");
    shows_the_node(&mut browser, &agent, &pods[0]);
    searches_and_explains(&mut browser);
    is_legible_in_both_themes(&mut browser, "page");
    pods.push(refreshes_in_place_and_keeps_text_as_text(&mut browser, &node));
    asks_only_the_agent_and_nothing_fails(&browser, &node);

    let crowd = crowded(&agent);
    agent.kill();
    browser.wait("!$('#unreachable').hidden && $('#verdict').textContent == 'Unreachable'");
    assert_ne!(browser.eval(NAMES), json!([]), "the last answer stays");
    agent.restart();
    browser.wait("$('#unreachable').hidden");
    copes_with_a_crowd(&mut browser, &node, &crowd);
}

/// Leaves four pods, two of them with traffic, and one released address and one repair.
fn populate(node: &Node, agent: &Agent) -> Vec<Pod> {
    let names =
        [("shop", "web-0"), ("shop", "web-1"), ("batch", "report"), ("kube-system", "coredns-7c65d6cfc9-x2m4q")];
    let mut pods: Vec<_> = names.map(|(namespace, name)| add_named(node, namespace, name)).into();
    node.del_pod(&pods.remove(2));
    let name = "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=db-0;IP=10.244.1.5";
    pods.push(node.add_pod_with(|call| call.env("CNI_ARGS", name)));
    node.sh("ip route del 10.244.1.18");
    agent.wait_status("the repair", |status| {
        status["repairs"]["route"] == 1 && status.condition("Programmed").0 == "True"
    });
    for (pod, trips) in pods.iter().zip([400, 60]) {
        agent.wait_hooked(pod);
        let pair = Pair::open(Protocol::Udp, pod, &node.outside, Family::V4.masqueraded());
        (0..trips).for_each(|_| pair.round_trip(&[0; 1200]).unwrap());
    }
    pods
}

fn shows_the_node(browser: &mut Browser, agent: &Agent, busy: &Pod) {
    browser.wait("document.title == 'Healthy · node1 · berth'");
    assert_eq!(
        browser.eval("all('#conditions h3')"),
        json!(["AllocatedTrue", "ProgrammedTrue", "PolicyValidTrue", "FastPathTrue", "PeersReachableTrue"])
    );
    assert_eq!(browser.eval("all('.block h3 small')[0]"), "4 of 254 used, 250 free");
    for is_paused in [true, false] {
        browser.eval("$('#pause').click()");
        assert_eq!(browser.eval("$('#updated').textContent.startsWith('Paused')"), is_paused);
    }
    let mut squares = |kind: &str| browser.eval(&format!("all('.block:first-child i{kind}')"));
    let used =
        ["5: shop/db-0 (static band)", "17: shop/web-0", "18: shop/web-1", "20: kube-system/coredns-7c65d6cfc9-x2m4q"];
    assert_eq!(squares(".used"), json!(used.map(|it| format!("10.244.1.{it}"))));
    assert_eq!(squares(".released"), json!(["10.244.1.19: recently released"]));
    assert_eq!(["", ".static", ".reserved"].map(|kind| squares(kind).as_array().unwrap().len()), [256, 15, 2]);
    assert_eq!(browser.eval("all('.block:nth-child(2) i.used')[0]"), "fd00:244:1::101: shop/web-0");

    // The pod also gets a few packets of IPv6's own, at any time.
    wait_for("the pod's traffic as /status has it", || {
        let received = agent.status().attachment(busy)["traffic"]["received"].clone();
        let packets: u64 = ["fastPackets", "stackPackets"].map(|path| received[path].as_u64().unwrap()).iter().sum();
        packets >= 400
            && browser.eval("all('#attachments tr:nth-child(3) .number small')[1]") == format!("{packets} packets")
    });
    assert_eq!(browser.eval("all('#policy dd:first-of-type code')"), json!(["10.99.0.0/16", "fd00:99::/64"]));
    browser.wait("all('#events li')[0].includes('the route to 10.244.1.18')");
}

fn searches_and_explains(browser: &mut Browser) {
    browser.press("/");
    for (search, found) in [
        ("WEB shop", &["shop/web-0", "shop/web-1"][..]),
        ("10.244.1.1", &[]),
        ("10.244.1.0/28", &["shop/db-0"]),
        ("fd00:244:1:0::101", &["shop/web-0"]),
    ] {
        browser.write(search);
        assert_eq!(browser.eval(NAMES), json!(found), "{search}");
    }
    // Past the order, to the row's button, which fills in the form.
    browser.press("Tab Tab Enter");
    browser.write("nonsense");
    browser.press("Enter");
    browser.wait("all('#answer .bad').join().includes('nonsense')");
    browser.write(&format!("{}:443", Family::V4.masqueraded()));
    browser.press("Enter");
    browser.wait("all('#answer dt').length > 1");
    assert_eq!(browser.eval("$('#answer').textContent.includes('192.0.2.11')"), true, "the source seen is named");
    assert_eq!(browser.eval("all('#answer small')[0].startsWith('As of ')"), true);
    browser.eval("$('#search').focus()");
    browser.write("");
    browser.eval("document.activeElement.blur()");
    assert_eq!(browser.eval("$('#shown').textContent"), "4 attachments");
}

fn is_legible_in_both_themes(browser: &mut Browser, name: &str) {
    let backgrounds = ["light", "dark"].map(|scheme| {
        browser.prefer(scheme);
        browser.screenshot(&format!("{name}-{scheme}"));
        let contrast = browser.eval(LEAST_CONTRAST).as_f64().unwrap();
        assert!(contrast >= 4.5, "{scheme}: some text has a contrast of {contrast}");
        browser.eval("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(backgrounds[0], backgrounds[1]);
    browser.resize(375);
    browser.screenshot(&format!("{name}-phone"));
    assert_eq!(browser.eval("document.documentElement.scrollWidth"), 375, "a phone needs no sideways scrolling");
    let state = "$('#attachments td:nth-child(3)').getBoundingClientRect()";
    assert_eq!(browser.eval(&format!("{state}.width > 0 && {state}.right <= 375")), true, "a pod's state is in view");
    browser.resize(1200);
    browser.prefer("light");
}

fn refreshes_in_place_and_keeps_text_as_text(browser: &mut Browser, node: &Node) -> Pod {
    browser.press("/");
    browser.write("o");
    browser.press("Tab Tab");
    let place = "[$('#search').value, document.activeElement.ariaLabel]";
    let before = browser.eval(place);
    assert_eq!(before, json!(["o", "Explain kube-system/coredns-7c65d6cfc9-x2m4q"]));

    // It is faulty, so its name is also in a condition, an event and a square, and it pushes the other rows down.
    let pod = add_named(node, "x", HOSTILE);
    node.sh(&format!("ip route add blackhole {}", pod.ip(Family::V4)));
    browser.wait("$('#verdict').textContent == 'Not Programmed · 1 faulty pod'");
    let shown = HOSTILE.replace('\u{202e}', "\u{fffd}");
    assert_eq!(browser.eval(NAMES)[0], format!("x/{shown}"));
    assert_eq!(browser.eval(place), before);
    for part in ["#notices li", "#events li", "i.faulty[title]"] {
        browser.wait(&format!("all('{part}').join().includes({})", json!(shown)));
    }
    node.sh(&format!("ip route del blackhole {}", pod.ip(Family::V4)));
    browser.wait("all('#events .good').includes('Recovered')");
    node.sh(&format!("ip route add blackhole {}", pod.ip(Family::V4)));
    browser.wait("all('#attachments .why').length == 1");
    browser.eval("[$('#attachments button').click(), $('#explain').requestSubmit()]");
    browser.wait(&format!("$('#answer').textContent.includes({})", json!(&HOSTILE[..12])));
    assert_eq!(browser.eval("[document.images.length, document.scripts.length]"), json!([0, 1]));
    browser.screenshot("page-faulty");
    pod
}

fn asks_only_the_agent_and_nothing_fails(browser: &Browser, node: &Node) {
    let of =
        |method: &'static str| browser.events.iter().filter(move |it| it["method"] == method).map(|it| &it["params"]);
    let urls: Vec<_> = of("Network.requestWillBeSent").map(|it| it["request"]["url"].as_str().unwrap()).collect();
    assert!(urls.len() > 3 && urls.iter().all(|url| url.starts_with("http://127.0.0.1:9742/")), "{urls:?}");
    // A breach of the security policy is logged, and so is the one question that was meant to be refused.
    let logged = of("Log.entryAdded").filter(|it| !it["entry"]["url"].to_string().contains("nonsense"));
    assert_eq!(logged.chain(of("Runtime.exceptionThrown")).collect::<Vec<_>>(), [&Value::Null; 0]);
    let answer = exchange(node, ([127, 0, 0, 1], 9742).into(), "HEAD / HTTP/1.0").unwrap();
    assert!(answer.contains("content-security-policy: default-src 'none';") && !answer.contains("unsafe-"), "{answer}");
}

/// Forwards another port to the agent, as `kubectl port-forward` would, but answers `/status` itself and fails `/policy`.
fn forward_with(node: &Node, status: &Value) {
    let listener = node.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
    let (netns, status) = (node.netns.clone(), format!("HTTP/1.0 200 OK\r\n\r\n{status}"));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\r\n");
            let forward = || exchange(&netns, ([127, 0, 0, 1], 9742).into(), &head).unwrap_or_default();
            let answer = match head.split(' ').nth(1) {
                Some("/status") => status.clone(),
                Some("/policy") => "HTTP/1.0 502 Bad Gateway\r\n\r\n".into(),
                _ => forward(),
            };
            _ = (&stream).write_all(answer.as_bytes());
        }
    });
}

fn copes_with_a_crowd(browser: &mut Browser, node: &Node, crowd: &Value) {
    let mut crowd = crowd.clone();
    crowd["policy"]["warnings"] = json!(["the key typo is unknown"]);
    // The faulty pod would come first, but the word is only in its container's ID.
    let faulty = crowd["attachments"].as_array_mut().unwrap().iter_mut().find(|it| it["pod"] == FAULTY).unwrap();
    faulty["containerID"] = "web-0007".into();
    faulty["networkPolicy"] =
        json!({"ingress": {"count": 3, "first": ["NetworkPolicy a/b"]}, "egress": {"count": 0, "first": []}});
    let flow = json!({
        "time": "2026-01-01T00:00:00Z", "count": 2, "direction": "ingress", "source": "10.8.0.1", "sourcePod": HOSTILE,
        "destination": "10.8.0.2", "destinationPod": "shop/db-0", "protocol": "tcp", "port": 5432, "why": "no rule allows it",
    });
    crowd["networkPolicy"] = json!({"audit": false, "policies": 3, "denied": [flow]});
    assert_eq!(browser.eval("$('#denied-panel').checkVisibility()"), false, "this node has no policies");
    forward_with(node, &crowd);
    browser.open("http://127.0.0.1:8080/");
    browser.wait("$('#shown').textContent == '1 to 15 of 2,000 attachments'");
    assert_eq!(browser.eval(NAMES)[0], FAULTY);
    assert_eq!(browser.eval("[all('.block').length, all('.block:first-child i.used').length]"), json!([32, 1999]));
    assert_eq!(browser.eval("all('*').length < 6000"), true, "the page grows by little more than a square an address");
    assert_eq!(browser.eval("all('#attachments .isolation')"), json!(["ingress: NetworkPolicy a/b, and 2 more"]));
    let shown = HOSTILE.replace('\u{202e}', "\u{fffd}");
    let denied = format!("{shown} 10.8.0.1 to shop/db-0 10.8.0.2, tcp port 5432, 2 packetsno rule allows it");
    assert_eq!(browser.eval("all('#denied li > :last-child')"), json!([denied]));
    is_legible_in_both_themes(browser, "crowd");

    assert_eq!(
        browser.eval("$('#policy').textContent"),
        "Could not ask for the policy. The agent answered with status 502."
    );
    assert_eq!(browser.eval("all('#notices li').includes('Masquerade config: the key typo is unknown')"), true);
    browser.press("/");
    browser.write("web-0007");
    assert_eq!(browser.eval(NAMES), json!(["team-7/web-0007", FAULTY]));
    browser.write("team-3/");
    browser.eval("$('#next').focus()");
    browser.press("Enter");
    assert_eq!(browser.eval("$('#shown').textContent"), "16 to 30 of 200 found among 2,000 attachments");
    assert_eq!(browser.eval(NAMES)[0], "team-3/web-0153");
    browser.eval("$('.block:first-child i.used').click()");
    assert_eq!(browser.eval(NAMES), json!(["team-0/web-0000"]));
}
