//! `agent-run log`

use std::io;
use std::ops::ControlFlow;

use agent_run_recorder::{Error, Event, Record, Run, Verdict};
use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use crate::args::Options;
use crate::output::{Output, count, explanation};
use crate::setting::outside_any_project;

pub fn runs(options: &Options) -> Result<i32> {
    let mut output = Output::new();
    for run in open(options)?.map(|record| record.runs()).transpose()?.unwrap_or_default() {
        if options.json { output.json(&json!(run)) } else { output.line(headline(&run)) }?;
    }
    output.finish(true)
}

pub fn events(options: &Options, wanted: Option<&str>) -> Result<i32> {
    let record = open(options)?.ok_or(Error::Empty)?;
    let run = record.find(wanted)?;
    let (mut output, zone) = (Output::new(), TimeZone::system());
    if !options.json {
        output.line(headline(&run))?;
    }
    let failure = record.events(&run.id, |recorded| {
        let shown = if options.json {
            output.json(&json!(recorded))
        } else {
            show(&mut output, &recorded.event, &zone)
        };
        shown.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    })?;
    failure.map_or(Ok(()), Err)?;
    if run.lost > 0 {
        eprintln!(
            "agent-run: {} came too fast to be recorded",
            count(run.lost as u64, "further denial")
        );
    }
    output.finish(true)
}

fn open(options: &Options) -> Result<Option<Record>> {
    let directory = outside_any_project(options)?.0.state_dir;
    Ok(directory.exists().then(|| Record::open(&directory)).transpose()?)
}

fn headline(run: &Run) -> String {
    let name = run.name.as_ref().map_or(String::new(), |name| format!(" ({name})"));
    let status = run.status.map_or("not ended".into(), |status| format!("exit {status}"));
    let command = shlex::try_join(run.command.iter().map(String::as_str)).unwrap_or_default();
    let started = local(run.started, &TimeZone::system(), "%F %T");
    format!("run {}{name}  {started}  {}  {status}  {command}", run.id, run.decider)
}

fn show(output: &mut Output, event: &Event, zone: &TimeZone) -> io::Result<()> {
    let Event { pid, program, action, target, rule, .. } = event;
    let verdict = if event.enforced { event.verdict.name() } else { "audit" };
    let line = format!(
        "{}  {verdict:5} {action:7} {target}  [{program} {pid}]",
        local(event.time, zone, "%T%.3f")
    );
    if event.verdict == Verdict::Allow {
        return output.line(format!("{line}  {rule}"));
    }
    output.line(line)?;
    explanation(rule, &event.reason, event.fix.as_deref())
        .iter()
        .try_for_each(|line| output.line(format!("{:20}{line}", "")))
}

fn local(time: Timestamp, zone: &TimeZone, format: &str) -> String {
    zone.to_datetime(time).strftime(format).to_string()
}
