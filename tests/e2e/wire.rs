//! A line between a daemon and Postgres that can break.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::world::World;

#[derive(Clone, Copy, PartialEq)]
pub enum Line {
    Up,
    Down,
    /// Every other commit happens, but its reply is lost.
    LosesCommits,
    /// No commit arrives, as from a daemon that has frozen just before.
    HoldsCommits,
}

pub struct Wire {
    pub line: watch::Sender<Line>,
    commits: Arc<AtomicUsize>,
}

impl Wire {
    /// Rewrites the world's configuration to use it.
    pub async fn lay(world: &World) -> Self {
        let server = world.database.as_ref().unwrap().split(['@', '/']).nth(3).unwrap().to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        world.edit("home/nachtwerk.toml", &server, &listener.local_addr().unwrap().to_string());
        let wire = Self { line: watch::Sender::new(Line::Up), commits: Arc::default() };
        let (line, commits) = (wire.line.subscribe(), wire.commits.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, TcpStream::connect(&server).await.unwrap(), line.clone(), commits.clone()));
            }
        });
        wire
    }

    /// Those that it has lost or held.
    pub fn commits(&self) -> usize {
        self.commits.load(Ordering::Relaxed)
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    mut line: watch::Receiver<Line>,
    commits: Arc<AtomicUsize>,
) -> Option<()> {
    let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    loop {
        let now = Some(*line.borrow_and_update()).filter(|line| *line != Line::Down)?;
        tokio::select! {
            biased;
            changed = line.changed() => changed.ok()?,
            read = client.read(&mut up) => {
                let sent = &up[..read.ok().filter(|size| *size > 0)?];
                let is_hit = now != Line::Up && sent.ends_with(b"COMMIT\0");
                let is_lost = is_hit && commits.fetch_add(1, Ordering::Relaxed).is_multiple_of(2);
                if !(is_hit && now == Line::HoldsCommits) {
                    server.write_all(sent).await.ok()?;
                    if is_lost {
                        return server.read_u8().await.ok().map(drop);
                    }
                }
            }
            read = server.read(&mut down) => client.write_all(&down[..read.ok().filter(|size| *size > 0)?]).await.ok()?,
        }
    }
}
