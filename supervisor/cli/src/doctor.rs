//! `agent-run doctor`

use agent_run_runner::{Finding, examine};
use anyhow::Result;
use serde_json::{Value, json};

use crate::args::Options;
use crate::output::Output;
use crate::setting::outside_any_project;

pub fn doctor(options: &Options) -> Result<i32> {
    let findings = examine(&outside_any_project(options)?.0);
    let usable = findings.iter().all(|it| it.result.is_ok() || !it.required);
    let detail =
        |it: &Finding| it.result.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
    let has_ebpf = findings.iter().any(|it| it.subject == "ebpf" && it.result.is_ok());
    let decider = usable.then_some(if has_ebpf { "ebpf" } else { "broker" });

    let mut output = Output::new();
    if options.json {
        let checks = findings.iter().map(|it| json!({ "name": it.subject, "ok": it.result.is_ok(), "required": it.required, "detail": detail(it) }));
        output.json(
            &json!({ "ok": usable, "decider": decider, "checks": checks.collect::<Value>() }),
        )?;
        return output.finish(usable);
    }
    for finding in &findings {
        let mark = match (&finding.result, finding.required) {
            (Ok(_), _) => "ok",
            (Err(_), false) => "no",
            (Err(_), true) => "FAIL",
        };
        output.line(format!("{mark:5} {}: {}", finding.subject, detail(finding)))?;
    }
    output.line(decider.map_or("No run can start on this host.".into(), |it| {
        format!("Runs use the {it} decider here.")
    }))?;
    output.finish(usable)
}
