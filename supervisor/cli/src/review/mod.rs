//! `agent-run diff`, `apply` and `discard`

mod patch;

use std::path::{Component, Path, PathBuf};
use std::process::Command;

use agent_run_policy::Policy;
use agent_run_policy::view::Node;
use agent_run_review::{Change, Recovery, Review, choose};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use crate::args::Options;
use crate::output::{Output, count, tell};
use crate::progress::showing;
use crate::setting::own_context;

const MAX_LISTED: usize = 20;

#[derive(Args, Default)]
pub struct Chosen {
    /// A run's id, the start of one, or a name, and then paths [default: all of this project's latest]
    #[arg(value_name = "RUN|PATH")]
    words: Vec<PathBuf>,
    /// Only the changes at or beneath these
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

/// What becomes of a review when its run ends.
#[derive(Clone, Copy, ValueEnum)]
pub enum Fate {
    Keep,
    Apply,
    Discard,
}

/// A review, and the paths that were asked for, from its workspace.
struct Opened {
    review: Review,
    paths: Vec<PathBuf>,
    is_held: bool,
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
    (!changes.is_empty())
        .then(|| showing("applying", || opened.review.apply(&changes)))
        .transpose()?;
    opened.finish("applied", &changes, &rest)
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
    opened.finish("discarded", &changes, &rest)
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
    let chosen = Chosen { words: vec![run.clone().into()], ..Chosen::default() };
    let opened = match fate {
        Fate::Apply => return apply(options, chosen, false),
        Fate::Discard => return discard(options, chosen),
        Fate::Keep => Opened::new(options, chosen)?.held()?,
    };
    let changes = opened.review.changes()?;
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

impl Opened {
    fn new(options: &Options, Chosen { mut words, paths }: Chosen) -> Result<Opened> {
        let context = own_context()?;
        let here =
            options.workspace.as_deref().map_or(Ok(context.cwd.clone()), Path::canonicalize)?;
        agent_run_runner::override_own_permissions()?;
        let mut pending = Review::pending(&context.state_dir)?;
        let word =
            words.first().and_then(|it| it.to_str()).filter(|it| !it.is_empty()).map(String::from);
        let at = match word.as_deref().map(|word| named(&pending, word)).transpose()?.flatten() {
            Some(at) => {
                let word = words.remove(0);
                let is_path = |it: &Change| {
                    pending[at].head.workspace.join(&it.path) == context.cwd.join(&word)
                };
                ensure!(
                    word == Path::new(&pending[at].head.run)
                        || !pending[at].changes().is_ok_and(|all| all.iter().any(is_path)),
                    "`{}` is both a run and a path; give the run's whole id, or put `--` before the path",
                    word.display()
                );
                at
            }
            None => latest(&pending, &here)?,
        };
        let review = pending.swap_remove(at);
        let is_held = review.hold();
        match is_held.then(|| review.recover()).transpose()?.flatten() {
            Some(Recovery::Completed) => {
                tell(&["agent-run: completed an apply that was cut short".into()])
            }
            Some(Recovery::RolledBack(why)) => {
                tell(&[format!("agent-run: undid an apply that was cut short: {why:#}")])
            }
            None => {}
        }
        let workspace = &review.head.workspace;
        let base = if context.cwd.starts_with(workspace) { &context.cwd } else { workspace };
        let paths = words.iter().chain(&paths).map(|path| {
            let inside = lexical(&base.join(path)).strip_prefix(workspace).map(PathBuf::from);
            inside.ok().with_context(|| {
                format!("{} is outside the workspace {}", path.display(), workspace.display())
            })
        });
        Ok(Opened { paths: paths.collect::<Result<_>>()?, review, is_held })
    }

    fn held(self) -> Result<Opened> {
        let run = &self.review.head.run;
        ensure!(self.is_held, "run {run} has not ended, or its changes are being applied");
        Ok(self)
    }

    /// The changes that were asked for, and the rest.
    fn split(&self, to_apply: bool) -> Result<(Vec<Change>, Vec<Change>)> {
        let changes = showing("comparing", || self.review.changes())?;
        if self.paths.is_empty() {
            return Ok((changes, Vec::new()));
        }
        let touched: std::collections::HashSet<_> =
            changes.iter().flat_map(|it| it.path.ancestors()).collect();
        if let Some(path) = self.paths.iter().find(|it| !touched.contains(it.as_path())) {
            bail!(
                "`{}` is no run under review, and run {} has no change there",
                path.display(),
                self.review.head.run
            );
        }
        Ok(choose(changes, &self.paths, to_apply))
    }

    fn finish(self, what: &str, done: &[Change], rest: &[Change]) -> Result<i32> {
        let number = |changes| count(patch::shown(changes, false).0.len() as u64, "change");
        let left = if rest.is_empty() {
            String::new()
        } else {
            format!(", which leaves {}", number(rest))
        };
        tell(&[format!(
            "agent-run: {what} {} of run {}{left}",
            number(done),
            self.review.head.run
        )]);
        rest.is_empty().then(|| self.review.remove()).transpose().map(|_| 0)
    }
}

fn named(pending: &[Review], word: &str) -> Result<Option<usize>> {
    let by_name = pending.iter().rposition(|it| it.head.name.as_deref() == Some(word));
    let by_id: Vec<_> =
        (0..pending.len()).filter(|at| pending[*at].head.run.starts_with(word)).collect();
    ensure!(
        by_name.is_some() || by_id.len() < 2,
        "`{word}` is the start of more than one run's id"
    );
    Ok(by_name.or(by_id.first().copied()))
}

/// An older one has to be named, or a second `apply` would take what nobody has looked at.
fn latest(pending: &[Review], here: &Path) -> Result<usize> {
    if let Some(at) = pending.iter().rposition(|it| here.starts_with(&it.head.workspace))
        && !pending[at].is_superseded()?
    {
        return Ok(at);
    }
    ensure!(
        !pending.is_empty(),
        "no changes wait for review; `agent-run --review -- COMMAND` holds a run's"
    );
    let others =
        pending.iter().map(|it| format!("{} in {}", it.head.run, it.head.workspace.display()));
    bail!(
        "nothing of this project's latest run waits for review; name one of: {}",
        Vec::from_iter(others).join(", ")
    )
}

/// Resolves `..` by name, since the path may exist only in the review.
fn lexical(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut path, component| {
        match component {
            Component::ParentDir => _ = path.pop(),
            component => path.push(component),
        }
        path
    })
}
