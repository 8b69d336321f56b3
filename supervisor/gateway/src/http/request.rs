//! What a request has to pass before it leaves.

use std::sync::Arc;

use agent_run_policy::Judgement;
use agent_run_policy::net::UrlPath;
use agent_run_policy::quota::Resource;
use agent_run_recorder::{Action, Detail};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Request, StatusCode, Uri, Version};

use super::Session;
use super::body::{self, Body};
use super::errand::Errand;
use super::refusal::{Answer, Refusal};
use crate::Connection;
use crate::sieve::Sieve;

/// Headers by which some servers let a request be another than it says.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];
pub const PATH_OVERRIDES: [&str; 2] = ["x-original-url", "x-rewrite-url"];

/// What is needed to deliver a request's answer.
pub struct Admitted {
    /// Under the policy that has judged the request.
    pub connection: Arc<Connection>,
    /// As the record names it.
    pub target: String,
    pub websocket: bool,
    pub errand: Errand,
}

impl Session {
    /// `raw` is the head as it arrived.
    pub(super) async fn admit(
        &self,
        request: Request<Incoming>,
        raw: &[u8],
    ) -> Result<(Request<Body>, Admitted), Refusal> {
        let (mut head, body) = request.into_parts();
        let connection = &self.connection.latest();
        let body = body::from_agent(body, connection.passage.sending());
        let gateway = &connection.gateway;
        // With no query, which is where tokens go.
        let target = format!("{} {}{}", head.method, connection.destination, head.uri.path());
        let refuse = |judgement: Judgement| {
            connection.decide(Action::Request, &target, judgement.clone());
            Refusal::from(judgement)
        };
        if let Some(why) = ambiguity(&head, raw) {
            refuse(Judgement::wall(why));
            return Err(Refusal::new(StatusCode::BAD_REQUEST, why));
        }
        if let Some(why) = connection.misdirection(&head) {
            return Err(refuse(Judgement::wall(&why)));
        }
        let judgement = connection.permit(&mut head).await?;
        if judgement.blocks(gateway.policy.audits()) {
            return Err(refuse(judgement));
        }
        let websocket = head
            .headers
            .get(header::UPGRADE)
            .is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"));
        if !websocket {
            // After any other upgrade, such as to HTTP/2, no further request could be judged.
            head.headers.remove(header::UPGRADE);
        }

        let mut sieve = Sieve::new(connection, &target, true);
        if sieve.looks() {
            body::sift_escaped(head.uri.to_string().as_bytes(), &mut sieve)?;
            body::sift_headers(&mut head.headers, &mut sieve)?;
        }
        if sieve.looks() || gateway.secrets.any_goes_to(&connection.destination) {
            head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        }
        let size = body.size_hint().lower();
        let body = body::sift(&mut head.headers, body, sieve).await;
        let body = body.ok_or_else(|| refuse(Judgement::wall(body::ENCODED)))??;
        let (mut body, errand) = connection.errand(&mut head, body, &target).await?;
        if !body.is_end_stream()
            && !head.headers.contains_key(header::CONTENT_LENGTH)
            && head.version == Version::HTTP_11
        {
            head.headers
                .entry(header::TRANSFER_ENCODING)
                .or_insert(HeaderValue::from_static("chunked"));
        }

        let head_size = (target.len()
            + head.uri.query().map_or(0, str::len)
            + body::size_of_headers(&head.headers)) as u64;
        let used = gateway
            .secrets
            .inject(&connection.destination, &mut head.headers, self.confidential)
            .await
            .map_err(refuse)?;
        if let Err(exceeded) = connection.charge(head_size, size) {
            refuse(exceeded.judgement.clone());
            return Err(Refusal::Answer(Answer::from(exceeded)));
        }
        if gateway.meters.count(Resource::Upload) && !body.is_end_stream() {
            body = body::counted(body, connection.clone());
        }
        connection.decide(Action::Request, &target, judgement);
        for secret in used {
            let detail =
                Detail { to: Some(connection.destination.to_string()), ..Detail::default() };
            connection.passage.witness.saw(Action::Secret, &secret.name, secret.grant(), detail);
        }
        Ok((
            Request::from_parts(head, body),
            Admitted { connection: connection.clone(), target, websocket, errand },
        ))
    }
}

