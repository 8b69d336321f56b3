//! Which review a command is about, and which of its changes.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use agent_run_review::{Change, Recovery, Review, choose};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use crate::args::Options;
use crate::output::tell;
use crate::progress::showing;
use crate::setting::own_context;

#[derive(Args)]
pub struct Chosen {
    /// A run's id, the start of one, or a name, and then paths [default: all of this project's latest]
    #[arg(value_name = "RUN|PATH")]
    words: Vec<PathBuf>,
    /// Only the changes at or beneath these
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl Chosen {
    pub fn run(id: &str) -> Chosen {
        Chosen { words: vec![id.into()], paths: Vec::new() }
    }
}

pub struct Opened {
    pub review: Review,
    /// From its workspace.
    pub paths: Vec<PathBuf>,
    pub is_held: bool,
}

impl Opened {
    pub fn new(options: &Options, Chosen { mut words, paths }: Chosen) -> Result<Opened> {
        let context = own_context()?;
        let here =
            options.workspace.as_deref().map_or(Ok(context.cwd.clone()), Path::canonicalize)?;
        agent_run_runner::override_own_permissions()?;
        let mut pending = Review::pending(&context.state_dir)?;
        let around = pending.iter().map(|it| &it.head.workspace).filter(|it| here.starts_with(it));
        let project = around.max().cloned();
        let is_ours = |it: &Review| Some(&it.head.workspace) == project.as_ref();
        for review in pending.iter().filter(|it| is_ours(it) && it.is_half_applied()) {
            hold(review)?;
        }

        let word = words.first().and_then(|it| it.to_str()).unwrap_or_default();
        let at = match pending.iter().position(|it| it.head.run == word) {
            Some(at) => Some(at),
            // A short word must not reach into another project.
            None => named(&pending, word, &context.cwd.join(word), |it| {
                project.is_none() || is_ours(it)
            })?,
        };
        words.drain(..usize::from(at.is_some()));
        let at = at.map_or_else(|| latest(&pending, is_ours), Ok)?;
        let review = pending.swap_remove(at);
        let workspace = &review.head.workspace;
        let base = if context.cwd.starts_with(workspace) { &context.cwd } else { workspace };
        let paths = words.iter().chain(&paths).map(|path| {
            within(workspace, &base.join(path)).with_context(|| {
                format!("{} is outside the workspace {}", path.display(), workspace.display())
            })
        });
        Ok(Opened { paths: paths.collect::<Result<_>>()?, is_held: hold(&review)?, review })
    }

    pub fn held(self) -> Result<Opened> {
        let run = &self.review.head.run;
        ensure!(self.is_held, "run {run} has not ended, or its changes are being applied");
        Ok(self)
    }

    /// The changes that were asked for, and the rest.
    pub fn split(&self, to_apply: bool) -> Result<(Vec<Change>, Vec<Change>)> {
        let changes = showing("comparing", || self.review.changes())?;
        if self.paths.is_empty() {
            return Ok((changes, Vec::new()));
        }
        let touched: HashSet<_> = changes.iter().flat_map(|it| it.path.ancestors()).collect();
        if let Some(path) = self.paths.iter().find(|it| !touched.contains(it.as_path())) {
            let (path, run) = (path.display(), &self.review.head.run);
            bail!(
                "`{path}` is no run of this project's under review, and run {run} has no change there"
            );
        }
        Ok(choose(changes, &self.paths, to_apply))
    }
}

/// Returns whether the review is ours to change. If so, no apply of it is left half done.
fn hold(review: &Review) -> Result<bool> {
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
    Ok(is_held)
}

/// The candidate that has `word` for its name, or for the start of its id. It could also mean `path`.
fn named(
    pending: &[Review],
    word: &str,
    path: &Path,
    is_candidate: impl Fn(&Review) -> bool,
) -> Result<Option<usize>> {
    let candidates =
        || pending.iter().enumerate().filter(|(_, it)| !word.is_empty() && is_candidate(it));
    let by_name = candidates().rfind(|(_, it)| it.head.name.as_deref() == Some(word));
    let by_id: Vec<_> = candidates().filter(|(_, it)| it.head.run.starts_with(word)).collect();
    let Some((at, _)) = by_name.or(by_id.first().copied()) else { return Ok(None) };
    let changes_it = |(_, it): (_, &Review)| {
        let is_beneath = |change: &Change| it.head.workspace.join(&change.path).starts_with(path);
        it.changes().is_ok_and(|all| all.iter().any(is_beneath))
    };
    let is_path =
        candidates().any(changes_it) || (by_name.is_none() && path.symlink_metadata().is_ok());
    // Nobody means a run by so little of its id, if a path is called so.
    if is_path && by_name.is_none() {
        return Ok(None);
    }
    ensure!(
        !is_path,
        "`{word}` is both a run and a path; give the run's whole id, or put `--` before the path"
    );
    ensure!(
        by_name.is_some() || by_id.len() == 1,
        "`{word}` is the start of more than one run's id"
    );
    Ok(Some(at))
}

/// An older one has to be named, or a second `apply` would take what nobody has looked at.
fn latest(pending: &[Review], is_ours: impl Fn(&Review) -> bool) -> Result<usize> {
    if let Some(at) = pending.iter().rposition(is_ours)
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

/// `path` from the workspace. Inside that it is taken by name, since it may exist only in the review.
fn within(workspace: &Path, path: &Path) -> Option<PathBuf> {
    let path = path.components().fold(PathBuf::new(), |mut path, component| {
        match component {
            Component::ParentDir => _ = path.pop(),
            component => path.push(component),
        }
        path
    });
    let is_top = |it: &&Path| it.canonicalize().is_ok_and(|it| it == workspace);
    Some(path.strip_prefix(path.ancestors().filter(is_top).last()?).ok()?.into())
}
