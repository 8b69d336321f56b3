//! Typed messages, with descriptors, between the processes of a run.

use std::io::{self, IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What comes with [`crate::Status::Built`].
const MAX_FDS: usize = 4 + agent_run_policy::net::MAX_UDP_GRANTS;

/// One end of a socket pair, which sends `Out` and receives `In`. Threads may share it.
pub struct Channel<Out, In>(OwnedFd, PhantomData<fn(Out) -> In>);

impl<Out: Serialize, In: DeserializeOwned> Channel<Out, In> {
    pub fn pair() -> io::Result<(Channel<Out, In>, Channel<In, Out>)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((ours.into(), theirs.into()))
    }

    pub fn send(&self, message: &Out, fds: &[BorrowedFd]) -> io::Result<()> {
        let bytes = postcard::to_vec(&(true, message)).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(Errno::TOOMANYREFS.into());
        }
        retry_on_intr(|| {
            sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        })?;
        Ok(())
    }

    /// The next message, or `None` once the other end is closed. Every message begins with a marker
    /// byte, so that an empty read can mean only that.
    pub fn receive(&self) -> io::Result<Option<(In, Vec<OwnedFd>)>> {
        let size = match retry_on_intr(|| {
            rustix::net::recv(&self.0, &mut [0_u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC)
        }) {
            Ok((_, 0)) => return Ok(None),
            // The other end closed with our messages unread. Its own are still queued.
            Err(Errno::CONNRESET) => return self.receive(),
            other => other?.1,
        };
        let mut bytes = vec![0; size];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        match retry_on_intr(|| {
            recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        }) {
            Err(Errno::CONNRESET) => return self.receive(),
            other => other?,
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                fds.extend(received);
            }
        }
        let (_, message): (bool, In) = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        Ok(Some((message, fds)))
    }
}

impl<Out, In> Channel<Out, In> {
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Channel::from)
    }
}

impl<Out, In> From<OwnedFd> for Channel<Out, In> {
    fn from(fd: OwnedFd) -> Self {
        Channel(fd, PhantomData)
    }
}

impl<Out, In> AsFd for Channel<Out, In> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<Out, In> std::os::fd::AsRawFd for Channel<Out, In> {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        self.0.as_raw_fd()
    }
}
