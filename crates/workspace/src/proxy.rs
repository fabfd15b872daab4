//! A sandbox's way to the hosts that its project allows, and to no others.
//!
//! It is an HTTP proxy that listens inside the sandbox and connects from the daemon. It only tunnels: it adds no
//! credential and sees nothing of what TLS carries.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Result;
use crate::sandbox::{Sandbox, serve};

const MAX_REQUEST_LINE: u64 = 16 << 10;

/// Serves until it is dropped.
pub struct Proxy {
    address: String,
    notes: Arc<Notes>,
    _serving: JoinSet<()>,
}

#[derive(Default)]
struct Notes {
    refused: Mutex<BTreeSet<String>>,
    unreachable: OnceLock<String>,
}

impl Proxy {
    /// A host is `name` (ports 80 and 443), `name:port` or `*.domain`.
    pub async fn start(sandbox: &Sandbox, hosts: &[String]) -> Result<Self> {
        let (listener, port) = sandbox.listen().await?;
        let (hosts, notes) = (Arc::<[String]>::from(hosts), Arc::<Notes>::default());
        let noted = notes.clone();
        let serving = serve(listener, move |client| {
            let (hosts, notes) = (hosts.clone(), noted.clone());
            async move { drop(tunnel(client, &hosts, &notes).await) }
        });
        Ok(Self { address: format!("http://127.0.0.1:{port}"), notes, _serving: serving })
    }

    /// The variables that send programs through the proxy.
    pub fn variables(&self) -> Vec<(String, String)> {
        let through =
            ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, self.address.as_str()));
        let around = ["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1"));
        through.into_iter().chain(around).map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    /// An allowed host that took no connection.
    pub fn unreachable(&self) -> Option<String> {
        self.notes.unreachable.get().cloned()
    }

    pub fn refused(&self) -> Vec<String> {
        self.notes.refused.lock().expect("no holder panics").iter().cloned().collect()
    }
}

async fn tunnel(client: TcpStream, hosts: &[String], notes: &Notes) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let mut line = String::new();
    (&mut client).take(MAX_REQUEST_LINE).read_line(&mut line).await?;
    let [method, target, version] = line.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let target = target.strip_prefix("http://").unwrap_or(target);
    let (authority, path) = target.split_once('/').unwrap_or((target, ""));
    let (host, port) =
        authority.rsplit_once(':').map_or((authority, Some(80)), |(host, port)| (host, port.parse().ok()));
    let Some(port) = port.filter(|&port| allows(hosts, &host.to_lowercase(), port)) else {
        if let Ok(mut refused) = notes.refused.lock()
            && refused.len() < 20
        {
            refused.insert(nachtwerk_core::text::line(authority, 100));
        }
        return client.write_all(b"HTTP/1.1 403 Host not allowed by the project\r\ncontent-length: 0\r\n\r\n").await;
    };
    let Ok(Ok(mut server)) = tokio::time::timeout(Duration::from_secs(30), TcpStream::connect((host, port))).await
    else {
        let _ = notes.unreachable.set(authority.to_owned());
        return client.write_all(b"HTTP/1.1 502 Host not reachable\r\ncontent-length: 0\r\n\r\n").await;
    };
    if method == "CONNECT" {
        let mut header = String::new();
        while (&mut client).take(MAX_REQUEST_LINE).read_line(&mut header).await? > 2 {
            header.clear();
        }
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        // The next request may be for another host, so it must come on a connection of its own.
        server.write_all(format!("{method} /{path} {version}connection: close\r\n").as_bytes()).await?;
    }
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

fn allows(hosts: &[String], host: &str, port: u16) -> bool {
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let matches = |allowed: &str| {
        let (name, ports) = allowed.rsplit_once(':').map_or((allowed, None), |(name, port)| (name, Some(port)));
        let name_fits = name.strip_prefix("*.").map_or(name == host, |domain| host.ends_with(&format!(".{domain}")));
        name_fits && ports.map_or(port == 80 || port == 443, |allowed| allowed == port.to_string())
    };
    is_name && hosts.iter().any(|allowed| matches(&allowed.to_lowercase()))
}
