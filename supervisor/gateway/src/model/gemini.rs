//! Gemini's `generateContent`. A request may spell each field in camel case or with underscores.

use agent_run_policy::models::Tokens;
use serde_json::{Value, json};

use super::{
    Call, Dialect, Report, Terms, Unreadable, count, items, items_mut, largest, listed, text,
};

/// The tools that the client runs. Their calls are judged in the reply.
const CLIENTS: [&str; 2] = ["function_declarations", "computer_use"];

pub struct Gemini;

impl Dialect for Gemini {
    fn terms(&self, request: &Value) -> Result<Terms, Unreadable> {
        let mut spellings = ["generationConfig", "generation_config"]
            .into_iter()
            .filter(|it| request.get(it).is_some());
        let name = spellings.next().unwrap_or("generationConfig");
        if spellings.next().is_some() {
            return Err("it has two generation configs");
        }
        let tools = listed(request, "tools")?.iter().filter_map(Value::as_object).flatten();
        let tools = tools
            .filter(|(_, it)| !it.is_null())
            .map(|(name, it)| (with_underscores(name), it.clone()));
        Ok(Terms {
            bound: largest(&request[name], &["maxOutputTokens", "max_output_tokens"])?,
            bound_at: vec![name, "maxOutputTokens"],
            answers: largest(&request[name], &["candidateCount", "candidate_count"])?,
            hosted: tools.filter(|(name, _)| !CLIENTS.contains(&name.as_str())).collect(),
            ..Terms::default()
        })
    }

    /// The prompt includes what a cache took. Thoughts and the input from tools are counted apart.
    fn hear(&self, message: &Value, report: &mut Report) {
        let usage = &message["usageMetadata"];
        if let Some(prompt) = usage["promptTokenCount"].as_u64() {
            let cache_read = count(&usage["cachedContentTokenCount"]).min(prompt);
            report.tokens = Some(Tokens {
                input: (prompt - cache_read)
                    .saturating_add(count(&usage["toolUsePromptTokenCount"])),
                output: count(&usage["candidatesTokenCount"])
                    .saturating_add(count(&usage["thoughtsTokenCount"])),
                cache_read,
                cache_write: 0,
            });
            report.is_final =
                items(&message["candidates"]).iter().all(|it| it["finishReason"].is_string());
        }
    }

    fn calls(&self, messages: &[Value]) -> Vec<Call> {
        let candidates = messages.iter().flat_map(|it| items(&it["candidates"]));
        let parts = candidates.flat_map(|it| items(&it["content"]["parts"]));
        let call = |it: &Value| {
            Call::new((), text(&it["name"]), it.get("args").cloned().unwrap_or(json!({})))
        };
        parts.map(|it| &it["functionCall"]).filter(|it| !it.is_null()).map(call).collect()
    }

    fn rewrite(&self, messages: &mut Vec<Value>, calls: &[Call]) {
        let candidates = messages.iter_mut().flat_map(|it| items_mut(it, "/candidates"));
        let parts = candidates.flat_map(|it| items_mut(it, "/content/parts"));
        for (part, call) in parts.filter(|it| !it["functionCall"].is_null()).zip(calls) {
            if let Some(excuse) = &call.excuse {
                *part = json!({ "text": excuse });
            }
        }
    }
}

fn with_underscores(name: &str) -> String {
    let spell = |it: char| {
        it.is_ascii_uppercase().then_some('_').into_iter().chain([it.to_ascii_lowercase()])
    };
    name.chars().flat_map(spell).collect()
}
