//! Forwarding HTTP, one judged request at a time. Each is parsed and written anew, so the server
//! never sees framing of the agent's choosing.

mod body;
mod refusal;
mod request;
mod response;
mod websocket;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::task::JoinHandle;
use tokio_util::io::InspectReader;

use crate::connection::Stream;
use crate::{Connection, lock};
use body::{Body, Error};
use refusal::{Answer, Refusal};

const MAX_HEAD: usize = 64 << 10;
/// How long a connection may sit between requests, or within a request's head.
const IDLE: Duration = Duration::from_secs(300);
const MAX_STREAMS: u32 = 128;

pub struct Upstream {
    /// Or why it cannot be trusted.
    pub stream: io::Result<Box<dyn Stream>>,
    /// Whether both sides speak HTTP/2.
    pub multiplexed: bool,
    /// Whether nobody can listen in on it.
    pub confidential: bool,
}

enum Sender {
    One(tokio::sync::Mutex<client::conn::http1::SendRequest<Body>>),
    Two(client::conn::http2::SendRequest<Body>),
    Broken(String),
}

/// What the requests of one connection share.
struct Session {
    connection: Arc<Connection>,
    sender: Sender,
    confidential: bool,
    /// The bytes of the request that is arriving. The parser drops a header that makes it ambiguous.
    arriving: Mutex<Option<Vec<u8>>>,
    /// What the connection has turned into.
    websocket: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

impl Connection {
    pub(crate) async fn forward(
        self: Arc<Self>,
        agent: Box<dyn Stream>,
        upstream: Upstream,
    ) -> io::Result<()> {
        let Upstream { stream, multiplexed, confidential } = upstream;
        let (sender, closed) = match stream {
            Ok(stream) if multiplexed => {
                let builder = client::conn::http2::Builder::new(TokioExecutor::new());
                let (sender, driver) = Box::pin(builder.handshake(TokioIo::new(stream)))
                    .await
                    .map_err(io::Error::other)?;
                (Sender::Two(sender), Some(tokio::spawn(driver)))
            }
            Ok(stream) => {
                let mut builder = client::conn::http1::Builder::new();
                let (sender, driver) = builder
                    .preserve_header_case(true)
                    .writev(true)
                    .handshake(TokioIo::new(stream))
                    .await
                    .map_err(io::Error::other)?;
                (Sender::One(sender.into()), Some(tokio::spawn(driver.with_upgrades())))
            }
            Err(error) => (Sender::Broken(error.to_string()), None),
        };
        // A server that has hung up is passed on as one, and the client then connects again.
        let upstream_closed = async { Some(closed?.await) };
        let arriving = Mutex::new((!multiplexed).then(Vec::new));
        let session = Arc::new(Session {
            connection: self,
            sender,
            confidential,
            arriving,
            websocket: Mutex::default(),
        });
        let (tap, (reader, writer)) = (session.clone(), tokio::io::split(agent));
        let agent = TokioIo::new(tokio::io::join(
            InspectReader::new(reader, move |bytes| tap.overhear(bytes)),
            writer,
        ));
        let service =
            hyper::service::service_fn(|request| Box::pin(session.clone().exchange(request)));

        macro_rules! serve {
            ($serving:expr) => {{
                let mut serving = Box::pin($serving);
                tokio::select! {
                    biased;
                    served = &mut serving => served,
                    Some(_) = upstream_closed => {
                        serving.as_mut().graceful_shutdown();
                        serving.await
                    }
                }
            }};
        }
        let served = if multiplexed {
            let mut builder = server::conn::http2::Builder::new(TokioExecutor::new());
            builder
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD as u32)
                .auto_date_header(false);
            serve!(builder.serve_connection(agent, service))
        } else {
            let mut builder = server::conn::http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_header_size(MAX_HEAD);
            builder.half_close(true).preserve_header_case(true).auto_date_header(false);
            serve!(builder.serve_connection(agent, service).with_upgrades())
        };
        let websocket = lock(&session.websocket).take();
        match websocket {
            Some(relaying) => relaying.await?,
            None => served.map_err(io::Error::other),
        }
    }
}

impl Session {
    fn overhear(&self, bytes: &[u8]) {
        if let Some(head) = lock(&self.arriving).as_mut() {
            head.extend(&bytes[..bytes.len().min(MAX_HEAD - head.len())]);
        }
    }

    /// An error drops the connection, as the server has done.
    async fn exchange(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Body>, Error> {
        let head = lock(&self.arriving).take();
        let upgrade = hyper::upgrade::on(&mut request);
        let answer = async {
            let (request, admitted) =
                self.admit(request, head.as_deref().unwrap_or_default()).await?;
            let response = self.send(request).await?;
            self.deliver(response, admitted, upgrade).await
        };
        let answer = answer.await.or_else(Refusal::into_response);
        *lock(&self.arriving) = head.map(|_| Vec::new());
        answer
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Refusal> {
        // HTTP/2 does not say why a body failed, and it may have been refused on its way.
        let refused = Arc::new(Mutex::new(None));
        let noted = refused.clone();
        let note = move |error: Error| {
            *lock(&noted) = error.downcast_ref::<Answer>().cloned();
            error
        };
        let request = request.map(|body| body.map_err(note).boxed_unsync());
        let sent = match &self.sender {
            Sender::One(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await.map_err(Error::from)?;
                sender.send_request(request).await
            }
            Sender::Two(sender) => sender.clone().send_request(request).await,
            Sender::Broken(why) => {
                return Err(Refusal::new(
                    StatusCode::BAD_GATEWAY,
                    format!("TLS with {} failed: {why}", self.connection.destination),
                ));
            }
        };
        sent.map_err(|error| {
            lock(&refused).take().map_or(Refusal::Failure(error.into()), Refusal::Answer)
        })
    }
}
