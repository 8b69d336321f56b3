//! Opening TLS: one session with the real server, and another with the agent.

use std::io;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Connection;
use crate::connection::Stream;
use crate::dial::GIVE_UP;
use crate::http::Upstream;

const HTTP_1: &[u8] = b"http/1.1";
const HTTP_2: &[u8] = b"h2";

impl Connection {
    /// The server chooses among the protocols that the agent `offered`, and both sessions speak that.
    /// If the server cannot be trusted, the agent's session is still made, to tell it why.
    pub(crate) async fn open_tls(
        &self,
        agent: Box<dyn Stream>,
        upstream: TcpStream,
        mut offered: Vec<Vec<u8>>,
    ) -> io::Result<(Box<dyn Stream>, Upstream)> {
        let authority = self.gateway.authority.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let host = self.destination.host.to_string();
        let name = if ["127.0.0.1", "::1"].contains(&host.as_str()) { "localhost" } else { &host };
        offered.retain(|it| it == HTTP_1 || it == HTTP_2);
        let mut config = authority.client.clone();
        config.alpn_protocols.clone_from(&offered);
        let connecting = TlsConnector::from(Arc::new(config))
            .connect(ServerName::try_from(name.to_owned()).map_err(io::Error::other)?, upstream);
        let upstream =
            timeout(GIVE_UP, connecting).await.unwrap_or_else(|elapsed| Err(elapsed.into()));

        let protocol = match &upstream {
            Ok(session) => session.get_ref().1.alpn_protocol().map(Vec::from),
            Err(_) => offered.pop(),
        };
        let config = authority.impersonate(&host, protocol.as_deref()).map_err(io::Error::other)?;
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
}
