//! `agent-run diff`, `apply` and `discard`

mod opened;
mod patch;

use std::process::Command;

use agent_run_policy::Policy;
use agent_run_policy::view::Node;
use agent_run_review::Change;
use anyhow::{Context, Result};
use clap::ValueEnum;
use nix::sys::signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SigSet};

use crate::args::Options;
use crate::output::{Output, count, tell};
use crate::progress::showing;
pub use opened::Chosen;
use opened::Opened;

const MAX_LISTED: usize = 20;

/// What becomes of a review when its run ends.
#[derive(Clone, Copy, ValueEnum)]
pub enum Fate {
    Keep,
    Apply,
    Discard,
}

pub fn diff(options: &Options, chosen: Chosen, names_only: bool) -> Result<i32> {
    let opened = Opened::new(options, chosen)?;
    if !opened.is_held {
        tell(&["agent-run: the run has not ended, so there may be more to come".into()]);
    }
    let (changes, mut output) = (opened.split(true)?.0, Output::new());
    let (shown, in_git) = patch::shown(&changes, !options.json && opened.paths.is_empty());
    for change in shown {
        match (options.json, names_only) {
            (true, _) => output.json(&patch::json(change))?,
            (_, true) => output.line(patch::name(change))?,
            _ => patch::write(&mut output, &opened.review, change, &changes)?,
        }
    }
    output.flush()?;
    if in_git > 0 {
        let (run, changes) = (&opened.review.head.run, count(in_git, "change"));
        tell(&[format!(
            "agent-run: and {changes} in .git; `agent-run diff {run} .git` shows those"
        )]);
    }
    output.finish(true)
}

pub fn apply(options: &Options, chosen: Chosen, force: bool) -> Result<i32> {
    let opened = Opened::new(options, chosen)?.held()?;
    let (changes, rest) = opened.split(true)?;
    let conflicts: Vec<_> = changes.iter().filter(|it| it.conflicts && !force).collect();
    if !conflicts.is_empty() {
        let run = &opened.review.head.run;
        let mut lines =
            vec!["agent-run: nothing was applied; these have changed since the run began:".into()];
        lines.extend(listed(conflicts.iter().map(|it| it.path.display().to_string())));
        lines.push(format!("to keep yours: agent-run discard {run} PATH...; to overwrite them: agent-run apply {run} --force"));
        tell(&lines);
        return Ok(1);
    }
    // Ctrl-C does not leave it half done.
    SigSet::from_iter([SIGINT, SIGTERM, SIGHUP, SIGQUIT]).thread_block()?;
    if !changes.is_empty() {
        showing("applying", || opened.review.apply(&changes))?;
    }
    finish(options, opened, "applied", &changes, &rest)
}

pub fn discard(options: &Options, chosen: Chosen) -> Result<i32> {
    let opened = Opened::new(options, chosen)?.held()?;
    if opened.paths.is_empty() {
        // With no look at the workspace, which may be gone.
        tell(&[format!("agent-run: discarded the changes of run {}", opened.review.head.run)]);
        return opened.review.remove().map(|()| 0);
    }
    let (changes, rest) = opened.split(false)?;
    opened.review.settle(changes.iter().map(|it| it.path.as_path()))?;
    finish(options, opened, "discarded", &changes, &rest)
}

/// Names what a run may change that is not held for review.
pub fn warn_of_the_rest(policy: &Policy) {
    let nodes =
        policy.view.nodes.iter().filter(|(_, it)| matches!(it, Node::Host { writable: true, .. }));
    let mirrored = policy.view.mirrored_directories().into_iter().filter(|(_, writable)| *writable);
    let places = nodes.map(|(path, _)| path.as_path()).chain(mirrored.map(|(path, _)| path));
    let outside = places.filter(|it| !it.starts_with(&policy.context.workspace));
    let outside: Vec<_> = outside.map(|it| it.display().to_string()).collect();
    if !outside.is_empty() {
        tell(&[format!(
            "agent-run: only the workspace is reviewed; changes in {} happen at once",
            outside.join(", ")
        )]);
    }
}

/// Has another process see to a run's review, since only one with a single thread can gain the
/// right to read all of it. Returns whether that went well.
pub fn conclude_apart(run: &str, fate: Fate) -> Result<bool> {
    let fate = fate.to_possible_value().context("a fate has a name")?;
    Ok(Command::new("/proc/self/exe").args(["conclude", run, fate.get_name()]).status()?.success())
}

pub fn conclude(options: &Options, run: String, fate: Fate) -> Result<i32> {
    let chosen = Chosen::run(&run);
    let opened = match fate {
        Fate::Apply => return apply(options, chosen, false),
        Fate::Discard => return discard(options, chosen),
        Fate::Keep => Opened::new(options, chosen)?.held()?,
    };
    let changes = opened.review.conclude()?;
    if changes.is_empty() {
        tell(&["agent-run: the run changed nothing in the workspace".into()]);
        return opened.review.remove().map(|()| 0);
    }
    let (shown, in_git) = patch::shown(&changes, true);
    let mut lines = vec![format!(
        "agent-run: these wait for `agent-run diff`, and `apply` or `discard` (run {run})"
    )];
    lines.extend(listed(shown.into_iter().map(patch::name)));
    lines.extend((in_git > 0).then(|| format!("  {} in .git", count(in_git, "change"))));
    tell(&lines);
    Ok(0)
}

fn listed(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    let more = (lines.len() > MAX_LISTED).then(|| format!("and {} more", lines.len() - MAX_LISTED));
    lines.take(MAX_LISTED).chain(more).map(|line| format!("  {line}"))
}

fn finish(
    options: &Options,
    opened: Opened,
    what: &str,
    done: &[Change],
    rest: &[Change],
) -> Result<i32> {
    let number = |changes| count(patch::shown(changes, false).0.len() as u64, "change");
    let left =
        if rest.is_empty() { String::new() } else { format!(", which leaves {}", number(rest)) };
    tell(&[format!("agent-run: {what} {} of run {}{left}", number(done), opened.review.head.run)]);
    if rest.is_empty() {
        opened.review.remove()?;
    }
    let mut output = Output::new();
    patch::shown(done, false)
        .0
        .into_iter()
        .filter(|_| options.json)
        .try_for_each(|it| output.json(&patch::json(it)))?;
    output.finish(true)
}
