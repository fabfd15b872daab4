//! A sandbox's way to the hosts that its project allows, and to no others.
//!
//! It is an HTTP proxy that listens inside the sandbox and connects from the daemon. It only tunnels: it adds no
//! credential and sees nothing of what TLS carries. If the machine has a proxy of its own, it goes through that.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Result;
use crate::sandbox::{Sandbox, serve};

pub const REGISTRIES: [&str; 8] = [
    "registry.npmjs.org",
    "registry.yarnpkg.com",
    "pypi.org",
    "files.pythonhosted.org",
    "index.crates.io",
    "static.crates.io",
    "proxy.golang.org",
    "sum.golang.org",
];
const MAX_HEAD: u64 = 64 << 10;

static UPSTREAM: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

/// Serves until it is dropped.
pub struct Proxy {
    address: String,
    notes: Arc<Notes>,
    mirrors: Vec<(String, String)>,
    _serving: Vec<JoinSet<()>>,
}

#[derive(Default)]
struct Notes {
    /// The project's key that would allow a host.
    setting: &'static str,
    refused: Mutex<BTreeSet<String>>,
    unreachable: OnceLock<String>,
}

impl Proxy {
    /// A host is `name` (ports 80 and 443), `name:port` or `*.domain`.
    pub async fn start(sandbox: &Sandbox, hosts: &[String], setting: &'static str) -> Result<Self> {
        // A mirror stands in for a public registry, and is allowed only where one is.
        let (system, has_registry) =
            (&sandbox.site.system, hosts.iter().any(|host| REGISTRIES.contains(&host.as_str())));
        let mirrors = if has_registry { system.mirrors.clone() } else { Vec::new() };
        let hosts: Arc<[String]> = hosts.iter().chain(system.hosts.iter().filter(|_| has_registry)).cloned().collect();
        let mut serving = Vec::new();
        // Programs go to loopback past any proxy, so a listed port of the machine's appears at the same place inside.
        let local =
            |host: &String| ["localhost:", "127.0.0.1:"].iter().find_map(|it| host.strip_prefix(it)?.parse().ok());
        for port in hosts.iter().filter_map(local).collect::<BTreeSet<u16>>() {
            serving.push(serve(sandbox.listen_on(port).await?.0, move |mut client| async move {
                if let Ok(mut server) = TcpStream::connect(("localhost", port)).await {
                    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                }
            }));
        }
        let (listener, port) = sandbox.listen().await?;
        let notes = Arc::new(Notes { setting, ..Notes::default() });
        let noted = notes.clone();
        serving.push(serve(listener, move |client| {
            let (hosts, notes) = (hosts.clone(), noted.clone());
            async move { drop(tunnel(client, &hosts, &notes).await) }
        }));
        Ok(Self { address: format!("http://127.0.0.1:{port}"), mirrors, notes, _serving: serving })
    }

    /// The variables that send programs through the proxy.
    pub fn variables(&self) -> Vec<(String, String)> {
        let through =
            ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, self.address.as_str()));
        let around = ["no_proxy", "NO_PROXY"].map(|name| (name, "localhost,127.0.0.1,::1"));
        through
            .into_iter()
            .chain(around)
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .chain(self.mirrors.clone())
            .collect()
    }

    /// An allowed host that took no connection.
    pub fn unreachable(&self) -> Option<String> {
        self.notes.unreachable.get().cloned()
    }

    /// A line to add to the sandbox's output, if any host was refused.
    pub fn refusals(&self) -> String {
        let refused = Vec::from_iter(self.notes.refused.lock().expect("no holder panics").clone()).join(", ");
        if refused.is_empty() {
            refused
        } else {
            format!("\nRefused, since `{}` does not list them: {refused}", self.notes.setting)
        }
    }
}

