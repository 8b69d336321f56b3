//! Calls of models: judged and paid for on the way out, and their tool calls judged on the way back.
//!
//! Each provider's format is a [`Dialect`]. The rest is the same for all.

mod anthropic;
mod bill;
mod chat;
mod gemini;
mod order;
mod reply;
mod responses;
mod route;

use agent_run_policy::json;
use agent_run_policy::models::Tokens;
use serde_json::Value;

pub use reply::Reply;
pub use route::Route;

/// Why a request cannot be judged.
type Unreadable = &'static str;

/// A `message` is a whole answer, or one event of a streamed one.
trait Dialect: Sync {
    fn terms(&self, request: &Value) -> Result<Terms, Unreadable>;

    /// Notes what `message` says of the call's use.
    fn hear(&self, message: &Value, report: &mut Report);

    /// The calls for the client to make, as far as `messages` spell them out.
    fn calls(&self, messages: &[Value]) -> Vec<Call>;

    /// Puts each call's excuse, where it has one, in its place. `calls` came from `messages`.
    fn rewrite(&self, messages: &mut Vec<Value>, calls: &[Call]);
}

/// What a request asks for.
#[derive(Default)]
struct Terms {
    /// The most tokens in one answer.
    bound: Option<u64>,
    /// Where such a bound is written.
    bound_at: Vec<&'static str>,
    /// How many answers, if more than one.
    answers: Option<u64>,
    /// The tools that the provider is to run, each with its settings.
    hosted: Vec<(String, Value)>,
    /// Whether the answer is a stream that says nothing of its use, unless it is asked to.
    is_silent: bool,
    /// Whether the answer is to be fetched later.
    is_deferred: bool,
}

#[derive(Default)]
struct Report {
    tokens: Option<Tokens>,
    /// Whether no later message can add to it.
    is_final: bool,
}

struct Call {
    /// Which it is, in its dialect's terms.
    key: Value,
    name: String,
    arguments: Value,
    /// Set once it is refused.
    excuse: Option<String>,
}

impl Call {
    fn new(key: impl Into<Value>, name: &str, arguments: Value) -> Call {
        Call { key: key.into(), name: name.into(), arguments, excuse: None }
    }
}

fn excuse_for<'a>(calls: &'a [Call], key: &Value) -> Option<&'a str> {
    calls.iter().find(|call| call.key == *key)?.excuse.as_deref()
}

fn all_refused<'a>(calls: impl IntoIterator<Item = &'a Call>) -> bool {
    calls.into_iter().map(|call| call.excuse.is_some()).min() == Some(true)
}

/// Arguments that come as JSON in a string. What cannot be read stays text, in which a condition
/// finds nothing, and so is in doubt.
fn arguments(text: &str) -> Value {
    let spelled = if text.trim().is_empty() { "{}" } else { text };
    json::parse(spelled.as_bytes()).unwrap_or_else(|_| text.into())
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn items_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// A request's field, which must not be there in another spelling too.
fn field<'a>(object: &'a Value, name: &str) -> Result<&'a Value, Unreadable> {
    match json::has_lookalike(object, name) {
        true => Err("one of its keys is in an unusual letter case"),
        false => Ok(&object[name]),
    }
}

/// The largest of the fields `names`. Servers take 0 for none.
fn largest(object: &Value, names: &[&str]) -> Result<Option<u64>, Unreadable> {
    names.iter().try_fold(None, |largest, name| match field(object, name)? {
        Value::Null => Ok(largest),
        given => {
            let number = given.as_u64().ok_or("one of its bounds is not a whole number")?;
            Ok(largest.max(Some(number).filter(|it| *it > 0)))
        }
    })
}

/// A request's list, where a server might take one item for a list of one.
fn listed<'a>(object: &'a Value, name: &str) -> Result<&'a [Value], Unreadable> {
    Ok(match field(object, name)? {
        Value::Null => &[],
        Value::Array(list) => list,
        only => std::slice::from_ref(only),
    })
}

/// OpenAI's usage, in which the input includes what a cache took. `names`: those of the input, its
/// details and the output.
fn inclusive_usage(usage: &Value, [input, details, output]: [&str; 3]) -> Option<Tokens> {
    let all_input = usage[input].as_u64()?;
    let cache_read = count(&usage[details]["cached_tokens"]).min(all_input);
    let cache_write = count(&usage[details]["cache_write_tokens"]).min(all_input - cache_read);
    // Some servers count reasoning in the total alone.
    let output = count(&usage[output]).max(count(&usage["total_tokens"]).saturating_sub(all_input));
    Some(Tokens { input: all_input - cache_read - cache_write, output, cache_read, cache_write })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Messages made of the words that the dialects look for, in any arrangement.
    fn arbitrary(random: &mut fastrand::Rng, depth: usize) -> Value {
        const KEYS: &str = "type index content content_block delta message usage choices tool_calls function \
            function_call name arguments id item output response candidates parts functionCall tools \
            output_index input_tokens prompt_tokens usageMetadata promptTokenCount max_tokens";
        const WORDS: &str =
            "tool_use content_block_start content_block_delta message_delta function_call {";
        let pick = |random: &mut fastrand::Rng, of: &'static str| {
            random.choice(of.split_whitespace().collect::<Vec<_>>()).unwrap()
        };
        match random.usize(if depth == 0 { 0..3 } else { 0..8 }) {
            0 => Value::Null,
            1 => json!([0, 1, u64::MAX][random.usize(..3)]),
            2 => pick(random, WORDS).into(),
            3 | 4 => (0..2).map(|_| arbitrary(random, depth - 1)).collect(),
            _ => (0..6).map(|_| (pick(random, KEYS), arbitrary(random, depth - 1))).collect(),
        }
    }

    #[test]
    fn whatever_the_messages_no_refused_call_is_left_in_them() {
        let dialects: [&dyn Dialect; 4] =
            [&anthropic::Messages, &chat::Chat, &responses::Responses, &gemini::Gemini];
        let (mut random, mut refused) = (fastrand::Rng::with_seed(7), [0; 4]);
        let mut noise = |depth| arbitrary(&mut random, depth);
        for _ in 0..1000 {
            let messages = vec![
                noise(3),
                json!({ "content": [noise(1), { "type": "tool_use", "name": noise(0) }] }),
                json!({ "type": "content_block_start", "index": noise(0), "content_block": { "type": "tool_use" } }),
                json!({ "choices": [noise(2), { "index": noise(0), "delta": { "tool_calls": noise(2), "function_call": noise(1) } }] }),
                json!({ "item": { "type": "function_call", "id": noise(0), "call_id": noise(0) }, "output": noise(2) }),
                json!({ "candidates": [noise(2), { "content": { "parts": [noise(1), { "functionCall": noise(1) }] } }] }),
            ];
            for (dialect, refused) in dialects.iter().zip(&mut refused) {
                _ = dialect.terms(&messages[0]);
                messages.iter().for_each(|it| dialect.hear(it, &mut Report::default()));
                let (mut calls, mut left) = (dialect.calls(&messages), messages.clone());
                calls.iter_mut().for_each(|call| call.excuse = Some("no".into()));
                dialect.rewrite(&mut left, &calls);
                assert!(dialect.calls(&left).is_empty(), "{left:?}");
                *refused += calls.len();
            }
        }
        assert!(refused.iter().all(|count| *count > 500), "{refused:?}");
    }
}
