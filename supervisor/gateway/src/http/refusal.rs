//! The answers that the gateway gives itself.

use std::fmt;
use std::time::Duration;

use agent_run_policy::{Judgement, printable};
use hyper::{Response, StatusCode, header};
use serde_json::Value;

use super::body::{self, Body, Error};
use crate::meter::Exceeded;

#[derive(Clone, Debug)]
pub struct Answer {
    status: StatusCode,
    lines: Vec<String>,
    retry_after: Option<Duration>,
    /// The body, for a client that expects JSON.
    json: Option<String>,
}

pub enum Refusal {
    Answer(Answer),
    /// The connection failed, and there is nothing to say that the client would not see for itself.
    Failure(Error),
}

impl Refusal {
    pub fn new(status: StatusCode, why: impl Into<String>) -> Refusal {
        Refusal::Answer(Answer { status, lines: vec![why.into()], retry_after: None, json: None })
    }

    pub fn json(status: StatusCode, body: Value) -> Refusal {
        Refusal::Answer(Answer::json(status, body))
    }

    pub fn into_response(self) -> Result<Response<Body>, Error> {
        let Answer { status, lines, retry_after, json } = match self {
            Refusal::Answer(answer) => answer,
            Refusal::Failure(error) => return Err(error),
        };
        let kind = if json.is_some() { "application/json" } else { "text/plain; charset=utf-8" };
        let mut response = Response::builder().status(status).header(header::CONTENT_TYPE, kind);
        if let Some(wait) = retry_after {
            response = response.header(header::RETRY_AFTER, wait.as_secs());
        }
        let text =
            || lines.iter().map(|line| format!("agent-run: {}\n", printable(line))).collect();
        Ok(response.body(body::whole(json.unwrap_or_else(text).into()))?)
    }
}

impl Answer {
    pub fn json(status: StatusCode, body: Value) -> Answer {
        Answer { status, lines: Vec::new(), retry_after: None, json: None }.with_json(body)
    }

    pub fn with_json(self, body: Value) -> Answer {
        Answer { json: Some(body.to_string()), ..self }
    }
}

impl From<Judgement> for Answer {
    fn from(Judgement { rule, reason, fix, .. }: Judgement) -> Answer {
        let fixes = fix
            .iter()
            .flat_map(|fix| fix.lines())
            .map(|line| format!("the user can allow it with: {line}"));
        let lines = [format!("the policy denies this request: {rule}: {reason}")]
            .into_iter()
            .chain(fixes)
            .collect();
        Answer { status: StatusCode::FORBIDDEN, lines, retry_after: None, json: None }
    }
}

impl From<Exceeded> for Answer {
    fn from(Exceeded { judgement, retry_after, .. }: Exceeded) -> Answer {
        let status = if retry_after.is_some() {
            StatusCode::TOO_MANY_REQUESTS
        } else {
            StatusCode::FORBIDDEN
        };
        Answer { status, retry_after, ..judgement.into() }
    }
}

impl From<Judgement> for Refusal {
    fn from(judgement: Judgement) -> Refusal {
        Refusal::Answer(judgement.into())
    }
}

/// A body that is refused fails with its answer.
impl From<Error> for Refusal {
    fn from(error: Error) -> Refusal {
        error.downcast::<Answer>().map_or_else(Refusal::Failure, |answer| Refusal::Answer(*answer))
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.lines.join("; "))
    }
}

impl std::error::Error for Answer {}
