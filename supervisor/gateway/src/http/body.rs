//! Bodies on their way through: decoded, sifted and counted, a piece at a time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::encoding::{decoded, encodings};
use super::refusal::Answer;
use crate::Connection;
use crate::passage::Sending;
use crate::secrets::basic_credentials;
use crate::sieve::{Sieve, swap};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, Error>;

/// A body this small is sifted whole before any of it goes on, so that a denial is a clean one.
const SMALL: u64 = 256 << 10;
const FORM: &[u8] = b"application/x-www-form-urlencoded";
const PATIENCE: Duration = Duration::from_secs(5);

pub const ENCODED: &str = "its content encoding cannot be looked into";

pub fn whole(bytes: Bytes) -> Body {
    Full::new(bytes).map_err(Error::from).boxed_unsync()
}

/// `bytes` as a body, with `headers` made to fit.
pub fn sized(headers: &mut HeaderMap, bytes: Bytes) -> Body {
    headers.remove(TRANSFER_ENCODING);
    headers.insert(CONTENT_LENGTH, bytes.len().into());
    whole(bytes)
}

/// If a request is refused, the rest of its body is still taken for a while. Many clients do not
/// look at an answer while they cannot send.
pub fn from_agent(body: Incoming, sending: Sending) -> Body {
    struct Patient(
        Option<Incoming>,
        #[expect(dead_code, reason = "it counts while it lives")] Sending,
    );

    impl hyper::body::Body for Patient {
        type Data = Bytes;
        type Error = Error;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            context: &mut Context,
        ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
            self.0.as_mut().map_or(Poll::Ready(None), |body| {
                Pin::new(body).poll_frame(context).map_err(Error::from)
            })
        }

        fn is_end_stream(&self) -> bool {
            self.0.as_ref().is_none_or(Incoming::is_end_stream)
        }

        fn size_hint(&self) -> SizeHint {
            self.0.as_ref().map(Incoming::size_hint).unwrap_or_default()
        }
    }

    impl Drop for Patient {
        fn drop(&mut self) {
            if let (Some(mut rest), Ok(runtime)) =
                (self.0.take().filter(|it| !it.is_end_stream()), Handle::try_current())
            {
                runtime.spawn(async move {
                    timeout(PATIENCE, async { while let Some(Ok(_)) = rest.frame().await {} }).await
                });
            }
        }
    }

    Patient(Some(body), sending).boxed_unsync()
}

/// Passes a message's headers through `sieve`.
pub fn sift_headers(headers: &mut HeaderMap, sieve: &mut Sieve) -> Result<(), Error> {
    for (name, value) in headers.iter_mut() {
        if swap(&sieve.swaps, name.as_ref()) != name.as_str().as_bytes() {
            return Err("a header is named after a secret".into());
        }
        if let Some((_, credentials)) = value.to_str().ok().and_then(basic_credentials) {
            sieve.pass(credentials.as_bytes(), true).map_err(Answer::from)?;
        }
        let line = sieve
            .pass(&[name.as_str().as_bytes(), b": ", value.as_bytes()].concat(), true)
            .map_err(Answer::from)?;
        *value = HeaderValue::from_bytes(&line[name.as_str().len() + 2..])?;
    }
    Ok(())
}

/// The body as it may go on, with `headers` made to fit. If `sieve` has to look at it, it goes on
/// decoded. `None` if its encoding is one that cannot be looked into.
pub async fn sift(
    headers: &mut HeaderMap,
    mut body: Body,
    mut sieve: Sieve,
) -> Option<Result<Body, Error>> {
    if !sieve.looks() || body.is_end_stream() {
        return Some(Ok(body));
    }
    let is_small =
        encodings(headers).is_empty() && body.size_hint().exact().is_some_and(|size| size <= SMALL);
    body = decoded(headers, body).ok()?;
    if is_small && headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(FORM)) {
        body = match sift_form(body, &mut sieve).await {
            Ok(form) => form,
            failed => return Some(failed),
        };
    }
    if !sieve.swaps.is_empty() {
        headers.remove(CONTENT_LENGTH);
        headers.remove(TRANSFER_ENCODING);
    }
    let body = sifted(body, sieve);
    Some(if is_small {
        body.collect().await.map(|it| it.map_err(Error::from).boxed_unsync())
    } else {
        Ok(body)
    })
}

async fn sift_form(body: Body, sieve: &mut Sieve) -> Result<Body, Error> {
    let form = body.collect().await?.to_bytes();
    sift_escaped(&form, sieve).map(|()| whole(form))
}

/// Looks at what a query or form says, behind its escapes.
pub fn sift_escaped(text: &[u8], sieve: &mut Sieve) -> Result<(), Error> {
    let spaced: Vec<_> = text.iter().map(|byte| if *byte == b'+' { b' ' } else { *byte }).collect();
    let decoded = percent_encoding::percent_decode(&spaced).collect::<Vec<_>>();
    sieve
        .pass(&[text, b"\n", &decoded].concat(), true)
        .map(drop)
        .map_err(|denial| Answer::from(denial).into())
}

fn sifted(body: Body, mut sieve: Sieve) -> Body {
    let frames =
        BodyStream::new(body).map_ok(Some).chain(stream::iter([Ok(None)])).flat_map(move |frame| {
            let sift = |frame: Option<Frame<Bytes>>| {
                let data = frame.as_ref().and_then(Frame::data_ref);
                let passed =
                    sieve.pass(data.map_or(&[], |it| it), data.is_none()).map_err(Answer::from)?;
                let mut trailers = frame.and_then(|it| it.into_trailers().ok());
                trailers.iter_mut().try_for_each(|it| sift_headers(it, &mut sieve))?;
                let data = (!passed.is_empty()).then(|| Frame::data(passed.into()));
                Ok(data.into_iter().chain(trailers.map(Frame::trailers)).map(Ok).collect())
            };
            stream::iter(frame.and_then(sift).unwrap_or_else(|error| vec![Err(error)]))
        });
    StreamBody::new(frames).boxed_unsync()
}

/// Counts a request's body against the upload limit as it leaves.
pub fn counted(body: Body, connection: Arc<Connection>) -> Body {
    let count = move |frame: Result<Frame<Bytes>, Error>| {
        let frame = frame?;
        let size = frame.data_ref().map(Bytes::len).or(frame.trailers_ref().map(size_of_headers));
        connection.spend(size.unwrap_or(0)).map_err(Answer::from)?;
        Ok(frame)
    };
    StreamBody::new(BodyStream::new(body).map(count)).boxed_unsync()
}

pub fn size_of_headers(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum()
}
