//! Moving a download from socket to socket within the kernel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

const PIPE_SIZE: usize = 1 << 20;
/// All of a user's processes share 64 MiB for pipes.
static PIPES: Semaphore = Semaphore::const_new(4);
const LULL: Duration = Duration::from_millis(50);

#[derive(PartialEq, Eq)]
pub enum Flow {
    /// All that was taken has been passed on. There may be more, or the end, to read.
    Paused,
    /// `to` has stopped listening.
    Unwanted,
}

/// Goes on until a lull or the end, and does nothing if there is no pipe to be had.
pub async fn splice(from: &TcpStream, to: &TcpStream, arrived: impl Fn(usize)) -> io::Result<Flow> {
    let pipe = |turn| Some((turn, pipe_with(PipeFlags::CLOEXEC).ok()?));
    let Some((_turn, (outlet, inlet))) = PIPES.try_acquire().ok().and_then(pipe) else {
        return Ok(Flow::Paused);
    };
    _ = fcntl_setpipe_size(&inlet, PIPE_SIZE);
    loop {
        // The pipe is empty here, so only the socket can make this wait.
        let taking = from.async_io(Interest::READABLE, || take(from.as_fd(), inlet.as_fd()));
        let mut held = timeout(LULL, taking).await.unwrap_or(Ok(0))?;
        if held == 0 {
            return Ok(Flow::Paused);
        }
        arrived(held);
        while held > 0 {
            match to.async_io(Interest::WRITABLE, || shift(outlet.as_fd(), to.as_fd(), held)).await
            {
                Ok(given) => held -= given,
                Err(_) => return Ok(Flow::Unwanted),
            }
        }
        // A piece is large, and the other connections wait for each.
        tokio::task::yield_now().await;
    }
}

/// 0 at the end, and at urgent data, which only a read can pass.
fn take(socket: BorrowedFd, pipe: BorrowedFd) -> io::Result<usize> {
    match shift(socket, pipe, PIPE_SIZE) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Ok(recv(socket, &mut [0], RecvFlags::PEEK).map(|_| 0)?)
        }
        taken => taken,
    }
}

fn shift(from: BorrowedFd, to: BorrowedFd, most: usize) -> io::Result<usize> {
    Ok(rustix::pipe::splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}
