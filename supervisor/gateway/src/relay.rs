//! Carrying a connection's bytes, unbuffered, in both directions.

use std::io;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

const CHUNK: usize = 64 << 10;

/// Relays until both sides are done, or until `run_ended` and all that the agent sent has left.
pub async fn relay(
    mut agent: TcpStream,
    mut upstream: TcpStream,
    run_ended: impl Future<Output = ()>,
) {
    _ = (agent.set_nodelay(true), upstream.set_nodelay(true));
    let ((from_agent, to_agent), (from_upstream, to_upstream)) = (agent.split(), upstream.split());
    let inbound = async {
        tokio::select! {
            // If the agent has stopped listening, what it sent before must still be delivered.
            copied = copy(from_upstream, to_agent) => copied.or_else(Failure::ignore_writing),
            () = run_ended => Ok(()),
        }
    };
    // Likewise, a server may answer and close before it has read everything.
    let outbound = async { copy(from_agent, to_upstream).await.or_else(Failure::ignore_writing) };
    if tokio::try_join!(inbound, outbound).is_err() {
        // A connection that was cut must not look like one that ended.
        _ = (agent.set_zero_linger(), upstream.set_zero_linger());
    }
}

enum Failure {
    Reading,
    Writing,
}

impl Failure {
    fn ignore_writing(self) -> Result<(), Failure> {
        if matches!(self, Failure::Writing) { Ok(()) } else { Err(self) }
    }
}

/// Holds a buffer only while there is something in it, so that an idle connection costs nothing.
async fn copy(from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Result<(), Failure> {
    loop {
        from.readable().await.map_err(|_| Failure::Reading)?;
        let mut chunk = Vec::with_capacity(CHUNK);
        match from.try_read_buf(&mut chunk) {
            Ok(0) => return to.shutdown().await.map_err(|_| Failure::Writing),
            Ok(_) => to.write_all(&chunk).await.map_err(|_| Failure::Writing)?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => return Err(Failure::Reading),
        }
    }
}
