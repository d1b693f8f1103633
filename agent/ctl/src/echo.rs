//! `berth echo`: both ends of the connections that `kubectl berth connectivity` makes.

use std::{
    io::{self, ErrorKind, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use crate::cluster::block_on;

pub const PORT: u16 = 8080;
/// The server stops after this time, in case nobody deletes its pod.
pub const LIFETIME: Duration = Duration::from_secs(600);
const TIMEOUT: Duration = Duration::from_secs(3);
/// Several packets of the full size, on any link.
const PAYLOAD: usize = 128 << 10;

/// With no argument it serves. Otherwise it prints a list of [`Outcome`]s, first those of the echoes.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Exchange data with this server.
    #[arg(long, value_name = "ADDRESS:PORT")]
    echo: Vec<SocketAddr>,
    /// Connect to this server, and exchange no data.
    #[arg(long, value_name = "HOST:PORT")]
    connect: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// To connect.
    pub milliseconds: f64,
    /// The source address that the server saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seen_as: Option<IpAddr>,
}

pub fn run(args: &Args) -> Result<()> {
    block_on(async {
        if args.echo.is_empty() && args.connect.is_empty() {
            return timeout(LIFETIME, serve()).await.unwrap_or(Ok(()));
        }
        let echoes = args.echo.iter().map(|address| (address.to_string(), true));
        let targets = echoes.chain(args.connect.iter().map(|target| (target.clone(), false)));
        let mut outcomes = Vec::new();
        for task in targets.map(|(target, echoes)| tokio::spawn(test(target, echoes))).collect::<Vec<_>>() {
            outcomes.push(task.await?.unwrap_or_else(|error| Outcome { error: Some(error), ..Outcome::default() }));
        }
        Ok(io::stdout().write_all(&serde_json::to_vec(&outcomes)?)?)
    })
}

async fn serve() -> Result<()> {
    // The second is for a kernel without IPv6.
    let addresses: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, PORT).into(), (Ipv4Addr::UNSPECIFIED, PORT).into()];
    let listener = TcpListener::bind(&addresses[..]).await?;
    loop {
        let (mut stream, peer) = listener.accept().await?;
        tokio::spawn(timeout(TIMEOUT * 2, async move {
            let mut payload = vec![0; PAYLOAD];
            stream.write_all(format!("{}\n", peer.ip().to_canonical()).as_bytes()).await?;
            stream.read_exact(&mut payload).await?;
            stream.write_all(&payload).await
        }));
    }
}

async fn test(target: String, echoes: bool) -> Result<Outcome, String> {
    let start = Instant::now();
    let connected = timeout(TIMEOUT, TcpStream::connect(target)).await.map_err(|_| "no answer")?;
    let mut outcome = Outcome { milliseconds: start.elapsed().as_secs_f64() * 1000.0, ..Outcome::default() };
    let stream = connected.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => "refused".into(),
        _ => error.to_string(),
    })?;
    if echoes {
        let seen_as = timeout(TIMEOUT, exchange(stream)).await.map_err(|_| "connects, but large packets are lost")?;
        outcome.seen_as = seen_as.map_err(|error| error.to_string())?;
    }
    Ok(outcome)
}

async fn exchange(stream: TcpStream) -> io::Result<Option<IpAddr>> {
    let (mut stream, mut line, mut payload) = (BufReader::new(stream), String::new(), vec![0; PAYLOAD]);
    (&mut stream).take(64).read_line(&mut line).await?;
    stream.write_all(&payload).await?;
    stream.read_exact(&mut payload).await?;
    Ok(line.trim().parse().ok())
}
