//! Carrying a connection's bytes, unbuffered, in both directions.

use std::io;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

const CHUNK: usize = 256 << 10;

/// Relays until both sides are done, or until `run_ended` and all that the agent sent has left.
/// `admit` sees each piece that the agent sends, and cuts the connection by refusing one.
pub async fn relay(
    mut agent: TcpStream,
    mut upstream: TcpStream,
    admit: impl FnMut(&[u8]) -> bool,
    run_ended: impl Future<Output = ()>,
) {
    _ = (agent.set_nodelay(true), upstream.set_nodelay(true));
    let ((from_agent, to_agent), (from_upstream, to_upstream)) = (agent.split(), upstream.split());
    let inbound = async {
        tokio::select! {
            copied = copy(from_upstream, to_agent, |_| true) => copied,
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
    from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut admit: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    loop {
        from.readable().await?;
        let mut chunk = Vec::with_capacity(CHUNK);
        match from.try_read_buf(&mut chunk) {
            Ok(0) => return to.shutdown().await.or(Ok(())),
            Ok(_) if !admit(&chunk) => return Err(io::ErrorKind::PermissionDenied.into()),
            Ok(_) if to.write_all(&chunk).await.is_err() => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            // A busy connection is always readable, and the others must have their turn.
            _ => tokio::task::consume_budget().await,
        }
    }
}
