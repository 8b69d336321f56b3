//! `agent-run ps`, `pause`, `resume`, `kill`, `reload`, `approvals`, `approve` and `reject`

use agent_run_daemon::protocol::{Answer, Condition, Obeyed, Order, Question};
use agent_run_recorder::{Filter, Run, State};
use agent_run_runner::user_name;
use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use crate::args::Options;
use crate::log::text::command;
use crate::output::{Output, explanation, size, tell};
use crate::select::whose;
use crate::source::Source;

#[derive(Args)]
pub struct Targets {
    /// An id, the start of one, or a name
    #[arg(required_unless_present = "all")]
    runs: Vec<String>,
    /// Every live run that you can see, or that --name and --user choose
    #[arg(long, conflicts_with = "runs")]
    all: bool,
}

pub const COLUMNS: [&str; 9] =
    ["RUN", "NAME", "USER", "STATE", "AGE", "PROCS", "CPU", "MEMORY", "COMMAND"];

fn running(options: &Options, source: &mut Source) -> Result<Vec<Run>> {
    source.runs(&Filter { running: true, ..whose(options)? })
}

/// A run that ends while it is asked is left out.
pub fn survey(options: &Options, source: &mut Source) -> Result<Vec<(Run, Obeyed)>> {
    let mut live = Vec::new();
    for run in running(options, source)? {
        match source.order(&run.start.id, &Order::Status) {
            Ok(status) => live.push((run, status)),
            // It is starting, ending or not answering, and has no more to tell.
            Err(_) if source.find(Some(&run.start.id))?.state == State::Running => {
                live.push((run, Obeyed::default()))
            }
            Err(_) => {}
        }
    }
    Ok(live)
}

pub fn row((run, status): &(Run, Obeyed)) -> [String; 9] {
    let state = match status.condition {
        Condition::Running if !status.questions.is_empty() => "asking",
        Condition::Running => "running",
        Condition::Paused => "paused",
        Condition::Stopped => "stopped",
    };
    [
        run.start.id.clone(),
        run.start.name.clone().unwrap_or("-".into()),
        user_name(run.start.uid),
        state.into(),
        clock(Timestamp::now().duration_since(run.start.started).as_secs()),
        status.usage.processes.to_string(),
        format!("{:.1}s", status.usage.cpu_seconds),
        size(status.usage.memory),
        command(run),
    ]
}

pub fn clock(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

pub fn ps(options: &Options) -> Result<i32> {
    let (live, mut output) = (survey(options, &mut Source::open(options)?)?, Output::new());
    if !options.json {
        let mut rows =
            Vec::from_iter([COLUMNS.map(String::from)].into_iter().chain(live.iter().map(row)));
        for ([.., command], (_, status)) in rows[1..].iter_mut().zip(&live) {
            if !status.consumption.is_nothing() {
                command.insert_str(0, &format!("[{}] ", status.consumption));
            }
        }
        output.table(&rows)?;
        return output.finish(true);
    }
    for (Run { start, .. }, status) in live {
        output.json(&json!({
            "id": start.id, "name": start.name, "uid": start.uid, "started": start.started, "command": start.command,
            "workspace": start.workspace, "decider": start.decider, "state": status.condition, "usage": status.usage,
            "consumption": status.consumption, "questions": status.questions.len(),
        }))?;
    }
    output.finish(true)
}

/// A name stands for every live run that has it.
pub fn order(options: &Options, targets: &Targets, order: &Order, done: &str) -> Result<i32> {
    let mut source = Source::open(options)?;
    let live = running(options, &mut source)?;
    let mut ids: Vec<_> =
        live.iter().filter(|_| targets.all).map(|run| run.start.id.clone()).collect();
    for wanted in &targets.runs {
        let before = ids.len();
        ids.extend(
            live.iter()
                .filter(|run| run.start.name.as_ref() == Some(wanted))
                .map(|run| run.start.id.clone()),
        );
        if ids.len() == before {
            let run = source.find(Some(wanted))?;
            ensure!(run.state == State::Running, "run {} is not running", run.start.id);
            ensure!(
                live.iter().any(|it| it.start.id == run.start.id),
                "run {} has another name or user",
                run.start.id
            );
            ids.push(run.start.id);
        }
    }
    let (mut output, mut failures) = (Output::new(), Vec::new());
    for id in ids {
        match source.order(&id, order) {
            Ok(Obeyed { note, .. }) if options.json => {
                output.json(&json!({ "run": id, "done": done, "note": note }))?
            }
            Ok(Obeyed { note, .. }) => output
                .line(format!("{done} {id}{}", note.map_or_default(|it| format!(": {it}"))))?,
            Err(error) => failures.push(format!("agent-run: run {id} was not {done}: {error:#}")),
        }
    }
    output.flush()?;
    tell(&failures);
    output.finish(failures.is_empty())
}

fn questions(options: &Options, source: &mut Source) -> Result<Vec<Question>> {
    Ok(survey(options, source)?.into_iter().flat_map(|(_, status)| status.questions).collect())
}

pub fn approvals(options: &Options) -> Result<i32> {
    let mut output = Output::new();
    for question in questions(options, &mut Source::open(options)?)? {
        if options.json {
            output.json(&question)?;
            continue;
        }
        let Question { id, run, program, pid, target, rule, reason, .. } = &question;
        let action = question.verb();
        let left = clock(question.expires.duration_since(Timestamp::now()).as_secs());
        output
            .line(format!("{id}  {action} {target}  [{program} {pid}, run {run}, {left} left]"))?;
        let always = question
            .always
            .iter()
            .flat_map(|lines| lines.lines())
            .map(|line| format!("        --always adds: {line}"));
        output.lines(explanation(8, rule, reason, None).into_iter().chain(always))?;
    }
    output.finish(true)
}

/// Only a whole id will do: the start of one could come to mean another question.
pub fn answer(options: &Options, id: &str, answer: Answer) -> Result<i32> {
    let (mut source, id) = (Source::open(options)?, id.trim().to_lowercase());
    let mut found = questions(options, &mut source)?.into_iter().filter(|it| it.id == id);
    let question = found.next().with_context(|| {
        format!("no question `{id}` is waiting; `agent-run approvals` lists them")
    })?;
    ensure!(
        found.next().is_none(),
        "several runs have a question `{id}`; answer it in `agent-run top`"
    );
    let obeyed = source.order(&question.run, &Order::Answer { question: id, answer })?;
    let (mut output, done) =
        (Output::new(), if answer == Answer::No { "rejected" } else { "approved" });
    if options.json {
        output.json(&json!({ "question": question, "answer": answer, "note": obeyed.note }))?;
    } else {
        output.line(format!("{done} {} {}", question.verb(), question.target))?;
        output.lines(obeyed.note)?;
    }
    output.finish(true)
}
