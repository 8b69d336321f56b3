//! Forwarding HTTP, one judged request at a time. Each is parsed and written anew, so the server
//! never sees framing of the agent's choosing.

mod answer;
mod body;
mod encoding;
mod errand;
mod gather;
mod one;
mod refusal;
mod request;
mod response;
mod websocket;

use std::io;
use std::sync::{Arc, Mutex};

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio_util::task::AbortOnDropHandle;

use crate::connection::Stream;
use crate::shared::Shared;
use crate::{Connection, lock};
use body::{Body, Error};
use one::Line;
use refusal::{Answer, Refusal};

/// Awaits `serving`. A server that has hung up is passed on as one, and the client then connects
/// again. As a generic function, the compiler cannot show this to be `Send`.
macro_rules! until_closed {
    ($serving:expr, $driver:expr) => {
        tokio::select! {
            biased;
            served = $serving => served,
            Some(_) = async { Some($driver.as_mut()?.await) } => {
                $serving.graceful_shutdown();
                $serving.await
            }
        }
    };
}
use until_closed;

const MAX_HEAD: usize = 64 << 10;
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
    /// The bytes of the HTTP/1 head that is arriving. The parser drops a header that makes it ambiguous.
    arriving: Mutex<Option<Vec<u8>>>,
    /// What the connection has turned into.
    websocket: Mutex<Option<AbortOnDropHandle<io::Result<()>>>>,
}

impl Connection {
    pub(crate) async fn forward(
        self: Arc<Self>,
        agent: Box<dyn Stream>,
        upstream: Upstream,
    ) -> io::Result<()> {
        let Upstream { stream, multiplexed, confidential } = upstream;
        self.passage.set_parsed();
        let stream = stream.map_err(|error| error.to_string());
        if multiplexed {
            return Box::pin(self.forward_multiplexed(agent, stream, confidential)).await;
        }
        let (agent, server) = (Shared::new(agent), stream.map(|it| Shared::new(it).closing_last()));
        Line { connection: self, agent, server, confidential }.forward().await
    }

    async fn forward_multiplexed(
        self: Arc<Self>,
        agent: Box<dyn Stream>,
        server: Result<Box<dyn Stream>, String>,
        confidential: bool,
    ) -> io::Result<()> {
        let (sender, mut driver) = match server {
            Ok(server) => {
                let builder = client::conn::http2::Builder::new(TokioExecutor::new());
                let (sender, driver) = Box::pin(builder.handshake(TokioIo::new(server)))
                    .await
                    .map_err(io::Error::other)?;
                (Sender::Two(sender), Some(tokio::spawn(driver)))
            }
            Err(why) => (Sender::Broken(why), None),
        };
        let session = Session::new(self, sender, confidential);
        let service = hyper::service::service_fn(|it| Box::pin(session.clone().exchange(it)));
        let mut serving = Box::pin(
            server::conn::http2::Builder::new(TokioExecutor::new())
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD as u32)
                .auto_date_header(false)
                .serve_connection(TokioIo::new(agent), service),
        );
        until_closed!(serving.as_mut(), driver).map_err(io::Error::other)
    }
}

impl Session {
    fn new(connection: Arc<Connection>, sender: Sender, confidential: bool) -> Arc<Session> {
        let (arriving, websocket) = (Mutex::new(Some(Vec::new())), Mutex::default());
        Arc::new(Session { connection, sender, confidential, arriving, websocket })
    }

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
            let (request, mut admitted) =
                self.admit(request, head.as_deref().unwrap_or_default()).await?;
            if !matches!(self.sender, Sender::Broken(_)) {
                admitted.errand.leaves();
            }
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
