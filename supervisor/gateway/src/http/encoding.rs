//! Undoing a body's content encodings, a piece at a time.

use std::io;

use async_compression::tokio::bufread::{BrotliDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder};
use futures_util::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::Frame;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use super::body::{Body, Error};

const PIECE: usize = 64 << 10;
const MAX_ENCODINGS: usize = 2;

pub fn encodings(headers: &HeaderMap) -> Vec<String> {
    let values =
        [CONTENT_ENCODING, TRANSFER_ENCODING].into_iter().flat_map(|it| headers.get_all(it));
    values
        .flat_map(|it| it.to_str().unwrap_or("?").split(','))
        .map(|it| it.trim().to_ascii_lowercase())
        .filter(|it| !["", "identity", "chunked", "aws-chunked"].contains(&it.as_str()))
        .collect()
}

/// The body without its encodings, and `headers` made to fit. Or else the body as it was.
pub fn decoded(headers: &mut HeaderMap, body: Body) -> Result<Body, Body> {
    let encodings = encodings(headers);
    let is_known = |it: &String| ["gzip", "x-gzip", "deflate", "br", "zstd"].contains(&it.as_str());
    if encodings.len() > MAX_ENCODINGS || !encodings.iter().all(is_known) {
        return Err(body);
    }
    if !encodings.is_empty() {
        [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING]
            .iter()
            .for_each(|it| _ = headers.remove(it));
    }
    Ok(encodings.iter().rev().fold(body, |body, encoding| decode(encoding, body)))
}

fn decode(encoding: &str, body: Body) -> Body {
    let encoded = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
    let decoded: Box<dyn AsyncRead + Send + Unpin> = match encoding {
        "deflate" => Box::new(ZlibDecoder::new(encoded)),
        "br" => Box::new(BrotliDecoder::new(encoded)),
        "zstd" => {
            // The window that RFC 9659 allows on the web, so that a frame cannot ask for more memory.
            let mut decoder = ZstdDecoder::with_params(
                encoded,
                &[async_compression::zstd::DParameter::window_log_max(23)],
            );
            decoder.multiple_members(true);
            Box::new(decoder)
        }
        _ => {
            let mut decoder = GzipDecoder::new(encoded);
            decoder.multiple_members(true);
            Box::new(decoder)
        }
    };
    // A small input can decode for a long time without ever waiting.
    let pieces = ReaderStream::with_capacity(decoded, PIECE).then(|piece| async {
        tokio::task::consume_budget().await;
        piece.map(Frame::data).map_err(Error::from)
    });
    StreamBody::new(pieces).boxed_unsync()
}
