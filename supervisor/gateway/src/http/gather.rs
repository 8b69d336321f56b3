//! Reading a body whole, within bounds.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Body as _, Frame};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::{Body, ENCODED, Error};
use super::encoding::decoded;
use crate::{MAX_MESSAGE, TOO_LONG};

/// In bytes, for all the bodies of a run together.
static ROOM: Semaphore = Semaphore::const_new(8 * MAX_MESSAGE);

/// A body that is not read whole can still go on.
pub enum Gathered {
    Whole(Bytes),
    Unwanted(Body),
    Unread(&'static str, Body),
}

/// It takes up room for as long as its bytes are in use.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    room: Option<SemaphorePermit<'static>>,
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Buffer {
    /// Whether there was room for it. It is kept in any case.
    fn push(&mut self, piece: &[u8]) -> bool {
        self.bytes.extend_from_slice(piece);
        let Ok(more) = ROOM.try_acquire_many(piece.len() as u32) else { return false };
        match &mut self.room {
            Some(room) => room.merge(more),
            none => *none = Some(more),
        }
        true
    }
}

/// Decodes the body too. `wanted` is shown each piece, until it says whether the rest is.
pub async fn gather(
    headers: &mut HeaderMap,
    body: Body,
    wanted: impl Fn(&[u8]) -> Option<bool>,
) -> Result<Gathered, Error> {
    let mut body = match decoded(headers, body) {
        Ok(body) => body,
        Err(body) => return Ok(Gathered::Unread(ENCODED, body)),
    };
    let (mut buffer, mut is_wanted) = (Buffer::default(), None);
    while let Some(frame) = body.frame().await {
        let piece = frame?.into_data().unwrap_or_default();
        let has_room = buffer.push(&piece);
        let size = body.size_hint().lower().saturating_add(buffer.bytes.len() as u64);
        is_wanted = is_wanted.or_else(|| wanted(&piece));
        let why = match is_wanted {
            Some(false) => None,
            _ if size > MAX_MESSAGE as u64 => Some(TOO_LONG),
            _ if !has_room => Some("too many long messages are on their way"),
            _ => continue,
        };
        let first = stream::iter([Ok(Frame::data(Bytes::from_owner(buffer)))]);
        let body = StreamBody::new(first.chain(BodyStream::new(body))).boxed_unsync();
        return Ok(match why {
            Some(why) => Gathered::Unread(why, body),
            None => Gathered::Unwanted(body),
        });
    }
    Ok(Gathered::Whole(Bytes::from_owner(buffer)))
}
