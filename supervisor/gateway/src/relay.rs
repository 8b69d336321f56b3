//! Carrying a connection's bytes, unbuffered, in both directions.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Poll, ready};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio_util::io::poll_read_buf;

const CHUNK: usize = 256 << 10;

/// Relays until both sides are done, or until `run_ended` and all that the agent sent has left.
/// `admit` sees each piece that the agent sends, and cuts the connection by refusing one.
pub async fn relay(
    agent: TcpStream,
    upstream: TcpStream,
    admit: impl FnMut(&[u8]) -> bool,
    run_ended: impl Future<Output = ()>,
) {
    _ = (agent.set_nodelay(true), upstream.set_nodelay(true));
    carry(agent, upstream, admit, |_| {}, run_ended).await;
}

/// [`relay`], for streams that already send without delay. `arrived` sees what the server sends.
pub(crate) async fn carry(
    mut agent: TcpStream,
    mut upstream: TcpStream,
    admit: impl FnMut(&[u8]) -> bool,
    arrived: impl Fn(&[u8]),
    run_ended: impl Future<Output = ()>,
) {
    let ((from_agent, to_agent), (from_upstream, to_upstream)) = (agent.split(), upstream.split());
    let inbound = async {
        tokio::select! {
            copied = copy(from_upstream, to_agent, |bytes| { arrived(bytes); true }) => copied,
            () = run_ended => Ok(()),
        }
    };
    if tokio::try_join!(inbound, copy(from_agent, to_upstream, admit)).is_err() {
        // A connection that was cut must not look like one that ended.
        _ = (agent.set_zero_linger(), upstream.set_zero_linger());
    }
}

/// Holds a buffer only while there is something in it, so that an idle connection costs nothing.
///
/// That `to` has stopped listening is no error: what it sent before must still be delivered.
async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut admit: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    loop {
        // Unlike `try_read`, this takes a short read to mean that the socket is empty, which saves a
        // call, and it gives the other connections their turn.
        let reading = poll_fn(|context| {
            ready!(from.as_ref().poll_read_ready(context))?;
            let mut chunk = Vec::with_capacity(CHUNK);
            ready!(poll_read_buf(Pin::new(&mut from), context, &mut chunk))?;
            Poll::Ready(io::Result::Ok(chunk))
        });
        let chunk = reading.await?;
        if chunk.is_empty() {
            return to.shutdown().await.or(Ok(()));
        }
        if !admit(&chunk) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if to.write_all(&chunk).await.is_err() {
            return Ok(());
        }
    }
}
