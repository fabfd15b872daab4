//! Messages between the daemon and programs of ours in a sandbox: one JSON packet each, with open descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const MAX_DESCRIPTORS: usize = 4;

/// What the daemon asks of init. The first descriptor is always the socket for the reply.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// With standard input, output and error. The reply is an [`super::Exit`].
    Spawn { argv: Vec<String>, env: Vec<(String, String)> },
    /// The reply carries a new socket of the sandbox's network.
    Socket { packets: bool },
}

pub fn socket(packets: bool) -> io::Result<OwnedFd> {
    let (family, kind) =
        if packets { (AddressFamily::UNIX, SocketType::SEQPACKET) } else { (AddressFamily::INET, SocketType::STREAM) };
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    net::sendmsg(socket, &[IoSlice::new(&serde_json::to_vec(message)?)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Fails with `UnexpectedEof` once the other side has gone.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let (_, size) = net::recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC)?;
    let mut packet = vec![0; size];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(&socket, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptors = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
        _ => Vec::new(),
    });
    Ok((serde_json::from_slice(&packet)?, descriptors.collect()))
}

/// The daemon's end of a connection.
pub struct Wire(AsyncFd<OwnedFd>);

impl Wire {
    #[expect(unsafe_code)]
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        // SAFETY: an `OwnedFd` keeps its descriptor open and the same for as long as it lives.
        Ok(Self(unsafe { AsyncFd::register(socket) }?))
    }

    /// A connection, and its far end.
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self::new(near)?, far))
    }

    pub async fn send(&self, message: &(impl Serialize + Sync), descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| send(socket, message, descriptors)).await
    }

    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, |socket| receive(socket)).await
    }

    /// For a listening socket.
    pub async fn accept(&self) -> io::Result<Self> {
        Self::new(
            self.0.async_io(Interest::READABLE, |socket| Ok(net::accept_with(socket, SocketFlags::CLOEXEC)?)).await?,
        )
    }
}
