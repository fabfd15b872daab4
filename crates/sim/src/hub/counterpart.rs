//! A project's own simulators. Each is started with its first request, and ends with this process.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use super::Call;

const START_TIME: Duration = Duration::from_mins(1);
/// Kills its process group once standard input closes.
const TETHER: &str = r#"exec 3<&0; (read -r _ <&3; kill -9 0) & exec sh -c "$0" </dev/null 3<&-"#;

/// As a project's `counterparts.json` has it, under its variable.
#[derive(Deserialize)]
struct Entry {
    run: String,
    folder: PathBuf,
}

#[derive(Default)]
pub struct Counterparts(Mutex<HashMap<(PathBuf, String), (u16, Child)>>);

impl Counterparts {
    pub async fn stop(&self) {
        self.0.lock().await.clear();
    }

    pub async fn relay(
        &self,
        project: PathBuf,
        variable: &str,
        Call { mut parts, body, path, .. }: Call,
    ) -> io::Result<Response> {
        let (mut running, key) = (self.0.lock().await, (project, variable.to_owned()));
        if running.get_mut(&key).is_none_or(|(_, child)| !matches!(child.try_wait(), Ok(None))) {
            running.insert(key.clone(), tokio::time::timeout(START_TIME, start(&key.0, variable)).await??);
        }
        let query = parts.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let url = format!("http://127.0.0.1:{}{path}{query}", running[&key].0);
        drop(running);
        // Faults rewrite the reply, so it must not be compressed.
        parts.headers.remove(header::ACCEPT_ENCODING);
        let relayed = async {
            let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build()?;
            let reply = client.request(parts.method, url).headers(parts.headers).body(body).send().await?;
            let (status, mut headers) = (reply.status(), reply.headers().clone());
            headers.remove(header::TRANSFER_ENCODING);
            Ok::<_, reqwest::Error>((status, headers, reply.bytes().await?).into_response())
        };
        relayed.await.map_err(io::Error::other)
    }
}

async fn start(project: &Path, variable: &str) -> io::Result<(u16, Child)> {
    let mut entries: HashMap<String, Entry> =
        serde_json::from_slice(&std::fs::read(project.join("counterparts.json"))?)?;
    let Entry { run, folder } = entries.remove(variable).ok_or(io::ErrorKind::NotFound)?;
    let port = TcpListener::bind("127.0.0.1:0").await?.local_addr()?.port();
    let mut command = Command::new("sh");
    command.args(["-c", TETHER, &run]).current_dir(folder).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
    let inherited = ["PATH", "HOME"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    let mut child = command.env_clear().envs(inherited).env("PORT", port.to_string()).spawn()?;
    while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
        if let Some(status) = child.try_wait()? {
            return Err(io::Error::other(format!("`{run}` ended ({status}); it must listen on 127.0.0.1:$PORT")));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok((port, child))
}
