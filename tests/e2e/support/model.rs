//! A mock model, in each provider's format.
//!
//! Every answer uses 120 tokens: 60 of input, 40 read from a cache and 20 of output. Words in the
//! request steer it. Each `refund-N` calls that tool with that amount, until the request has a
//! tool's `refunded` in it. `slowly` takes a while, and `unfinished` leaves out a stream's usage.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Lab, Server};

pub struct Model {
    pub port: u16,
    requests: Arc<Mutex<Vec<Value>>>,
}

impl Model {
    pub fn start() -> Model {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let server = Server::http(move |line, body| {
            let request: Value = serde_json::from_str(body).unwrap_or_default();
            // The gateway has connected by the time that it refuses a request.
            seen.lock().unwrap().extend((!line.is_empty()).then(|| request.clone()));
            if body.contains("slowly") {
                std::thread::sleep(Duration::from_millis(300));
            }
            let amounts = body.split("refund-").skip(1).filter(|_| !body.contains("refunded"));
            let amount =
                |it: &str| it.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok();
            let calls: Vec<_> = amounts.map(|it| json!({ "amount": amount(it) })).collect();
            let (whole, mut events) = match line {
                _ if line.contains("/messages") => anthropic(&calls),
                _ if line.contains("/responses") => responses(&calls),
                _ if line.contains("/models/") => gemini(&calls),
                _ => chat(&calls, request["stream_options"]["include_usage"] == true),
            };
            if request["stream"] != true && !line.contains("alt=sse") {
                let whole = if line.contains(":stream") { events.into() } else { whole };
                return ("application/json", whole.to_string().into());
            }
            events.truncate(if body.contains("unfinished") { 1 } else { usize::MAX });
            let write = |event: &Value| match (event.as_str(), event["type"].as_str()) {
                (Some(done), _) => format!("data: {done}\n\n"),
                (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
                _ => format!("data: {event}\r\n\r\n"),
            };
            ("text/event-stream", events.iter().map(write).collect::<String>().into())
        });
        Model { port: server.port, requests }
    }

    /// Sets a policy whose `rules` begin on line 2. In scripts, `$MODEL` is the mock's URL.
    pub fn policy(&self, lab: &Lab, rules: &str) {
        let port = self.port;
        lab.policy(&format!(
            "{rules}\nnet.allow = ['llm.test:{port}']\nnet.hosts = {{ 'llm.test' = '127.0.0.1' }}\n\
             models.hosts = {{ 'llm.test' = 'openai' }}\nenv.set = {{ MODEL = 'http://llm.test:{port}' }}"
        ));
    }

    /// What has arrived since the last call.
    pub fn requests(&self) -> Vec<Value> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Cut so that the first piece looks like a small amount.
fn halves(arguments: &Value) -> [String; 2] {
    let mut first = arguments.to_string();
    let second = first.split_off(first.len() - 2);
    [first, second]
}

fn anthropic(calls: &[Value]) -> (Value, Vec<Value>) {
    let usage = |output| json!({ "input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": output });
    let message = |content: Value, stop: Option<&str>, output| json!({ "id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": content, "stop_reason": stop, "usage": usage(output) });
    let block = |at: usize, input: &Value| json!({ "type": "tool_use", "id": format!("toolu_{at}"), "name": "refund", "input": input });
    let stop = if calls.is_empty() { "end_turn" } else { "tool_use" };
    let mut content = vec![json!({ "type": "text", "text": "Hello." })];
    let mut events = vec![
        json!({ "type": "message_start", "message": message(json!([]), None, 1) }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": "Hello." } }),
        json!({ "type": "content_block_stop", "index": 0 }),
    ];
    for (call, index) in calls.iter().zip(1..) {
        content.push(block(index, call));
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block(index, &json!({})) }));
        events.extend(halves(call).map(|it| json!({ "type": "content_block_delta", "index": index, "delta": { "type": "input_json_delta", "partial_json": it } })));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": { "output_tokens": 20 } }));
    events.push(json!({ "type": "message_stop" }));
    (message(content.into(), Some(stop), 20), events)
}

fn chat(calls: &[Value], reports_usage: bool) -> (Value, Vec<Value>) {
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120, "prompt_tokens_details": { "cached_tokens": 40 } });
    let wrap = |object: &str, choices: Value, usage: &Value| json!({ "id": "c1", "object": object, "created": 1, "model": "mock", "choices": choices, "usage": usage });
    let chunk = |delta: Value, stop: Option<&str>| {
        wrap(
            "chat.completion.chunk",
            json!([{ "index": 0, "delta": delta, "finish_reason": stop }]),
            &Value::Null,
        )
    };
    let entry = |at: usize, arguments: String| json!({ "index": at, "id": format!("call_{at}"), "type": "function", "function": { "name": "refund", "arguments": arguments } });
    let stop = if calls.is_empty() { "stop" } else { "tool_calls" };
    let mut events = vec![chunk(json!({ "role": "assistant", "content": "Hello." }), None)];
    for (at, call) in calls.iter().enumerate() {
        events.push(chunk(json!({ "tool_calls": [entry(at, String::new())] }), None));
        events.extend(halves(call).map(|it| {
            chunk(json!({ "tool_calls": [{ "index": at, "function": { "arguments": it } }] }), None)
        }));
    }
    events.push(chunk(json!({}), Some(stop)));
    events.extend(reports_usage.then(|| wrap("chat.completion.chunk", json!([]), &usage)));
    events.push("[DONE]".into());
    let entries: Vec<_> =
        calls.iter().enumerate().map(|(at, it)| entry(at, it.to_string())).collect();
    let message = json!({ "role": "assistant", "content": "Hello.", "tool_calls": (!calls.is_empty()).then_some(entries) });
    (
        wrap(
            "chat.completion",
            json!([{ "index": 0, "message": message, "finish_reason": stop }]),
            &usage,
        ),
        events,
    )
}

