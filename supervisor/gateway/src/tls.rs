//! Opening TLS: one session with the real server, and another with the agent.

use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Connection;
use crate::connection::Stream;
use crate::dial::GIVE_UP;
use crate::http::Upstream;
use crate::sniff::{FirstLine, looks_like_method};

const PEEKED: usize = 256;
const PIECE: usize = 16 << 10;
const HTTP_1: &[u8] = b"http/1.1";
const HTTP_2: &[u8] = b"h2";

/// An idle HTTP/2 connection takes twice the memory. Clients with more than this many make no use of
/// its streams, and get HTTP/1.1 if they offer it.
static MULTIPLEXED: Semaphore = Semaphore::const_new(128);

/// Leaves in `offered` what the server is to choose from. The permit is for as long as that is HTTP/2.
pub(crate) fn narrow_offer(offered: &mut Vec<Vec<u8>>) -> Option<SemaphorePermit<'static>> {
    let permit = MULTIPLEXED.try_acquire().ok();
    let may_multiplex = permit.is_some() || !offered.iter().any(|it| it == HTTP_1);
    offered.retain(|it| it == HTTP_1 || (it == HTTP_2 && may_multiplex));
    permit
}

impl Connection {
    /// The server chooses among the protocols that the agent `offered`, and both sessions speak that.
    /// If the server cannot be trusted, the agent's session is still made, to tell it why.
    pub(crate) async fn open_tls(
        &self,
        agent: Box<dyn Stream>,
        upstream: Box<dyn Stream>,
        mut offered: Vec<Vec<u8>>,
    ) -> io::Result<(Box<dyn Stream>, Upstream)> {
        let authority = self.gateway.run.authority.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let host = &self.destination.host;
        let name = if host.is_localhost_address() { "localhost".into() } else { host.to_string() };
        let mut config = authority.client.clone();
        config.alpn_protocols.clone_from(&offered);
        let connecting = TlsConnector::from(Arc::new(config))
            .connect(ServerName::try_from(name).map_err(io::Error::other)?, upstream);
        let upstream =
            timeout(GIVE_UP, connecting).await.unwrap_or_else(|elapsed| Err(elapsed.into()));

        let protocol = match &upstream {
            Ok(session) => session.get_ref().1.alpn_protocol().map(Vec::from),
            Err(_) => offered.pop(),
        };
        let config = authority.impersonate(host, protocol.as_deref()).map_err(io::Error::other)?;
        let agent = timeout(GIVE_UP, TlsAcceptor::from(config).accept(agent)).await??;
        let stream = upstream.map(|session| Box::new(session) as Box<dyn Stream>);
        Ok((
            Box::new(agent),
            Upstream {
                stream,
                multiplexed: protocol.as_deref() == Some(HTTP_2),
                confidential: true,
            },
        ))
    }

    /// TLS that names no protocol may hold HTTP, or mail, or a database's. What is not HTTP is relayed.
    pub(crate) async fn forward_if_http(
        self: Arc<Self>,
        agent: Box<dyn Stream>,
        upstream: Upstream,
    ) -> io::Result<()> {
        let Upstream { stream: Ok(server), .. } = upstream else {
            return self.forward(agent, upstream).await;
        };
        let (mut agent, mut server, mut line) = (
            BufReader::with_capacity(PEEKED, agent),
            BufReader::with_capacity(1, server),
            FirstLine::default(),
        );
        tokio::select! {
            biased;
            first = agent.fill_buf() => line.feed(first?),
            _ = server.fill_buf() => {}
        }
        if line == FirstLine::Request
            || (line != FirstLine::Other && looks_like_method(agent.buffer()))
        {
            return self
                .forward(Box::new(agent), Upstream { stream: Ok(Box::new(server)), ..upstream })
                .await;
        }
        let _sending = self.passage.sending();
        let ((mut from_agent, mut to_agent), (mut from_server, mut to_server)) =
            (tokio::io::split(agent), tokio::io::split(server));
        let outbound = async {
            let mut piece = Vec::with_capacity(PIECE);
            while from_agent.read_buf(&mut piece).await? > 0 {
                self.spend(piece.len()).map_err(|_| io::ErrorKind::QuotaExceeded)?;
                to_server.write_all(&piece).await?;
                to_server.flush().await?;
                piece.clear();
            }
            to_server.shutdown().await
        };
        let inbound = async {
            tokio::io::copy(&mut from_server, &mut to_agent).await.and(to_agent.shutdown().await)
        };
        tokio::try_join!(outbound, inbound).map(drop)
    }
}
