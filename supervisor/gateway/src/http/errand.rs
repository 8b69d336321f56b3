//! Finding the calls of models and of tools among requests.

use agent_run_policy::Judgement;
use agent_run_policy::models::Format;
use agent_run_recorder::Action;
use hyper::body::Body as _;
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};
use serde_json::json;

use super::body::{self, Body};
use super::gather::{Gathered, gather};
use super::refusal::{Answer, Refusal};
use super::request::PATH_OVERRIDES;
use crate::mcp::{McpMessage, McpServer, may_be_json, may_spell};
use crate::meter::Exceeded;
use crate::model::{Reply, Route};
use crate::referee::excuse;
use crate::{Connection, Referee};

/// What reads a request's answer.
pub enum Errand {
    None,
    Model(Box<Reply>),
    /// Unless the request `is_rpc`, only a stream of events can hold a listing.
    Mcp {
        server: Box<McpServer>,
        is_rpc: bool,
    },
}

impl Errand {
    pub fn leaves(&mut self) {
        if let Errand::Model(reply) = self {
            reply.set_owed(true);
        }
    }
}

impl Connection {
    /// The body that may go on, with `head` made to fit.
    pub(super) async fn errand(
        &self,
        head: &mut Parts,
        body: Body,
        target: &str,
    ) -> Result<(Body, Errand), Refusal> {
        let policy = &self.gateway.policy;
        let (format, mcp) =
            (policy.models.format(&self.destination), policy.tools.mcp_at(&self.destination));
        if format.is_none() && mcp.is_none() {
            return Ok((body, Errand::None));
        }
        let referee = Referee::new(self.gateway.clone(), self.passage.witness.clone());
        match format {
            Some(format) => Box::pin(self.model_errand(referee, format, head, body, target)).await,
            None => Box::pin(self.mcp_errand(referee, head, body)).await,
        }
    }

    async fn model_errand(
        &self,
        referee: Referee,
        format: Format,
        head: &mut Parts,
        body: Body,
        target: &str,
    ) -> Result<(Body, Errand), Refusal> {
        let policy = &self.gateway.policy;
        let unread = |why: &str, body| match policy.models.bind() || policy.tools.bind() {
            true => Err(in_format(
                format,
                referee.deny(Action::Request, target, Judgement::wall(why)).into(),
            )),
            false => Ok((body, Errand::None)),
        };
        PATH_OVERRIDES.iter().for_each(|name| _ = head.headers.remove(*name));
        let only_fetches = (head.method.is_safe() || head.method == Method::DELETE)
            && body.is_end_stream()
            && !head.headers.contains_key(header::UPGRADE);
        let endpoint = match Route::of(head.uri.path(), only_fetches) {
            Route::Call(endpoint) => endpoint,
            Route::Free => return Ok((body, Errand::None)),
            Route::Unknown => {
                return unread("it may use a model in a way that cannot be metered", body);
            }
        };
        let bytes = match gather(&mut head.headers, body, may_be_json).await? {
            Gathered::Whole(bytes) => bytes,
            Gathered::Unwanted(body) => return unread("its body is not JSON", body),
            Gathered::Unread(why, body) => return unread(why, body),
        };
        match endpoint.read(bytes.clone()) {
            Ok(order) => {
                let placed = order.place(&referee, &self.destination).await;
                let (bytes, reply) = placed.map_err(|refusal| in_format(format, refusal))?;
                Ok((body::sized(&mut head.headers, bytes), Errand::Model(reply.into())))
            }
            Err(why) => unread(&why, body::whole(bytes)),
        }
    }

    /// Any request may be MCP's: servers differ in how far they heed its method, path and type.
    async fn mcp_errand(
        &self,
        referee: Referee,
        head: &mut Parts,
        body: Body,
    ) -> Result<(Body, Errand), Refusal> {
        let server =
            Box::new(McpServer::new(referee, self.destination.to_string(), head.uri.path()));
        let unread = |why| Refusal::json(StatusCode::FORBIDDEN, server.unreadable(b"", why));
        let says = |name, word: &str| {
            let mut values = head.headers.get_all(name).iter().map(HeaderValue::as_bytes);
            values.any(|it| {
                String::from_utf8_lossy(it).to_lowercase().replace(['-', '_'], "").contains(word)
            })
        };
        if says(header::SEC_WEBSOCKET_PROTOCOL, "mcp") {
            return Err(unread("it asks for a WebSocket"));
        }
        if ["utf7", "utf16", "utf32"].iter().any(|charset| says(header::CONTENT_TYPE, charset)) {
            return Err(unread("it is not in UTF-8"));
        }
        // A client of the older transport ignores the body of a success, and would wait for ever.
        let heeds_answer =
            says(header::ACCEPT, "text/eventstream") || says(header::ACCEPT, "application/json");
        if body.is_end_stream() {
            return Ok((body, Errand::Mcp { server, is_rpc: false }));
        }
        let bytes = match gather(&mut head.headers, body, may_be_json).await? {
            Gathered::Whole(bytes) => bytes,
            Gathered::Unwanted(body) => return Ok((body, Errand::None)),
            Gathered::Unread(why, _) => return Err(unread(why)),
        };
        let message =
            server.read(&bytes).map_err(|error| Refusal::json(StatusCode::BAD_REQUEST, error))?;
        if let McpMessage::Call(call) = message {
            let status = if heeds_answer { StatusCode::OK } else { StatusCode::FORBIDDEN };
            server.judge(&call).await.map_err(|error| Refusal::json(status, error))?;
        }
        let is_rpc = may_spell(&bytes, "jsonrpc");
        Ok((body::sized(&mut head.headers, bytes), Errand::Mcp { server, is_rpc }))
    }
}

/// An error as the provider would give it, so that its SDK shows the reason, and retries only a rate.
fn in_format(format: Format, refusal: Exceeded) -> Refusal {
    let message = excuse("this request", &refusal);
    let (kind, code, status) = match refusal.retry_after {
        Some(_) => ("rate_limit_error", 429, "RESOURCE_EXHAUSTED"),
        None => ("permission_error", 403, "PERMISSION_DENIED"),
    };
    let error = match format {
        Format::Anthropic => {
            json!({ "type": "error", "error": { "type": kind, "message": message } })
        }
        Format::OpenAi => {
            json!({ "error": { "type": kind, "message": message, "param": null, "code": null } })
        }
        Format::Gemini => {
            json!({ "error": { "code": code, "status": status, "message": message } })
        }
    };
    Refusal::Answer(Answer::from(refusal).with_json(error))
}
