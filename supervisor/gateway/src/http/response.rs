//! What an answer has to pass before the agent gets it.

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_util::task::AbortOnDropHandle;

use super::body::{self, Body, Error};
use super::refusal::Refusal;
use super::request::Admitted;
use super::{Session, websocket};
use crate::lock;
use crate::sieve::Sieve;

impl Session {
    /// `agent` is the agent's side of the connection, should this turn it into a WebSocket.
    pub(super) async fn deliver(
        &self,
        mut response: Response<Incoming>,
        admitted: Admitted,
        agent: OnUpgrade,
    ) -> Result<Response<Body>, Refusal> {
        let Admitted { connection, target, websocket, errand } = admitted;
        let upstream = hyper::upgrade::on(&mut response);
        let (mut head, body) = response.into_parts();
        if head.status == StatusCode::UNAUTHORIZED {
            connection.gateway.secrets.refused_by(&connection.destination);
        }
        let mut sieve = Sieve::new(&connection, &target, false);
        if sieve.looks() {
            // It is the server's own text too.
            head.extensions.remove::<ReasonPhrase>();
            body::sift_headers(&mut head.headers, &mut sieve)?;
        }
        let body =
            body::sift(&mut head.headers, body.map_err(Error::from).boxed_unsync(), sieve).await;
        let body = body.ok_or_else(|| {
            Refusal::new(
                StatusCode::BAD_GATEWAY,
                "the answer's content encoding cannot be looked into",
            )
        })??;
        let body = Box::pin(errand.read(&mut head, body)).await?;

        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            if !websocket {
                return Err(Refusal::new(
                    StatusCode::BAD_GATEWAY,
                    "the server switched to another protocol unasked",
                ));
            }
            let sending = connection.passage.sending();
            *lock(&self.websocket) = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                let _sending = sending;
                let (agent, upstream) =
                    tokio::try_join!(agent, upstream).map_err(std::io::Error::other)?;
                websocket::relay(&connection, &target, TokioIo::new(agent), TokioIo::new(upstream))
                    .await
            })));
        }
        Ok(Response::from_parts(head, body))
    }
}
