//! A model's answer: what it says it used, and the tool calls in it.

use std::time::{Duration, Instant};

use agent_run_policy::{Judgement, json};
use agent_run_recorder::{Action, Via};
use serde_json::Value;

use super::bill::Bill;
use super::{Dialect, items};
use crate::referee::excuse;
use crate::sse::Event;
use crate::{MAX_MESSAGE, Referee};

/// The data that ends a stream of chat completions.
const DONE: &str = "[DONE]";

/// How often a client whose events are held is shown that the stream lives.
const SIGN_OF_LIFE: Duration = Duration::from_secs(10);

/// A dialect may stop looking once it has found one more.
pub const MAX_CALLS: usize = 1024;

pub struct Reply {
    referee: Referee,
    dialect: &'static dyn Dialect,
    model: String,
    /// Until the answer has ended.
    bill: Option<Bill>,
    /// Whether the gateway asked for the chunk with the usage, so that the client does not expect it.
    hides_usage: bool,
    /// The events from the first tool call on.
    held: Vec<(Event, Value)>,
    held_bytes: usize,
    last_sign: Instant,
}

impl Reply {
    pub(super) fn new(
        referee: Referee,
        dialect: &'static dyn Dialect,
        bill: Bill,
        hides_usage: bool,
    ) -> Reply {
        Reply {
            referee,
            dialect,
            model: bill.model().into(),
            bill: Some(bill),
            hides_usage,
            held: Vec::new(),
            held_bytes: 0,
            last_sign: Instant::now(),
        }
    }

    /// A call is owed from when it leaves, unless the provider turns it down.
    pub fn set_owed(&mut self, is_owed: bool) {
        self.bill.iter_mut().for_each(|bill| bill.is_owed = is_owed);
    }

    /// An error if the answer must not go on unread.
    pub fn unreadable(&self, why: &str) -> Result<(), Judgement> {
        let policy = &self.referee.gateway().policy;
        if policy.tools.bind() || policy.models.has_budget() {
            Err(self.refuse(why))
        } else {
            Ok(())
        }
    }

    fn refuse(&self, why: &str) -> Judgement {
        let judgement = Judgement::wall(&format!("its answer cannot be read: {why}"));
        self.referee.deny(Action::Model, &self.model, judgement)
    }

    fn hear(&mut self, messages: &[Value], bytes: usize) {
        if let Some(bill) = &mut self.bill {
            messages.iter().for_each(|message| self.dialect.hear(message, &mut bill.report));
            bill.received += bytes as u64;
        }
    }

    /// What is to go on in place of an answer that is one JSON value, if anything.
    pub async fn whole(mut self, body: &[u8]) -> Result<Option<Vec<u8>>, Judgement> {
        // Gemini streams as one list, unless it is asked for events.
        let (is_list, messages) = match json::parse(body) {
            Ok(Value::Array(messages)) => (true, messages),
            Ok(message) => (false, vec![message]),
            Err(error) => return self.unreadable(&error.to_string()).map(|()| None),
        };
        self.hear(&messages, body.len());
        let rewritten = self.judge(&messages).await?;
        let joined = rewritten.and_then(|mut it| if is_list { Some(it.into()) } else { it.pop() });
        Ok(joined.map(|it: Value| it.to_string().into()))
    }

    /// Writes what may go on now. Text streams, and a tool call waits for the end of the answer.
    pub fn event(&mut self, event: Event, out: &mut Vec<u8>) -> Result<(), Judgement> {
        let data = event.data.as_deref().unwrap_or_default().trim_ascii();
        let message = match data {
            [] => Value::Null,
            _ if data == DONE.as_bytes() => DONE.into(),
            _ => json::parse(data)
                .or_else(|it| self.unreadable(&it.to_string()).map(|()| Value::Null))?,
        };
        let messages = std::slice::from_ref(&message);
        self.hear(messages, event.size());
        if self.hides_usage && message["usage"].is_object() && items(&message["choices"]).is_empty()
        {
            return Ok(());
        }
        let waits = !self.held.is_empty() || !self.dialect.calls(messages).is_empty();
        if !waits || data.is_empty() || message["type"] == "ping" {
            event.write(out);
            return Ok(());
        }
        // Gemini's clients do not take comments.
        if self.last_sign.elapsed() > SIGN_OF_LIFE && message.get("candidates").is_none() {
            self.last_sign = Instant::now();
            out.extend(b":\n\n");
        }
        self.held_bytes += event.size();
        self.held.push((event, message));
        match self.held_bytes > MAX_MESSAGE {
            true => Err(self.refuse("its tool calls are too long")),
            false => Ok(()),
        }
    }

    /// Writes what was held. A stream that fails never gets here, and so its calls never go on.
    pub async fn end(mut self, out: &mut Vec<u8>) -> Result<(), Judgement> {
        let (events, messages): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.held).into_iter().unzip();
        match self.judge(&messages).await? {
            None => events.iter().for_each(|event| event.write(out)),
            Some(rewritten) => rewritten.iter().for_each(|message| event_of(message).write(out)),
        }
        Ok(())
    }

    /// `None` if the messages may go on as they are.
    async fn judge(&mut self, messages: &[Value]) -> Result<Option<Vec<Value>>, Judgement> {
        // Before a question can hold it up.
        self.bill = None;
        let mut calls = self.dialect.calls(messages);
        if calls.len() > MAX_CALLS {
            return Err(self.refuse("it has too many tool calls"));
        }
        for call in &mut calls {
            let called = self.referee.call_tool(&call.name, &call.arguments, Via::Reply).await;
            call.excuse =
                called.err().map(|it| excuse(&format!("this call of {}", call.name), &it));
        }
        let is_refused = calls.iter().any(|call| call.excuse.is_some());
        if calls.is_empty() || !(is_refused || self.referee.gateway().policy.tools.bind()) {
            return Ok(None);
        }
        let mut rewritten = messages.to_vec();
        self.dialect.rewrite(&mut rewritten, &calls);
        Ok(Some(rewritten).filter(|it| it != messages))
    }
}

/// Where events have names, each is named after its type.
fn event_of(message: &Value) -> Event {
    let name = message["type"].as_str().filter(|it| !it.contains(['\r', '\n']));
    let data = if message == DONE { DONE.into() } else { message.to_string() };
    Event {
        fields: name.map(|it| format!("event: {it}\n").into()).unwrap_or_default(),
        data: Some(data.into()),
    }
}
