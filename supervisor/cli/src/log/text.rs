//! Runs and events, in words.

use agent_run_recorder::{Action, Change, Detail, Event, Outcome, Run, State, Verdict};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::output::{count, explanation, size};

pub fn local(time: Timestamp, zone: &TimeZone, format: &str) -> String {
    zone.to_datetime(time).strftime(format).to_string()
}

pub fn command(run: &Run) -> String {
    shlex::try_join(run.start.command.iter().map(String::as_str)).unwrap_or_default()
}

pub fn outcome(run: &Run) -> String {
    match (run.state, run.status, run.outcome) {
        (_, Some(status), Some(Outcome::Killed)) => format!("exit {status} (killed)"),
        (_, Some(status), Some(Outcome::Limit)) => format!("exit {status} (limit)"),
        (_, Some(status), _) => format!("exit {status}"),
        (State::Running, ..) => "running".into(),
        _ => "crashed".into(),
    }
}

pub fn headline(run: &Run, zone: &TimeZone) -> String {
    let name = run.start.name.as_ref().map_or_default(|name| format!(" ({name})"));
    let started = local(run.start.started, zone, "%F %T");
    format!(
        "run {}{name}  {started}  {}  {}  {}",
        run.start.id,
        run.start.decider,
        outcome(run),
        command(run)
    )
}

pub fn verdict(event: &Event) -> &'static str {
    if event.enforced { event.verdict.name() } else { "audit" }
}

/// The target, and what else there is to say of it.
pub fn what(event: &Event) -> String {
    let Detail { change, from, sent, received, to, by, .. } = &event.detail;
    let relation = match change {
        Some(Change::Symlink) => "to",
        None => "through",
        _ => "from",
    };
    let remarks = [
        match (change, from) {
            (Some(change), Some(from)) => Some(format!("{} {relation} {from}", change.name())),
            (None, Some(from)) => Some(format!("{relation} {from}")),
            (change, None) => change.map(|it| it.name().into()),
        },
        sent.zip(*received)
            .map(|(sent, received)| format!("{} sent, {} received", size(sent), size(received))),
        event.detail.tokens.map(|it| {
            let cached = it.cache_read.saturating_add(it.cache_write);
            format!("tokens: {} in, {cached} cached, {} out", it.input, it.output)
        }),
        event.detail.spend.map(|spend| format!("{spend} spent")),
        event.detail.estimated.map(|_| "estimated".into()),
        to.as_ref().map(|to| format!("to {to}")),
        event.detail.question.as_ref().map(|id| format!("question {id}")),
        by.as_ref().map(|by| format!("by {by}")),
        (event.action == Action::Gap).then(|| count(event.count, "denial")),
        (event.action != Action::Gap && event.count > 1).then(|| format!("{} times", event.count)),
    ];
    let remarks = remarks.into_iter().flatten().collect::<Vec<_>>().join(", ");
    match (event.target.as_str(), remarks.as_str()) {
        (only, "") | ("", only) => only.into(),
        (target, remarks) => format!("{target} ({remarks})"),
    }
}

pub fn lines(event: &Event, zone: &TimeZone) -> Vec<String> {
    let Event { pid, program, action, rule, reason, .. } = event;
    let actor = if *pid == 0 { String::new() } else { format!("  [{program} {pid}]") };
    let line = format!(
        "{}  {:5} {action:7} {}{actor}",
        local(event.time, zone, "%T%.3f"),
        verdict(event),
        what(event)
    );
    match (event.verdict, pid) {
        (Verdict::Allow, 0) if rule.starts_with("agent-run:") => vec![format!("{line}  {reason}")],
        (Verdict::Allow, _) => vec![format!("{line}  {rule}")],
        _ => [vec![line], explanation(20, rule, reason, event.fix.as_deref())].concat(),
    }
}
