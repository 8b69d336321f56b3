//! Events as OpenTelemetry logs: an `ExportLogsServiceRequest` a line, in OTLP's JSON encoding.

use std::io;

use agent_run_recorder::{Recorded, Run, Verdict};
use serde_json::{Value, json};

use super::text;
use crate::output::Output;

/// Collectors limit the size of a request, or of a line.
const MAX_BYTES: usize = 256 << 10;

/// Consecutive events of one run.
#[derive(Default)]
pub struct Batch {
    run: String,
    resource: Value,
    records: Vec<Value>,
    bytes: usize,
}

/// 64-bit numbers are strings in this encoding.
fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let attribute = |(key, value): (&str, Value)| {
        let value = match value {
            Value::Null => return None,
            Value::Bool(it) => json!({ "boolValue": it }),
            Value::Number(it) => json!({ "intValue": it.to_string() }),
            Value::String(it) => json!({ "stringValue": it }),
            other => json!({ "stringValue": other.to_string() }),
        };
        Some(json!({ "key": key, "value": value }))
    };
    pairs.into_iter().filter_map(attribute).collect()
}

impl Batch {
    pub fn add(&mut self, run: &Run, recorded: &Recorded, output: &mut Output) -> io::Result<()> {
        if self.run != recorded.run || self.bytes > MAX_BYTES {
            self.flush(output)?;
            self.run.clone_from(&recorded.run);
            self.resource = attributes([
                ("service.name", json!(run.start.name.as_deref().unwrap_or("agent-run"))),
                ("service.instance.id", json!(run.start.id)),
                ("process.user.id", json!(run.start.uid)),
                ("process.command_line", json!(text::command(run))),
                ("process.working_directory", json!(run.start.workspace)),
            ]);
        }
        let event = &recorded.event;
        let own = [
            ("seq", json!(recorded.seq)),
            ("action", json!(event.action)),
            ("target", json!(event.target)),
            ("verdict", json!(event.verdict)),
            ("enforced", json!(event.enforced)),
            ("rule", json!(event.rule)),
            ("reason", json!(event.reason)),
            ("count", json!(event.count)),
            ("hash", json!(recorded.hash)),
        ];
        let detail = json!(event.detail);
        let detail = detail
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.clone()));
        let own: Vec<_> = own
            .into_iter()
            .chain(detail)
            .map(|(key, it)| (format!("agent_run.{key}"), it))
            .collect();
        let process =
            [("process.pid", json!(event.pid)), ("process.executable.name", json!(event.program))];
        let (severity, name) =
            if event.verdict == Verdict::Allow { (9, "INFO") } else { (13, "WARN") };
        self.records.push(json!({
            "timeUnixNano": event.time.as_nanosecond().max(0).to_string(),
            "severityNumber": severity,
            "severityText": name,
            "eventName": format!("agent_run.{}", event.action),
            "body": { "stringValue": format!("{} {} {}", text::verdict(event), event.action, text::what(event)) },
            "attributes": attributes(process.into_iter().chain(own.iter().map(|(key, it)| (key.as_str(), it.clone())))),
        }));
        self.bytes += 1024 + 2 * event.target.len();
        Ok(())
    }

    pub fn flush(&mut self, output: &mut Output) -> io::Result<()> {
        if self.records.is_empty() {
            return Ok(());
        }
        self.bytes = 0;
        let scope = json!({ "name": "agent-run", "version": env!("CARGO_PKG_VERSION") });
        let logs = json!([{ "scope": scope, "logRecords": std::mem::take(&mut self.records) }]);
        output.json(&json!({ "resourceLogs": [{ "resource": { "attributes": self.resource }, "scopeLogs": logs }] }))
    }
}