fn responses(calls: &[Value]) -> (Value, Vec<Value>) {
    let usage = json!({ "input_tokens": 100, "output_tokens": 20, "total_tokens": 120, "input_tokens_details": { "cached_tokens": 40 } });
    let response = |status: &str, output: Value, usage: Value| json!({ "id": "resp_1", "object": "response", "created_at": 1, "model": "mock", "status": status, "output": output, "usage": usage });
    let item = |at: usize, arguments: String| json!({ "type": "function_call", "id": format!("fc_{at}"), "call_id": format!("call_{at}"), "name": "refund", "arguments": arguments });
    let mut events = vec![
        json!({ "type": "response.created", "response": response("in_progress", json!([]), Value::Null) }),
    ];
    let mut output = Vec::new();
    for (at, call) in calls.iter().enumerate() {
        output.push(item(at, call.to_string()));
        events.push(json!({ "type": "response.output_item.added", "output_index": at, "item": item(at, String::new()) }));
        events.extend(halves(call).map(|it| json!({ "type": "response.function_call_arguments.delta", "output_index": at, "item_id": format!("fc_{at}"), "delta": it })));
        events.push(
            json!({ "type": "response.output_item.done", "output_index": at, "item": output[at] }),
        );
    }
    let whole = response("completed", output.into(), usage);
    events.push(json!({ "type": "response.completed", "response": whole }));
    events.iter_mut().enumerate().for_each(|(at, event)| event["sequence_number"] = at.into());
    (whole, events)
}

fn gemini(calls: &[Value]) -> (Value, Vec<Value>) {
    let usage = json!({ "promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 15, "thoughtsTokenCount": 5, "totalTokenCount": 120 });
    let parts = calls.iter().map(|it| json!({ "functionCall": { "name": "refund", "args": it } }));
    let content = json!({ "role": "model", "parts": parts.chain([json!({ "text": "." })]).collect::<Value>() });
    let whole = json!({ "candidates": [{ "content": content, "finishReason": "STOP" }], "usageMetadata": usage });
    let first = json!({ "candidates": [{ "content": { "role": "model", "parts": [{ "text": "Hello" }] } }] });
    (whole.clone(), vec![first, whole])
}