/// A connection to `host`, through the machine's proxy if it names one for that. A plain request goes to that proxy
/// itself, and then the headers that it needs come along.
async fn connect(host: &str, port: u16, is_plain: bool) -> io::Result<(BufReader<TcpStream>, Option<String>)> {
    let target =
        format!("{}://{host}:{port}", if is_plain { "http" } else { "https" }).parse().map_err(io::Error::other)?;
    let Some(proxy) = UPSTREAM.intercept(&target) else {
        return Ok((BufReader::new(TcpStream::connect((host, port)).await?), None));
    };
    if proxy.uri().scheme_str() != Some("http") {
        tracing::error!("the machine's proxy is not an http:// one, which is the only kind that sandboxes can use");
        return Err(io::ErrorKind::Unsupported.into());
    }
    let address = (proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
    let mut server = BufReader::new(TcpStream::connect(address).await?);
    let login = proxy
        .basic_auth()
        .and_then(|it| it.to_str().ok())
        .map(|it| format!("proxy-authorization: {it}\r\n"))
        .unwrap_or_default();
    if is_plain {
        return Ok((server, Some(login)));
    }
    server
        .write_all(format!("CONNECT {host}:{port} HTTP/1.1\r\nhost: {host}:{port}\r\n{login}\r\n").as_bytes())
        .await?;
    let head = head(&mut server).await?;
    if head.split(' ').nth(1) == Some("200") {
        Ok((server, None))
    } else {
        Err(io::Error::other("the machine's proxy refused it"))
    }
}

/// Reads up to the blank line that ends a request's or a reply's head.
async fn head(stream: &mut BufReader<TcpStream>) -> io::Result<String> {
    let (mut head, mut stream) = (String::new(), stream.take(MAX_HEAD));
    while stream.read_line(&mut head).await? > 2 {}
    Ok(head)
}

async fn tunnel(client: TcpStream, hosts: &[String], notes: &Notes) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let head = head(&mut client).await?;
    let (line, headers) = head.split_once('\n').unwrap_or_default();
    let [method, target, version] = line.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let target = target.strip_prefix("http://").unwrap_or(target);
    let (authority, path) = target.split_once('/').unwrap_or((target, ""));
    let (host, port) =
        authority.rsplit_once(':').map_or((authority, Some(80)), |(host, port)| (host, port.parse().ok()));
    let Some(port) = port.filter(|&port| allows(hosts, &host.to_lowercase(), port)) else {
        let name = nachtwerk_core::text::line(authority, 100);
        if notes.refused.lock().is_ok_and(|mut refused| refused.len() < 20 && refused.insert(name.clone())) {
            tracing::warn!("a sandbox may not reach {name}; to allow it, add it to the project's `{}`", notes.setting);
        }
        return client.write_all(b"HTTP/1.1 403 Host not allowed by the project\r\ncontent-length: 0\r\n\r\n").await;
    };
    let is_plain = method != "CONNECT";
    let Ok(Ok((mut server, login))) =
        tokio::time::timeout(Duration::from_secs(30), connect(host, port, is_plain)).await
    else {
        let _ = notes.unreachable.set(authority.to_owned());
        return client.write_all(b"HTTP/1.1 502 Host not reachable\r\ncontent-length: 0\r\n\r\n").await;
    };
    if !is_plain {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
        return tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop);
    }
    // The next request may be for another host, so it must come on a connection of its own. A proxy would take it all
    // the same, so it is sent no more than this one.
    let origin = if login.is_some() { format!("http://{authority}") } else { String::new() };
    let own = format!("connection: close\r\n{}", login.as_deref().unwrap_or_default());
    server.write_all(format!("{method} {origin}/{path} {version}\n{own}{headers}").as_bytes()).await?;
    match login {
        Some(_) => {
            let length =
                headers.to_lowercase().lines().find_map(|it| it.strip_prefix("content-length:")?.trim().parse().ok());
            tokio::io::copy(&mut (&mut client).take(length.unwrap_or(0)), &mut server).await?;
            tokio::io::copy(&mut server, &mut client).await.map(drop)
        }
        None => tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop),
    }
}

pub fn allows(hosts: &[String], host: &str, port: u16) -> bool {
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let matches = |allowed: &str| {
        let (name, ports) = allowed.rsplit_once(':').map_or((allowed, None), |(name, port)| (name, Some(port)));
        let name_fits = name.strip_prefix("*.").map_or(name == host, |domain| host.ends_with(&format!(".{domain}")));
        name_fits && ports.map_or(port == 80 || port == 443, |allowed| allowed == port.to_string())
    };
    is_name && hosts.iter().any(|allowed| matches(&allowed.to_lowercase()))
}
