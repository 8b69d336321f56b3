//! What others make of our output: a browser, and OpenTelemetry's own protocol definitions.

use super::tools;
use crate::report::eventful;
use crate::support::{Lab, Ran, isolated};

#[test]
fn chromium_shows_a_hostile_name_as_text() {
    isolated(|| {
        let lab = eventful();
        let page = lab.cli(&["report", "-o", "-"]).ok();
        // With the page's own ban on scripts taken out, so that it is the escaping that is tested.
        let unguarded: String =
            page.lines().filter(|line| !line.contains("Content-Security-Policy")).collect();
        let count = "<script>document.title += ` ${document.images.length} ${document.scripts.length}`</script>";
        lab.write("report.html", unguarded + count);
        let quiet = "--disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync";
        let dom =
            lab.host(&format!("chromium --headless --no-sandbox {quiet} --dump-dom report.html"));
        assert!(dom.contains("agent-run report 0 1</title>"), "{dom}");
        assert!(
            dom.contains("<code>&lt;img src=x onerror=document.title=1&gt;&lt;script&gt;"),
            "{dom}"
        );
    });
}

#[test]
fn the_official_definitions_parse_our_otlp() {
    let lab = Lab::new();
    lab.cli(&["--name", "triage", "--", "sh", "-c", ": >new; cat .env"]).exits(1);
    lab.write("logs.jsonl", lab.cli(&["log", "--otlp"]).ok());
    let script = "
from google.protobuf.json_format import Parse
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
for line in open('logs.jsonl'):
    for logs in Parse(line, ExportLogsServiceRequest()).resource_logs:
        for record in logs.scope_logs[0].log_records:
            values = {it.key: it.value for it in [*logs.resource.attributes, *record.attributes]}
            assert record.time_unix_nano > 10**18 and values['process.pid'].int_value > 1
            print(values['service.name'].string_value, record.severity_number, record.event_name)
";
    let parsed = Ran::of(lab.command(tools().join("python/bin/python")).args(["-c", script])).ok();
    assert_eq!(
        parsed,
        "triage 9 agent_run.exec\ntriage 9 agent_run.write\ntriage 9 agent_run.exec\ntriage 13 agent_run.read\n"
    );
}
