//! OpenAI's chat completions, which most other servers speak too. Its plain completions and its
//! embeddings report their use in the same way.

use serde_json::{Value, json};

use super::{
    Call, Dialect, Report, Terms, Unreadable, all_refused, arguments, count, field,
    inclusive_usage, items, items_mut, largest, listed, text,
};

/// Where a choice has its content: in an answer, and in a stream.
const PARTS: [&str; 2] = ["message", "delta"];

pub struct Chat;

/// A call, joined from its fragments.
struct Joined {
    choice: u64,
    /// `None` for the older `function_call`.
    index: Option<u64>,
    /// Its first fragment, with the name and arguments of all.
    entry: Value,
}

impl Dialect for Chat {
    fn terms(&self, request: &Value) -> Result<Terms, Unreadable> {
        let mut hosted = Vec::new();
        for tool in listed(request, "tools")? {
            let kind =
                field(tool, "type")?.as_str().filter(|it| !["function", "custom"].contains(it));
            hosted.extend(kind.map(|kind| (kind.into(), tool.clone())));
        }
        hosted.extend(
            listed(request, "web_search_options")?
                .iter()
                .map(|it| ("web_search".into(), it.clone())),
        );
        // A list of numbers is one prompt, in tokens.
        let prompts = listed(request, "prompt")?.iter().filter(|it| !it.is_number()).count().max(1);
        let answers = largest(request, &["n", "best_of"])?.unwrap_or(1);
        Ok(Terms {
            bound: largest(request, &["max_tokens", "max_completion_tokens"])?,
            bound_at: vec!["max_tokens"],
            answers: Some(answers.saturating_mul(prompts as u64)),
            hosted,
            is_silent: request["stream"] == true
                && request["stream_options"]["include_usage"] != true,
            is_deferred: false,
        })
    }

    /// Some servers report a running count with every chunk.
    fn hear(&self, message: &Value, report: &mut Report) {
        let names = ["prompt_tokens", "prompt_tokens_details", "completion_tokens"];
        if let Some(tokens) = inclusive_usage(&message["usage"], names) {
            let goes_on = |it: &Value| it.get("message").is_none() && it["finish_reason"].is_null();
            report.is_final = !items(&message["choices"]).iter().any(goes_on);
            report.tokens = Some(tokens);
        }
    }

    fn calls(&self, messages: &[Value]) -> Vec<Call> {
        let call = |Joined { choice, entry, .. }| match &entry["custom"] {
            custom if entry["type"] == "custom" => {
                Call::new(choice, text(&custom["name"]), json!({ "input": custom["input"] }))
            }
            _ => {
                let function = &entry["function"];
                Call::new(choice, text(&function["name"]), arguments(text(&function["arguments"])))
            }
        };
        join(messages).into_iter().map(call).collect()
    }

    /// Clients join fragments in different ways, so each call goes on in one piece, as it was judged.
    fn rewrite(&self, messages: &mut Vec<Value>, calls: &[Call]) {
        let mut waiting: Vec<_> = join(messages).into_iter().zip(calls).collect();
        for choice in messages.iter_mut().flat_map(|it| items_mut(it, "/choices")) {
            let number = count(&choice["index"]);
            for name in PARTS {
                let Some(part) = choice.get_mut(name).filter(|it| fragments(it).next().is_some())
                else {
                    continue;
                };
                part.as_object_mut().into_iter().for_each(|fields| {
                    fields.retain(|key, _| key != "tool_calls" && key != "function_call")
                });
                let mut kept = Vec::new();
                for (mut joined, call) in waiting.extract_if(.., |(it, _)| it.choice == number) {
                    match (&call.excuse, joined.index) {
                        (Some(excuse), _) => {
                            part["content"] = format!("{}\n{excuse}", text(&part["content"])).into()
                        }
                        (None, None) => part["function_call"] = joined.entry["function"].take(),
                        (None, Some(_)) => kept.push(joined.entry),
                    }
                }
                if name == "delta" {
                    kept.iter_mut().enumerate().for_each(|(index, it)| it["index"] = index.into());
                }
                if !kept.is_empty() {
                    part["tool_calls"] = kept.into();
                }
            }
            let expects_call =
                ["tool_calls", "function_call"].contains(&text(&choice["finish_reason"]));
            if expects_call && all_refused(calls.iter().filter(|it| it.key == number)) {
                choice["finish_reason"] = "stop".into();
            }
        }
    }
}

fn fragments(part: &Value) -> impl Iterator<Item = (Option<u64>, Value)> {
    let listed = items(&part["tool_calls"]).iter().zip(0..).filter(|(it, _)| it.is_object());
    let listed = listed.map(|(it, at)| (Some(it["index"].as_u64().unwrap_or(at)), it.clone()));
    let older = part.get("function_call").filter(|it| it.is_object());
    listed.chain(older.map(|function| (None, json!({ "function": function }))))
}

fn join(messages: &[Value]) -> Vec<Joined> {
    let (mut calls, mut latest) = (Vec::<Joined>::new(), std::collections::HashMap::new());
    for offered in messages.iter().flat_map(|it| items(&it["choices"])) {
        let choice = count(&offered["index"]);
        for (index, mut entry) in PARTS.iter().flat_map(|name| fragments(&offered[name])) {
            if let Some(object) =
                entry.pointer_mut("/function/arguments").filter(|it| it.is_object())
            {
                *object = object.to_string().into();
            }
            // Some servers give every call index 0, and tell them apart by id.
            let continues =
                |it: &&mut Joined| text(&entry["id"]).is_empty() || entry["id"] == it.entry["id"];
            let earlier = latest.get(&(choice, index)).map(|at: &usize| &mut calls[*at]);
            match earlier.filter(continues) {
                Some(earlier) => extend(&mut earlier.entry, &entry),
                None => {
                    latest.insert((choice, index), calls.len());
                    calls.push(Joined { choice, index, entry })
                }
            }
        }
    }
    calls
}

fn extend(entry: &mut Value, fragment: &Value) {
    let texts =
        [("function", "name"), ("function", "arguments"), ("custom", "name"), ("custom", "input")];
    for (kind, name) in texts {
        let Some(more) = fragment[kind][name].as_str() else { continue };
        if !entry[kind].is_object() {
            entry[kind] = json!({});
        }
        match &mut entry[kind][name] {
            // Some servers repeat the name.
            Value::String(before) if name == "name" && before == more => {}
            Value::String(before) => before.push_str(more),
            other => *other = more.into(),
        }
    }
}