impl Connection {
    /// Judges the request, and asks a person if a rule says so. Fails only if they refuse.
    async fn permit(&self, head: &mut Parts) -> Result<Judgement, Refusal> {
        let mut judgement = self.settled(self.judge(head));
        if !judgement.needs_answer(self.gateway.policy.audits()) {
            return Ok(judgement);
        }
        // The path has been normalised, and what is shown is what is sent.
        let shown = format!("{} {}{}", head.method, self.destination, head.uri.path());
        if self.passage.witness.ask(Action::Request, &shown, judgement.clone()).await {
            return Ok(judgement.approved());
        }
        judgement.reason.insert_str(0, "not approved: ");
        Err(judgement.into())
    }

    /// Counts a request and its head, if its body will fit too.
    fn charge(&self, head_size: u64, body_size: u64) -> Result<(), crate::meter::Exceeded> {
        let meters = &self.gateway.meters;
        meters.admit(Resource::Upload, head_size.saturating_add(body_size))?;
        meters.take(Resource::Requests, 1)?;
        meters.take(Resource::Upload, head_size)
    }

    /// Why the request is for some other host than the one that was allowed.
    fn misdirection(&self, head: &Parts) -> Option<String> {
        let header =
            head.headers.get(header::HOST).map(|it| Authority::try_from(it.as_bytes()).ok());
        let mut claims = header.into_iter().chain(head.uri.authority().cloned().map(Some));
        let is_ours = |it: &Authority| self.may_claim(it.host()) && !it.as_str().contains('@');
        let other = claims.find(|claim| !claim.as_ref().is_some_and(is_ours));
        let other = other.map(|claim| {
            format!("its Host is {}", claim.as_ref().map_or("malformed", Authority::as_str))
        });
        other.or((head.method == Method::CONNECT).then(|| "it asks for a tunnel".into()))
    }

    /// Also rewrites the path to the one that was judged.
    fn judge(&self, head: &mut Parts) -> Judgement {
        let (net, connection) = (&self.gateway.policy.net, self);
        if !net.judges_requests(&connection.destination, &connection.client) {
            return net.judge(&connection.destination, &connection.client);
        }
        let normalised = UrlPath::parse(head.uri.path()).and_then(|path| {
            let mut uri = head.uri.clone().into_parts();
            let query = head.uri.query().map_or_default(|query| format!("?{query}"));
            uri.path_and_query = Some(format!("{}{query}", path.normal).parse().ok()?);
            Some((Uri::from_parts(uri).ok()?, path))
        });
        let Some((uri, path)) = normalised else {
            return Judgement::wall("its path cannot be judged");
        };
        head.uri = uri;
        PATH_OVERRIDES.iter().for_each(|name| _ = head.headers.remove(*name));
        let judge = |method: &str| {
            net.judge_request(&connection.destination, &connection.client, method, &path)
        };
        let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
        let denial =
            overrides.map(|it| judge(it.to_str().unwrap_or("?").trim())).find(|it| !it.allowed);
        // A person would be shown the method that it pretends to have.
        denial.map_or_else(|| judge(head.method.as_str()), |it| Judgement { asks: false, ..it })
    }
}

/// Why two parsers could disagree about where the request ends, or whom it is for.
fn ambiguity(head: &Parts, raw: &[u8]) -> Option<&'static str> {
    let encodings: Vec<_> = head.headers.get_all(header::TRANSFER_ENCODING).iter().collect();
    let mut lines = raw
        .trim_ascii_start()
        .split(|byte| *byte == b'\n')
        .take_while(|line| !line.trim_ascii().is_empty());
    let has_length = |line: &[u8]| {
        line.get(..15).is_some_and(|name| name.eq_ignore_ascii_case(b"content-length:"))
    };
    match encodings[..] {
        _ if head.headers.get_all(header::HOST).iter().count() > 1 => {
            Some("it has several Host headers")
        }
        [] => None,
        _ if lines.any(has_length) => Some("it has both a Content-Length and a Transfer-Encoding"),
        [only] if only.as_bytes().eq_ignore_ascii_case(b"chunked") => None,
        _ => Some("its Transfer-Encoding is not plainly chunked"),
    }
}
