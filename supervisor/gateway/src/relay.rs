//! Carrying a connection's bytes, unbuffered, in both directions.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Poll, ready};

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio_util::io::poll_read_buf;

use crate::splice::{Flow, splice};

const CHUNK: usize = 256 << 10;
/// A piece this large is the start of a download.
const BULK: usize = 32 << 10;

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

/// [`relay`], for streams that already send without delay. `arrived` counts what the server sends.
pub(crate) async fn carry(
    mut agent: TcpStream,
    mut upstream: TcpStream,
    admit: impl FnMut(&[u8]) -> bool,
    arrived: impl Fn(usize),
    run_ended: impl Future<Output = ()>,
) {
    let ((from_agent, to_agent), (from_upstream, to_upstream)) = (agent.split(), upstream.split());
    let inbound = async {
        tokio::select! {
            fetched = fetch(from_upstream, to_agent, arrived) => fetched,
            () = run_ended => Ok(()),
        }
    };
    if tokio::try_join!(inbound, send(from_agent, to_upstream, admit)).is_err() {
        // A connection that was cut must not look like one that ended.
        _ = (agent.set_zero_linger(), upstream.set_zero_linger());
    }
}

/// Here and in [`fetch`], that `to` has stopped listening is no error: what it sent before must still
/// be delivered.
async fn send(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut admit: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    while let Some(piece) = next_piece(&mut from).await? {
        if !admit(&piece) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if to.write_all(&piece).await.is_err() {
            return Ok(());
        }
    }
    to.shutdown().await.or(Ok(()))
}

/// No rule looks at what a server sends on a relayed connection, so it need not pass through us.
async fn fetch(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    arrived: impl Fn(usize),
) -> io::Result<()> {
    while let Some(piece) = next_piece(&mut from).await? {
        arrived(piece.len());
        if to.write_all(&piece).await.is_err() {
            return Ok(());
        }
        let is_bulk = piece.len() >= BULK;
        drop(piece);
        if is_bulk
            && Box::pin(splice(from.as_ref(), to.as_ref(), &arrived)).await? == Flow::Unwanted
        {
            return Ok(());
        }
    }
    to.shutdown().await.or(Ok(()))
}

/// Has no buffer while it waits, so that an idle connection costs nothing.
///
/// Unlike `try_read`, this takes a short read to mean that the socket is empty, which saves a call,
/// and it gives the other connections their turn.
async fn next_piece(from: &mut ReadHalf<'_>) -> io::Result<Option<Vec<u8>>> {
    poll_fn(|context| {
        ready!(from.as_ref().poll_read_ready(context))?;
        let mut piece = Vec::with_capacity(CHUNK);
        ready!(poll_read_buf(Pin::new(&mut *from), context, &mut piece))?;
        Poll::Ready(Ok((!piece.is_empty()).then_some(piece)))
    })
    .await
}
