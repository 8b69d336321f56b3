//! `agent-run log`

pub mod evidence;
mod otlp;
pub mod text;
pub mod tree;

use std::collections::HashMap;
use std::time::Duration;

use agent_run_recorder::{Filter, Recorded, Run, State};
use anyhow::Result;
use clap::Args;
use jiff::tz::TimeZone;

use crate::args::Options;
use crate::output::{Output, count, tell};
use crate::select::{Events, Runs};
use crate::source::Source;

const FOLLOW_EVERY: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Log {
    #[command(subcommand)]
    task: Option<evidence::Task>,
    #[command(flatten)]
    which: Runs,
    #[command(flatten)]
    events: Events,
    /// List the runs, and not their events
    #[arg(long, group = "view", conflicts_with_all = ["verdict", "action", "program", "path", "host"])]
    runs: bool,
    /// Show the events in order [default]
    #[arg(long, group = "view")]
    timeline: bool,
    /// Show which program started which
    #[arg(long, group = "view")]
    tree: bool,
    /// Print OpenTelemetry logs, as OTLP/JSON
    #[arg(long, group = "view")]
    otlp: bool,
    /// Wait for more events, until the run ends if there is only one
    #[arg(short, long, conflicts_with_all = ["runs", "tree"])]
    follow: bool,
}

pub fn log(options: &Options, log: Log) -> Result<i32> {
    if let Some(task) = log.task {
        return evidence::perform(options, task);
    }
    let (mut source, mut output, zone) =
        (Source::open(options)?, Output::new(), TimeZone::system());
    if log.runs {
        let filter = log.which.filter(options, &mut source)?;
        for run in source.runs(&filter)? {
            if options.json {
                output.json(&run)
            } else {
                output.line(text::headline(&run, &zone))
            }?;
        }
        return output.finish(true);
    }
    let filter = log.which.or_latest(options, &mut source)?;
    let filter = log.events.narrow(filter)?;
    if log.tree {
        source.runs(&filter)?.iter().for_each(mention_holes);
        return tree::show(&mut source, &filter, options.json);
    }
    let mut runs = Known { source: Source::open(options)?, runs: HashMap::new() };
    let (mut batch, mut heading) = (otlp::Batch::default(), None);
    let is_text = !log.otlp && !options.json;
    if let Some(id) = filter.run.as_ref().filter(|_| is_text) {
        let run = runs.get(id)?;
        output.line(text::headline(run, &zone))?;
        heading = Some((id.clone(), zone.to_datetime(run.start.started).date()));
    }
    let mut after = 0;
    loop {
        // Before the events, so that none can come between the last of them and the end.
        let run = filter.run.as_deref().map(|id| source.find(Some(id))).transpose()?;
        after = source.events(&Filter { after, ..filter.clone() }, |recorded: Recorded| {
            if log.otlp {
                return Ok(batch.add(runs.get(&recorded.run)?, &recorded, &mut output)?);
            }
            if !is_text {
                return Ok(output.json(&recorded)?);
            }
            let day = zone.to_datetime(recorded.event.time).date();
            match heading.replace((recorded.run.clone(), day)) {
                Some((run, before)) if run == recorded.run && before == day => {}
                Some((run, _)) if run == recorded.run => output.line(day.to_string())?,
                _ => {
                    let run = runs.get(&recorded.run)?;
                    output.line(text::headline(run, &zone))?;
                    if zone.to_datetime(run.start.started).date() != day {
                        output.line(day.to_string())?;
                    }
                }
            }
            Ok(output.lines(text::lines(&recorded.event, &zone))?)
        })?;
        batch.flush(&mut output)?;
        output.flush()?;
        if !log.follow || run.as_ref().is_some_and(|run| run.state != State::Running) {
            run.iter().for_each(mention_holes);
            return output.finish(true);
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}

/// The runs that events have named. It has a source of its own, since the other is in mid-answer.
struct Known {
    source: Source,
    runs: HashMap<String, Run>,
}

impl Known {
    fn get(&mut self, id: &str) -> Result<&Run> {
        if !self.runs.contains_key(id) {
            self.runs.insert(id.into(), self.source.find(Some(id))?);
        }
        Ok(&self.runs[id])
    }
}

pub fn mention_holes(run: &Run) {
    let holes = [
        (run.lost > 0)
            .then(|| format!("{} could not be recorded", count(run.lost as u64, "further denial"))),
        run.pruned.as_ref().map(|mark| {
            format!("pruning has taken the first {}", count(mark.position as u64, "event"))
        }),
        (run.state == State::Crashed)
            .then(|| "the run has no end: its last moments may be missing".into()),
    ];
    tell(
        &holes
            .into_iter()
            .flatten()
            .map(|hole| format!("agent-run: run {}: {hole}", run.start.id))
            .collect::<Vec<_>>(),
    );
}
