//! OpenAI's Responses API.

use serde_json::{Value, json};

use super::{
    Call, Dialect, Report, Terms, Unreadable, arguments, excuse_for, field, inclusive_usage, items,
    items_mut, largest, listed, text,
};

/// The tools that the client runs. Their calls are judged in the reply.
const CLIENTS: [&str; 7] = [
    "function",
    "custom",
    "namespace",
    "local_shell",
    "apply_patch",
    "computer",
    "computer_use_preview",
];

/// Where whole items are: in an answer, and in the event that ends a stream.
const OUTPUT: [&str; 2] = ["/output", "/response/output"];

pub struct Responses;

impl Dialect for Responses {
    fn terms(&self, request: &Value) -> Result<Terms, Unreadable> {
        let added = listed(request, "input")?.iter().filter(|it| it["type"] == "additional_tools");
        let mut hosted = Vec::new();
        for tool in listed(request, "tools")?.iter().chain(added.flat_map(|it| items(&it["tools"])))
        {
            let kind = text(field(tool, "type")?);
            let is_local = ["", "local"].contains(&text(&tool["environment"]["type"]));
            if !(CLIENTS.contains(&kind) || (kind == "shell" && is_local)) {
                // Its previews and dated versions are the same tool.
                let name = if kind.starts_with("web_search") { "web_search" } else { kind };
                hosted.push((name.into(), tool.clone()));
            }
        }
        Ok(Terms {
            bound: largest(request, &["max_output_tokens"])?,
            bound_at: vec!["max_output_tokens"],
            hosted,
            is_deferred: *field(request, "background")? == true,
            ..Terms::default()
        })
    }

    fn hear(&self, message: &Value, report: &mut Report) {
        let response = message.get("response").unwrap_or(message);
        let names = ["input_tokens", "input_tokens_details", "output_tokens"];
        if let Some(tokens) = inclusive_usage(&response["usage"], names) {
            let is_final = !["queued", "in_progress"].contains(&text(&response["status"]));
            *report = Report { tokens: Some(tokens), is_final };
        }
    }

    /// A stream gives an item when it begins, when it is done, and at the end. The last one counts.
    fn calls(&self, messages: &[Value]) -> Vec<Call> {
        let mut calls: Vec<Call> = Vec::new();
        for message in messages {
            let whole = OUTPUT.iter().filter_map(|it| message.pointer(it)).flat_map(items);
            for call in whole.chain([&message["item"]]).filter_map(call) {
                let has_room = calls.len() <= super::reply::MAX_CALLS;
                match calls.iter_mut().find(|it| it.key == call.key && !it.key.is_null()) {
                    Some(earlier) => *earlier = call,
                    None => calls.extend(has_room.then_some(call)),
                }
            }
        }
        calls
    }

    fn rewrite(&self, messages: &mut Vec<Value>, calls: &[Call]) {
        let excuse = |item: &Value| call(item).and_then(|it| excuse_for(calls, &it.key));
        let mut replaced = Vec::new();
        for mut message in std::mem::take(messages) {
            for pointer in OUTPUT {
                for item in items_mut(&mut message, pointer) {
                    if let Some(excuse) = excuse(item) {
                        *item = saying(item, &[part(excuse)]);
                    }
                }
            }
            let index = message.get("output_index").cloned();
            match excuse(&message["item"]) {
                _ if index.is_some() && replaced.contains(&index) => {}
                Some(excuse) => {
                    messages.extend(events(&message, excuse));
                    replaced.push(index);
                }
                None => messages.push(message),
            }
        }
    }
}

fn call(item: &Value) -> Option<Call> {
    let (name, arguments) = match text(&item["type"]) {
        "function_call" | "mcp_approval_request" => {
            (text(&item["name"]), arguments(text(&item["arguments"])))
        }
        "custom_tool_call" => (text(&item["name"]), json!({ "input": item["input"] })),
        "local_shell_call" => ("local_shell", item["action"].clone()),
        "shell_call" => ("shell", item["action"].clone()),
        "apply_patch_call" => ("apply_patch", item["operation"].clone()),
        "computer_call" => {
            ("computer", json!({ "action": item["action"], "actions": item["actions"] }))
        }
        _ => return None,
    };
    Some(Call::new(item.get("call_id").unwrap_or(&item["id"]).clone(), name, arguments))
}

fn part(text: &str) -> Value {
    json!({ "type": "output_text", "text": text, "annotations": [] })
}

/// The message that stands in for `call`.
fn saying(call: &Value, content: &[Value]) -> Value {
    let id = format!("msg_{}", text(&call["id"]).rsplit('_').next().unwrap_or_default());
    json!({ "type": "message", "id": id, "role": "assistant", "status": "completed", "content": content })
}

/// The events of that message, in place of the call that `first` begins.
fn events(first: &Value, excuse: &str) -> [Value; 6] {
    let (empty, whole) = (saying(&first["item"], &[]), saying(&first["item"], &[part(excuse)]));
    let events = [
        ("output_item.added", "item", empty),
        ("content_part.added", "part", part("")),
        ("output_text.delta", "delta", excuse.into()),
        ("output_text.done", "text", excuse.into()),
        ("content_part.done", "part", part(excuse)),
        ("output_item.done", "item", whole.clone()),
    ];
    events.map(|(kind, name, content)| {
        json!({
            "type": format!("response.{kind}"), name: content, "item_id": whole["id"], "content_index": 0, "logprobs": [],
            "output_index": first["output_index"], "sequence_number": first["sequence_number"],
        })
    })
}
