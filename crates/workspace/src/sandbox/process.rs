//! A command that runs in a sandbox, and the part of its output that is kept.

use std::collections::VecDeque;
use std::os::fd::AsFd;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::broken;
use super::wire::Wire;
use crate::Result;

const HEAD: usize = 128 << 10;
const TAIL: usize = 384 << 10;
/// More than a pipe can hold. Past it, the output is a leftover background process's.
const MAX_AFTER_EXIT: usize = 2 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 and the signal's number if it was killed.
    pub code: i32,
    pub killed: bool,
}

/// The start and the end of a stream. Memory stays flat however much is written.
#[derive(Default)]
pub struct Capture {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    dropped: usize,
}

impl Capture {
    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(TAIL);
        self.tail.drain(..excess);
        self.dropped += excess;
    }

    pub fn text(&self) -> String {
        let gap =
            if self.dropped > 0 { format!("\n[… {} bytes left out …]\n", self.dropped) } else { String::new() };
        let (front, back) = self.tail.as_slices();
        String::from_utf8_lossy(&[&self.head, gap.as_bytes(), front, back].concat()).into_owned()
    }
}

/// Reads `pipe` until `exit` is ready, then takes what is left in it. It does not wait for the pipe to close,
/// which a background process could put off for ever.
pub async fn read_until<T>(pipe: &mut pipe::Receiver, exit: impl Future<Output = T>, mut take: impl FnMut(&[u8])) -> T {
    let mut buffer = vec![0; 16 << 10];
    let mut exit = std::pin::pin!(exit);
    let exit = loop {
        tokio::select! {
            exit = &mut exit => break exit,
            read = pipe.read(&mut buffer) => match read {
                Ok(size @ 1..) => take(&buffer[..size]),
                _ => break exit.await,
            },
        }
    };
    for _ in 0..MAX_AFTER_EXIT / buffer.len() {
        let Ok(size @ 1..) = rustix::io::read(pipe.as_fd(), &mut buffer[..]) else { break };
        take(&buffer[..size]);
    }
    exit
}

pub struct Process {
    pub(super) reply: Wire,
    pub(super) pipe: pipe::Receiver,
    /// Standard output and error, as they came.
    pub output: Capture,
}

impl Process {
    /// Safe to cancel and to call again.
    pub async fn wait(&mut self) -> Result<Exit> {
        Ok(read_until(&mut self.pipe, self.reply.receive(), |bytes| self.output.push(bytes)).await.map_err(broken)?.0)
    }

    /// The same, but the output goes to `take`.
    pub async fn wait_into(&mut self, take: impl FnMut(&[u8])) -> Result<Exit> {
        Ok(read_until(&mut self.pipe, self.reply.receive(), take).await.map_err(broken)?.0)
    }

    /// Discards further output, so that what the command left running is never blocked on it.
    pub async fn drain(&mut self) {
        let _ = tokio::io::copy(&mut self.pipe, &mut tokio::io::sink()).await;
    }
}

/// How a command went.
pub struct Output {
    /// None if it ran out of time.
    pub exit: Option<Exit>,
    pub text: String,
}

impl Output {
    pub fn code(&self) -> Option<i32> {
        self.exit.map(|exit| exit.code)
    }

    pub fn passed(&self) -> bool {
        self.code() == Some(0)
    }

    pub fn is_cut(&self) -> bool {
        self.text.len() > HEAD + TAIL
    }

    /// Completes "the command …".
    pub fn ending(&self) -> String {
        self.code().map_or("ran out of time".into(), |code| format!("exited with {code}"))
    }
}
