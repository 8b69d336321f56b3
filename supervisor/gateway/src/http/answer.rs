//! Passing an answer's body through the errand that its request began.

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::{Body as _, Frame};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE};
use hyper::http::response::Parts;

use super::body::{self, Body, ENCODED, Error};
use super::errand::Errand;
use super::gather::{Gathered, gather};
use super::refusal::{Answer, Refusal};
use crate::TOO_LONG;
use crate::mcp::{McpServer, may_be_json};
use crate::sse::{Event, Splitter};

impl Errand {
    /// The body that may go on, with `head` made to fit.
    pub async fn read(mut self, head: &mut Parts, body: Body) -> Result<Body, Refusal> {
        let kind = head.headers.get(CONTENT_TYPE).map(|it| it.as_bytes().to_ascii_lowercase());
        let is_stream =
            kind.is_some_and(|it| memchr::memmem::find(&it, b"text/event-stream").is_some());
        match &mut self {
            Errand::None => return Ok(body),
            Errand::Model(reply) if !head.status.is_success() => {
                reply.set_owed(false);
                return Ok(body);
            }
            Errand::Mcp { is_rpc, .. } if body.is_end_stream() || !(is_stream || *is_rpc) => {
                return Ok(body);
            }
            _ => {}
        }
        if is_stream {
            return match super::encoding::decoded(&mut head.headers, body) {
                Ok(body) => {
                    head.headers.remove(CONTENT_LENGTH);
                    Ok(self.stream(body))
                }
                Err(body) => Ok(self.unreadable(ENCODED).map(|()| body)?),
            };
        }
        let bytes = match gather(&mut head.headers, body, may_be_json).await? {
            Gathered::Whole(bytes) => bytes,
            Gathered::Unwanted(body) if matches!(self, Errand::Mcp { .. }) => return Ok(body),
            Gathered::Unwanted(body) => {
                return Ok(self.unreadable("it is not JSON").map(|()| body)?);
            }
            Gathered::Unread(why, body) => return Ok(self.unreadable(why).map(|()| body)?),
        };
        let replacement = match self {
            Errand::Model(reply) => reply.whole(&bytes).await?,
            other => other.vet(&bytes).await,
        };
        Ok(body::sized(&mut head.headers, replacement.map_or(bytes, Bytes::from)))
    }

    fn unreadable(&self, why: &str) -> Result<(), Error> {
        let answer = match self {
            Errand::None => None,
            Errand::Model(reply) => reply.unreadable(why).err().map(Answer::from),
            Errand::Mcp { server, .. } => {
                Some(Answer::json(StatusCode::FORBIDDEN, server.unreadable(b"", why)))
            }
        };
        answer.map_or(Ok(()), |answer| Err(answer.into()))
    }

    async fn vet(&self, message: &[u8]) -> Option<Vec<u8>> {
        match self {
            Errand::Mcp { server, .. } if McpServer::may_list(message) => {
                server.vet(message).await.map(|it| it.to_string().into())
            }
            _ => None,
        }
    }

    async fn pass(&mut self, mut event: Event, out: &mut Vec<u8>) -> Result<(), Error> {
        if let Errand::Model(reply) = self {
            return Ok(reply.event(event, out).map_err(Answer::from)?);
        }
        event.data = self.vet(event.data.as_deref().unwrap_or_default()).await.or(event.data);
        event.write(out);
        Ok(())
    }

    fn stream(self, body: Body) -> Body {
        let step = |state: Option<(Errand, Body, Splitter)>| async move {
            let Some((mut errand, mut body, mut splitter)) = state else { return Ok(None) };
            let mut out = Vec::new();
            while let Some(frame) = body.frame().await {
                let Some(events) = splitter.feed(&frame?.into_data().unwrap_or_default()) else {
                    return errand.unreadable(TOO_LONG).and(Err(TOO_LONG.into()));
                };
                for event in events {
                    errand.pass(event, &mut out).await?;
                }
                if !out.is_empty() {
                    return Ok(Some((out, Some((errand, body, splitter)))));
                }
            }
            if let Some(event) = splitter.finish() {
                errand.pass(event, &mut out).await?;
            }
            if let Errand::Model(reply) = errand {
                reply.end(&mut out).await.map_err(Answer::from)?;
            }
            Ok::<_, Error>(Some((out, None)))
        };
        let pieces = stream::try_unfold(Some((self, body, Splitter::default())), step);
        StreamBody::new(pieces.map_ok(|piece| Frame::data(piece.into()))).boxed_unsync()
    }
}
