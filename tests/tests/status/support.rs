//! Named pods, a crowded node's status, and scrapes.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};

use berth_tests::lab::{Agent, Netns, Node, PATIENCE, Pod};
use serde_json::{Value, json};

/// Markup and a right-to-left override. Kubernetes allows no such name, but a runtime may pass one.
pub const HOSTILE: &str = "<img src=x onerror=document.title=1337>\"'&lt\u{202e}</script>";

pub const CROWD: usize = 2000;
/// The one pod of the crowd that is not Programmed. It is last by name and by address.
pub const FAULTY: &str = "team-9/web-1999";

pub fn add_named(node: &Node, namespace: &str, name: &str) -> Pod {
    node.add_pod_with(|call| call.env("CNI_ARGS", &format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}")))
}

/// The status of an agent with one pod, multiplied, on a /21 and thirty /29s.
pub fn crowded(agent: &Agent) -> Value {
    let mut status = agent.status().0;
    let pod = |at: usize| {
        let mut pod = status["attachments"][0].clone();
        pod["containerID"] = format!("{at:064x}").into();
        pod["pod"] = format!("team-{}/web-{at:04}", at % 10).into();
        let address = Ipv4Addr::from(0x0a08_0001 + u32::try_from(at).unwrap());
        pod["addresses"] = json!([address, format!("fd00:244:1::{:x}", 0x101 + at)]);
        pod
    };
    status["attachments"] = (0..CROWD).map(pod).collect();
    let fault = &mut status["attachments"][CROWD - 1]["conditions"][1];
    (fault["status"], fault["reason"], fault["message"]) = (json!("False"), json!("KernelRefused"), json!("no route"));
    let mut ipv6 = status["blocks"][1].clone();
    ipv6["used"] = CROWD.to_string().into();
    let large = json!({"cidr": "10.8.0.0/21", "capacity": "2046", "used": CROWD.to_string(), "released": ["10.8.7.250"],
                       "staticBand": ["10.8.0.1", "10.8.0.128"]});
    let small =
        |at| json!({"cidr": format!("10.9.0.{}/29", at * 8), "capacity": "8", "used": "0", "draining": at == 29});
    status["blocks"] = [large, ipv6].into_iter().chain((0..30).map(small)).collect();
    status
}

/// Sends a request's head as it is, and returns the whole answer.
pub fn exchange(netns: &Netns, server: SocketAddr, head: &str) -> std::io::Result<String> {
    let mut stream = netns.enter(|| TcpStream::connect(server))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{head}\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}

/// Each series at `/metrics`, under its name and labels as served.
#[derive(Debug)]
pub struct Scrape(pub BTreeMap<String, f64>);

impl Scrape {
    pub fn of(agent: &Agent) -> Self {
        let (_, text) = agent.get("/metrics").unwrap();
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
        Self(samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect())
    }

    #[track_caller]
    pub fn get(&self, series: &str) -> f64 {
        *self.0.get(&format!("berth_{series}")).unwrap_or_else(|| panic!("no {series} in {self:#?}"))
    }
}
