//! A request for a model, from its body to the reservation that lets it leave.

use std::collections::BTreeMap;

use agent_run_policy::models::{OPENAI_HOST, Price, Tokens};
use agent_run_policy::net::Destination;
use agent_run_policy::{Judgement, Policy, json};
use agent_run_recorder::{Action, Via};
use bytes::Bytes;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::bill::Quote;
use super::route::Endpoint;
use super::{Dialect, Reply, Terms, Unreadable, field, listed};
use crate::Referee;
use crate::meter::Exceeded;

/// What is reserved for an answer that has no bound. Where that does not fit, the request is given
/// one of the others, which are low enough for most models to accept.
const UNBOUNDED: [u64; 5] = [128_000, 16_384, 4096, 1024, 256];

/// An image or a document takes far fewer tokens than it has bytes.
const BYTES_PER_MEDIA_TOKEN: usize = 32;
const SMALLEST_MEDIA: usize = 64 << 10;

pub struct Order {
    dialect: &'static dyn Dialect,
    body: Bytes,
    model: String,
    /// Those that the provider may turn to besides.
    other_models: Vec<String>,
    /// A token of text is at least a byte.
    input: u64,
    terms: Terms,
}

impl Endpoint {
    pub fn read(self, body: Bytes) -> Result<Order, String> {
        let request =
            json::parse(&body).map_err(|error| format!("its body is not plain JSON: {error}"))?;
        let name =
            |it: &Value| Ok::<_, Unreadable>(it.as_str().ok_or("it names no model")?.to_owned());
        let in_body = field(&request, "model")?.as_str().map(String::from);
        // Servers differ in which of the two counts. Gemini's body repeats the path's.
        let also = in_body.clone().filter(|it| {
            self.model.as_ref().is_some_and(|model| model != it.trim_start_matches("models/"))
        });
        let model = self.model.or(in_body).ok_or("it names no model")?;
        let mut terms = self.dialect.terms(&request)?;
        terms.bound = if self.generates { terms.bound } else { Some(0) };
        let fallbacks = listed(&request, "fallbacks")?.iter().chain(listed(&request, "models")?);
        let advisers = terms.hosted.iter().filter_map(|(_, tool)| tool.get("model"));
        let others = fallbacks
            .map(|it| it.get("model").unwrap_or(it))
            .chain(advisers)
            .map(name)
            .chain(also.map(Ok));
        Ok(Order {
            dialect: self.dialect,
            model,
            other_models: others.collect::<Result<_, _>>()?,
            input: body.len().saturating_sub(media_discount(&request)) as u64,
            terms,
            body,
        })
    }
}

impl Order {
    /// The body that may leave, and what is to read the answer.
    pub async fn place(
        self,
        referee: &Referee,
        to: &Destination,
    ) -> Result<(Bytes, Reply), Exceeded> {
        let Order { dialect, mut body, model, other_models, input, mut terms } = self;
        let policy = referee.gateway().policy.clone();
        let judge = |policy: &Policy| match terms.is_deferred && policy.tools.bind() {
            true => {
                Judgement::wall("the tool calls of an answer in the background cannot be judged")
            }
            false => policy.models.judge(&model),
        };
        let judgement = referee.rule(Action::Model, &model, judge).await?;
        for other in &other_models {
            referee.rule(Action::Model, other, |it| it.models.judge(other)).await?;
        }
        for (tool, settings) in &terms.hosted {
            referee.call_tool(tool, settings, Via::Provider).await?;
        }

        let bounds = terms.bound.as_ref().map_or(&UNBOUNDED[..], std::slice::from_ref);
        let most = |bound: &u64| Tokens {
            input,
            output: bound.saturating_mul(terms.answers.unwrap_or(1)),
            ..Tokens::default()
        };
        let prices = other_models.iter().chain([&model]).filter_map(|it| policy.models.price(it));
        let quote =
            Quote { price: prices.reduce(Price::higher), to: to.to_string(), model, judgement };
        let (bill, chosen) =
            quote.reserve(referee, &Vec::from_iter(bounds.iter().map(most))).await?;

        let unwritable = |_| Judgement::wall("its body cannot be given a bound");
        if chosen > 0 {
            // OpenAI's reasoning models refuse the older name, and other servers ignore the newer.
            if terms.bound_at == ["max_tokens"] && to.is_called(OPENAI_HOST) {
                terms.bound_at = vec!["max_completion_tokens"];
            }
            body = with(&body, &terms.bound_at, bounds[chosen].into()).map_err(unwritable)?;
        }
        let asks_for_usage = terms.is_silent && policy.meters(to);
        if asks_for_usage {
            body = with(&body, &["stream_options", "include_usage"], true.into())
                .map_err(unwritable)?;
        }
        Ok((body, Reply::new(referee.clone(), dialect, bill, asks_for_usage)))
    }
}

/// By how many bytes the inline media in `value` overstate their tokens.
fn media_discount(value: &Value) -> usize {
    let discount = |(key, inner): (&String, &Value)| match inner.as_str() {
        Some(text) if key == "data" || text.starts_with("data:") => {
            let encoded = text.split_once(";base64,").map_or(text, |(_, encoded)| encoded);
            let is_encoded =
                encoded.bytes().all(|it| it.is_ascii_alphanumeric() || b"+/-_=".contains(&it));
            let beyond = if is_encoded { encoded.len().saturating_sub(SMALLEST_MEDIA) } else { 0 };
            beyond - beyond / BYTES_PER_MEDIA_TOKEN
        }
        _ => media_discount(inner),
    };
    match value {
        Value::Array(items) => items.iter().map(media_discount).sum(),
        Value::Object(fields) => fields.iter().map(discount).sum(),
        _ => 0,
    }
}

/// `object`, with `value` at `path`. Its other fields keep their bytes, since the order of a
/// schema's keys matters to a model.
fn with(object: &[u8], path: &[&str], value: Value) -> serde_json::Result<Bytes> {
    fn set(object: &[u8], path: &[&str], value: Value) -> serde_json::Result<Box<RawValue>> {
        let Some((key, rest)) = path.split_first() else { return to_raw_value(&value) };
        let fields: Option<BTreeMap<String, &RawValue>> = serde_json::from_slice(object)?;
        let mut fields = fields.unwrap_or_default();
        let inner = set(fields.get(*key).map_or("null", |it| it.get()).as_bytes(), rest, value)?;
        fields.insert((*key).into(), &inner);
        to_raw_value(&fields)
    }
    set(object, path, value).map(|it| Bytes::copy_from_slice(it.get().as_bytes()))
}
