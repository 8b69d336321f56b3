//! `agent-run log verify`, `export`, `key` and `prune`

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;
use std::time::Duration;

use agent_run_daemon::protocol::{Message, Query};
use agent_run_policy::quota;
use agent_run_recorder::{Findings, PublicKey, Retention, State, verify_export};
use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use serde_json::json;

use crate::args::Options;
use crate::output::{Output, count};
use crate::progress::showing;
use crate::select::one_run;
use crate::source::{Source, one};

#[derive(Subcommand)]
pub enum Task {
    /// Check that nothing in the record, or in an exported run, has been changed
    Verify {
        /// What `log export` printed [default: the whole record]
        file: Option<PathBuf>,
        /// The public key that it must be signed with, or a file that holds it [default: the record's]
        #[arg(long, value_parser = key)]
        key: Option<PublicKey>,
    },
    /// Print a run with all that it takes to verify it elsewhere
    Export {
        /// An id, the start of one, or a name [default: the latest]
        run: Option<String>,
    },
    /// Print the record's public key
    Key,
    /// Remove the oldest events and runs
    #[command(arg_required_else_help = true)]
    Prune(Keep),
}

#[derive(Args)]
pub struct Keep {
    /// Remove what is older than this, such as 90d
    #[arg(long, value_name = "AGE", value_parser = age)]
    max_age: Option<Duration>,
    /// Remove the oldest until the record is no larger than this, such as 2GiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_size: Option<u64>,
}

impl From<Keep> for Retention {
    fn from(Keep { max_age, max_size }: Keep) -> Retention {
        Retention { max_age, max_size }
    }
}

fn age(text: &str) -> Result<Duration, &'static str> {
    quota::duration(text).ok_or("give a number of s, m, h or d, such as 90d")
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    // A bare number is more likely a slip than a size in bytes.
    quota::size(text)
        .filter(|_| text.ends_with(['b', 'B']))
        .ok_or("give a size with its unit, such as 2GiB")
}

fn key(text: &str) -> Result<PublicKey, String> {
    let in_file = std::fs::read_to_string(text);
    in_file
        .as_deref()
        .unwrap_or(text)
        .trim_start_matches('\u{feff}')
        .trim()
        .parse()
        .map_err(|why| format!("{why}, or a file of them"))
}

pub fn perform(options: &Options, task: Task) -> Result<i32> {
    let (source, mut output) = (|| Source::open(options), Output::new());
    match task {
        Task::Verify { file: None, key } => {
            return conclude(
                &showing("verifying", || one!(source()?, Query::Verify(key), Findings))?,
                options,
            );
        }
        Task::Verify { file: Some(path), key } => {
            let own = || {
                one!(source()?, Query::Key, Key)
                    .context("give the public key of the record that it came from, with --key")
            };
            let file =
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let key = key.map_or_else(own, Ok)?;
            return conclude(
                &showing("verifying", || verify_export(BufReader::new(file), key))?,
                options,
            );
        }
        Task::Export { run } => {
            let mut source = source()?;
            let id = one_run(options, &mut source, run.as_deref())?.start.id;
            source.query(Query::Export(id), |message| match message {
                Message::Line(line) => Ok(output.json(&line)?),
                _ => Ok(()),
            })?
        }
        Task::Key => {
            let key = one!(source()?, Query::Key, Key)?;
            if options.json {
                output.json(&json!({ "key": key }))
            } else {
                output.line(key.to_string())
            }?
        }
        Task::Prune(keep) => {
            let pruned = showing("pruning", || one!(source()?, Query::Prune(keep.into()), Pruned))?;
            let said = format!(
                "removed {} and {}",
                count(pruned.runs, "run"),
                count(pruned.events, "event")
            );
            if options.json { output.json(&pruned) } else { output.line(said) }?
        }
    }
    output.finish(true)
}

fn conclude(findings: &Findings, options: &Options) -> Result<i32> {
    let (mut output, is_whole) = (Output::new(), findings.faults.is_empty());
    if options.json {
        let mut value = json!(findings);
        value["ok"] = is_whole.into();
        output.json(&value)?;
        return output.finish(is_whole);
    }
    for it in &findings.unfinished {
        let how = if it.state == State::Running {
            "is still running"
        } else {
            "crashed, or could no longer be recorded"
        };
        output.line(format!("run {} {how}; it is whole up to event {}", it.run, it.events))?;
    }
    if findings.lost > 0 {
        output.line(format!(
            "the chains count {} that could not be recorded",
            count(findings.lost, "denial")
        ))?;
    }
    findings.faults.iter().try_for_each(|fault| output.line(format!("TAMPERED {fault}")))?;
    output.line(match is_whole {
        true => format!(
            "ok: {} and {}, signed by {}",
            count(findings.runs, "run"),
            count(findings.events, "event"),
            findings.key
        ),
        false => format!("failed: {}", count(findings.faults.len() as u64, "fault")),
    })?;
    output.finish(is_whole)
}
