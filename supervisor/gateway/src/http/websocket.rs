//! A WebSocket's frames, passed through a sieve.
//!
//! A message may be cut into other fragments than it came in, which RFC 6455 lets an intermediary
//! do where no extension is in use. So nothing is ever buffered whole.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use crate::Connection;
use crate::connection::Stream;
use crate::sieve::Sieve;

const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const CONTROL: u8 = 0x08;
const MAX_CONTROL: u64 = 125;
const PIECE: u64 = 32 << 10;

pub async fn relay(
    connection: &Arc<Connection>,
    target: &str,
    agent: impl Stream,
    upstream: impl Stream,
) -> io::Result<()> {
    let ((from_agent, to_agent), (from_upstream, to_upstream)) =
        (tokio::io::split(agent), tokio::io::split(upstream));
    tokio::try_join!(
        forward(connection, target, true, from_agent, to_upstream),
        forward(connection, target, false, from_upstream, to_agent)
    )
    .map(drop)
}

async fn forward(
    connection: &Arc<Connection>,
    target: &str,
    outbound: bool,
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut from = BufReader::new(from);
    // Control frames may come between a message's fragments.
    let mut sieves = [(); 2].map(|()| Sieve::new(connection, target, outbound));
    while let Ok(first) = from.read_u8().await {
        let second = from.read_u8().await?;
        let mut left = match second & !MASKED {
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            short => short.into(),
        };
        let mask =
            if second & MASKED == 0 { None } else { Some(from.read_u32().await?.to_be_bytes()) };
        let is_control = first & CONTROL != 0;
        if is_control && left > MAX_CONTROL {
            return Err(ErrorKind::InvalidData.into());
        }
        // The fragments after the first are continuations, with no type or flags of their own.
        let mut kind = first & !FINAL;
        loop {
            let mut piece = vec![0; left.min(PIECE) as usize];
            from.read_exact(&mut piece).await?;
            left -= piece.len() as u64;
            apply(mask, &mut piece);
            let last = left == 0 && first & FINAL != 0;
            let mut piece = sieves[usize::from(is_control)]
                .pass(&piece, last)
                .map_err(|_| ErrorKind::PermissionDenied)?;
            piece.truncate(if is_control { MAX_CONTROL as usize } else { usize::MAX });
            let frame =
                frame(std::mem::take(&mut kind) | if last { FINAL } else { 0 }, mask, piece);
            if outbound {
                connection.spend(frame.len()).map_err(|_| ErrorKind::QuotaExceeded)?;
            }
            to.write_all(&frame).await?;
            to.flush().await?;
            if left == 0 {
                break;
            }
        }
    }
    to.shutdown().await
}

fn frame(first: u8, mask: Option<[u8; 4]>, mut payload: Vec<u8>) -> Vec<u8> {
    let (marker, len) = match u16::try_from(payload.len()) {
        Ok(short @ ..126) => (short as u8, Vec::new()),
        Ok(medium) => (126, medium.to_be_bytes().into()),
        Err(_) => (127, (payload.len() as u64).to_be_bytes().into()),
    };
    apply(mask, &mut payload);
    [
        &[first, marker | mask.map_or(0, |_| MASKED)][..],
        &len,
        mask.as_slice().as_flattened(),
        &payload,
    ]
    .concat()
}

/// A piece's length is a multiple of the mask's, so each begins at the mask's start.
fn apply(mask: Option<[u8; 4]>, payload: &mut [u8]) {
    if let Some(mask) = mask {
        payload.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
    }
}
