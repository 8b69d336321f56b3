//! Anthropic's Messages API.

use agent_run_policy::models::Tokens;
use serde_json::{Value, json};

use super::{
    Call, Dialect, Report, Terms, Unreadable, all_refused, arguments, count, excuse_for, field,
    items, items_mut, largest, listed, text,
};

/// How the types begin of the tools that the client runs. Their calls are judged in the reply.
const CLIENTS: [&str; 6] = ["custom", "bash_", "text_editor_", "computer_", "browser_", "memory_"];

/// Where whole blocks are: in an answer, and in the event that begins a stream.
const CONTENT: [&str; 2] = ["/content", "/message/content"];

pub struct Messages;

impl Dialect for Messages {
    fn terms(&self, request: &Value) -> Result<Terms, Unreadable> {
        let mut hosted = Vec::new();
        for tool in listed(request, "tools")? {
            // An `mcp_toolset` only configures one of the servers below.
            if let Some(kind) = field(tool, "type")?.as_str().filter(|kind| *kind != "mcp_toolset")
                && !CLIENTS.iter().any(|start| kind.starts_with(start))
            {
                let undated = kind.trim_end_matches(|it: char| it.is_ascii_digit());
                hosted.push((undated.trim_end_matches('_').into(), tool.clone()));
            }
        }
        hosted.extend(listed(request, "mcp_servers")?.iter().map(|it| ("mcp".into(), it.clone())));
        // Here 0 is a bound: such a call only fills the cache.
        let bound = largest(request, &["max_tokens"])?.or(request["max_tokens"].as_u64());
        Ok(Terms { bound, bound_at: vec!["max_tokens"], hosted, ..Terms::default() })
    }

    /// Each count is cumulative. Those of a compaction are in `iterations` alone.
    fn hear(&self, message: &Value, report: &mut Report) {
        let usage = message.get("usage").unwrap_or(&message["message"]["usage"]);
        if usage["output_tokens"].is_u64() {
            let before = report.tokens.unwrap_or_default();
            let most = |name: &str, before: u64| {
                let steps = items(&usage["iterations"]).iter().map(|step| count(&step[name]));
                steps.fold(0, u64::saturating_add).max(count(&usage[name])).max(before)
            };
            report.tokens = Some(Tokens {
                input: most("input_tokens", before.input),
                output: most("output_tokens", before.output),
                cache_read: most("cache_read_input_tokens", before.cache_read),
                cache_write: most("cache_creation_input_tokens", before.cache_write),
            });
            report.is_final = message["type"] != "message_start";
        }
    }

    fn calls(&self, messages: &[Value]) -> Vec<Call> {
        let mut calls = Vec::new();
        for (at, message) in messages.iter().enumerate() {
            let whole = CONTENT.iter().filter_map(|it| message.pointer(it));
            let whole = whole
                .flat_map(|it| items(it).iter().enumerate())
                .map(|(index, it)| (json!(index), it));
            let blocks = whole.chain([(message["index"].clone(), &message["content_block"])]);
            let uses = blocks.filter(|(_, block)| block["type"] == "tool_use");
            for (index, block) in uses.take(super::reply::MAX_CALLS + 1 - calls.len()) {
                let deltas = messages[at..].iter().filter(|it| it["index"] == index);
                let spelled: String = deltas.map(|it| text(&it["delta"]["partial_json"])).collect();
                let input =
                    if spelled.is_empty() { block["input"].clone() } else { arguments(&spelled) };
                calls.push(Call::new(index, text(&block["name"]), input));
            }
        }
        calls
    }

    fn rewrite(&self, messages: &mut Vec<Value>, calls: &[Call]) {
        for mut message in std::mem::take(messages) {
            for pointer in CONTENT {
                for (index, block) in items_mut(&mut message, pointer).iter_mut().enumerate() {
                    if let Some(excuse) = excuse_for(calls, &index.into()) {
                        *block = json!({ "type": "text", "text": excuse });
                    }
                }
            }
            for pointer in ["/stop_reason", "/message/stop_reason", "/delta/stop_reason"] {
                let reason = message.pointer_mut(pointer).filter(|it| **it == "tool_use");
                reason
                    .filter(|_| all_refused(calls))
                    .into_iter()
                    .for_each(|it| *it = "end_turn".into());
            }
            let index = &message["index"];
            match excuse_for(calls, index) {
                Some(excuse) if message.get("content_block").is_some() => messages.extend([
                    json!({ "type": "content_block_start", "index": index, "content_block": { "type": "text", "text": "" } }),
                    json!({ "type": "content_block_delta", "index": index, "delta": { "type": "text_delta", "text": excuse } }),
                ]),
                Some(_) if message["type"] == "content_block_delta" => {}
                _ => messages.push(message),
            }
        }
    }
}
