//! iperf3, wrk and nginx on both cores. These rates are by the clock, so waiting and scheduling count.

use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use berth_tests::lab::{Family, spawn_tied, wait_for};
use serde_json::Value;

use super::Measure;
use super::host::Network;
use super::report::{Row, Spread, Target, in_turns};
use super::route::{Path, Route};
use crate::shell::Run;

/// The variable that names nginx.
pub const NGINX: &str = "BERTH_NGINX";
const ROUNDS: usize = 7;
const NGINX_CONFIG: &str = "daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; keepalive_requests 1000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server { listen 80 backlog=1024; return 200 'hello'; }
}";

#[derive(Clone, Copy, PartialEq)]
enum Load {
    Streams,
    Latency,
    KeepAlive,
    NoKeepAlive,
}

pub fn measures() -> Vec<Measure> {
    let cases = [
        (Load::Streams, "iperf3 with four streams", Path::PodToPod),
        (Load::Streams, "iperf3 with four streams", Path::Vxlan),
        (Load::Latency, "HTTP latency at the 99th percentile beside iperf3", Path::Vxlan),
        (Load::KeepAlive, "wrk with keep-alive", Path::Service),
        (Load::NoKeepAlive, "wrk without keep-alive", Path::Service),
    ];
    cases.map(|(load, name, path)| Measure::new(format!("{name}, {}", path.name()), move || load.measure(path))).into()
}

/// Killed when dropped.
struct Background(Child);

impl Background {
    fn start(mut command: Command) -> Self {
        command.stdout(Stdio::null());
        Self(spawn_tied(command))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Load {
    fn measure(self, path: Path) -> Result<Row> {
        let routes =
            [Network::Berth, Network::Baseline, Network::Bridge].map(|it| Route::through(it, path, Family::V4));
        let _servers = routes.iter().map(nginx).collect::<Result<Vec<_>>>()?;
        let [berth, baseline, bridge] = in_turns(ROUNDS, |side| self.seconds(&routes[side]))?;
        Ok(Row {
            berth: self.show(&berth),
            baseline: self.show(&baseline),
            over_bridge: Some(Spread::of_ratios(&bridge, &berth)),
            ..Row::new(Spread::of_ratios(&baseline, &berth), Target::None)
        })
    }

    /// For a bit or a request.
    fn seconds(self, route: &Route) -> Result<f64> {
        let field = |report: &str, name: &str| {
            let value = report.lines().find_map(|line| line.trim().strip_prefix(name)).map(|it| it.trim().to_owned());
            value.with_context(|| format!("wrk printed no {name}\n{report}"))
        };
        match self {
            Self::Streams => {
                let (_server, mut client) = iperf3(route, "1");
                let report: Value = serde_json::from_str(&client.read()?)?;
                Ok(1.0 / report["end"]["sum_received"]["bits_per_second"].as_f64().context("iperf3 gave no rate")?)
            }
            Self::Latency => {
                let (_server, client) = iperf3(route, "10");
                let _client = Background::start(client);
                parse_time(&field(&wrk(route, &["-c1", "--latency"])?, "99%")?)
            }
            Self::KeepAlive | Self::NoKeepAlive => {
                let header = if self == Self::KeepAlive { "Connection: keep-alive" } else { "Connection: close" };
                Ok(1.0 / field(&wrk(route, &["-c16", "-H", header])?, "Requests/sec:")?.parse::<f64>()?)
            }
        }
    }

    fn show(self, samples: &[f64]) -> String {
        let seconds = Spread::of(samples).median;
        match self {
            Self::Streams => format!("{:.1} Gbit/s", 1e-9 / seconds),
            Self::Latency => format!("{:.2} ms", 1e3 * seconds),
            Self::KeepAlive | Self::NoKeepAlive => format!("{:.1} k/s", 1e-3 / seconds),
        }
    }
}

fn nginx(route: &Route) -> Result<(Background, tempfile::TempDir)> {
    let (folder, program) = (tempfile::tempdir()?, std::env::var_os(NGINX).context("nginx was not installed")?);
    fs::write(folder.path().join("nginx.conf"), NGINX_CONFIG)?;
    let mut command = route.server.command(program);
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
    let server = Background::start(command);
    wait_for("nginx", || route.client.enter(|| TcpStream::connect((route.called_as, 80))).is_ok());
    Ok((server, folder))
}

/// A server that listens, and the command for its client.
fn iperf3(route: &Route, seconds: &str) -> (Background, Command) {
    let (mut server, mut client) = (route.server.command("iperf3"), route.client.command("iperf3"));
    server.arg("--server").stderr(Stdio::null());
    let server = Background::start(server);
    wait_for("iperf3", || route.server.sh("ss -Hltn sport 5201").contains("5201"));
    client.args(["--json", "--parallel", "4", "--time", seconds, "--client", &route.called_as.to_string()]);
    (server, client)
}

fn wrk(route: &Route, options: &[&str]) -> Result<String> {
    let mut wrk = route.client.command("wrk");
    let report = wrk.args(["-t1", "-d1s"]).args(options).arg(format!("http://{}/", route.called_as)).read()?;
    ensure!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "requests failed:\n{report}");
    Ok(report)
}

/// As wrk prints it.
fn parse_time(text: &str) -> Result<f64> {
    let units = [("us", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    let found =
        units.into_iter().find_map(|(unit, seconds)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds));
    found.with_context(|| format!("`{text}` is no time"))
}
