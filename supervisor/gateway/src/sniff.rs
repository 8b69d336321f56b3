//! Telling from a connection's first bytes what it speaks.

use std::io;
use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};

use crate::dial::GIVE_UP;

/// How long a word with no line end may be the start of a request, before it is taken for a message.
const HESITATION: Duration = Duration::from_millis(200);
const MAX_OPENING: usize = 64 << 10;
const HANDSHAKE: u8 = 0x16;

pub enum Speech {
    Tls {
        server_name: Option<String>,
        protocols: Vec<Vec<u8>>,
    },
    Http {
        multiplexed: bool,
    },
    /// It begins like TLS, and does not say whom it is for.
    Garbled,
    Other,
}

/// Returns what has been read from `agent` too.
pub async fn sniff(agent: &mut TcpStream, upstream: &TcpStream) -> io::Result<(Speech, Vec<u8>)> {
    let (mut opening, mut peeked) = (Vec::with_capacity(2048), [0]);
    tokio::select! {
        biased;
        read = agent.read_buf(&mut opening) => read?,
        // Some servers speak first, and no web server does.
        _ = upstream.peek(&mut peeked) => return Ok((Speech::Other, opening)),
    };
    let is_tls = opening.first() == Some(&HANDSHAKE);
    let deadline = Instant::now() + if is_tls { GIVE_UP } else { HESITATION };
    let (mut acceptor, mut parsed) = (None, 0);
    loop {
        let known = if is_tls {
            hello(acceptor.get_or_insert_with(Box::<Acceptor>::default), &opening[parsed..])
        } else {
            request_line(&opening)
        };
        parsed = opening.len();
        if let Some(speech) = known {
            // A copy, since it is kept as long as the connection.
            return Ok((speech, opening.to_vec()));
        }
        if parsed > MAX_OPENING
            || timeout_at(deadline, agent.read_buf(&mut opening)).await.unwrap_or(Ok(0))? == 0
        {
            return Ok((if is_tls { Speech::Garbled } else { Speech::Other }, opening));
        }
    }
}

fn hello(acceptor: &mut Acceptor, mut fresh: &[u8]) -> Option<Speech> {
    while !fresh.is_empty() {
        let Ok(accepted) = acceptor
            .read_tls(&mut fresh)
            .map_err(drop)
            .and_then(|_| acceptor.accept().map_err(drop))
        else {
            return Some(Speech::Garbled);
        };
        if let Some(hello) = accepted.as_ref().map(|it| it.client_hello()) {
            let protocols = hello.alpn().into_iter().flatten().map(Vec::from).collect();
            return Some(Speech::Tls {
                server_name: hello.server_name().map(String::from),
                protocols,
            });
        }
    }
    None
}

fn request_line(opening: &[u8]) -> Option<Speech> {
    let mut line = FirstLine::default();
    line.feed(opening);
    match line {
        FirstLine::Request => {
            Some(Speech::Http { multiplexed: opening.starts_with(b"PRI * HTTP/2") })
        }
        FirstLine::Open(_) if looks_like_method(opening) => None,
        _ => Some(Speech::Other),
    }
}

pub fn looks_like_method(opening: &[u8]) -> bool {
    let word = opening.split(|byte| *byte == b' ').next().unwrap_or_default();
    !word.is_empty() && word.iter().all(u8::is_ascii_uppercase)
}

/// Watches the first line that is not blank, however slowly it comes, for the mark of HTTP.
#[derive(PartialEq, Eq)]
pub enum FirstLine {
    /// With its latest bytes.
    Open([u8; 7]),
    Request,
    Other,
}

impl Default for FirstLine {
    fn default() -> FirstLine {
        FirstLine::Open([0; 7])
    }
}

impl FirstLine {
    pub fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let FirstLine::Open(latest) = self else { return };
            match byte {
                b'\r' | b'\n' if *latest == [0; 7] => {}
                b'\n' | 0 => *self = FirstLine::Other,
                _ => {
                    latest.rotate_left(1);
                    latest[6] = byte.to_ascii_uppercase();
                    if matches!(latest, [b' ' | b'\t', b'H', b'T', b'T', b'P', b'/', _]) {
                        *self = FirstLine::Request;
                    }
                }
            }
        }
    }
}
