//! The renames of an apply. Each step has a slot in the staging directory, and whether that is
//! taken says whether the step is done. So after a crash the same plan can go on, or go back.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use crate::notes::Note;
use crate::tree::Tree;
use crate::{Entry, Kind, Review, load, store};

const FILE: &str = "applying.json";

pub type Plan = Vec<(OsString, Step)>;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// Moves this out of the workspace, into the slot.
    Take(Entry),
    /// Moves this out of the slot.
    Put(Entry),
    /// Gives a directory that stays another mode.
    Mode(Entry, u32),
}

impl Step {
    pub fn entry(self) -> Entry {
        let (Step::Take(entry) | Step::Put(entry) | Step::Mode(entry, _)) = self;
        entry
    }
}

pub fn slot(number: usize) -> PathBuf {
    number.to_string().into()
}

/// What became of an apply that was cut short.
pub enum Recovery {
    Completed,
    RolledBack(anyhow::Error),
}

impl Review {
    /// The built-in policies keep every run from writing there.
    pub(crate) fn staging(&self) -> PathBuf {
        format!(".agent-run-apply-{}", self.head.run).into()
    }

    pub(crate) fn commit_to(&self, plan: &Plan) -> Result<()> {
        store(&self.directory.join(FILE), plan)
    }

    pub fn is_half_applied(&self) -> bool {
        self.directory.join(FILE).exists()
    }

    /// Sees to an apply that was cut short, if there is one. The review is held.
    pub fn recover(&self) -> Result<Option<Recovery>> {
        if let Some(plan) = load(&self.directory.join(FILE))?
            && let [host, _] = self.trees()?
            && host.entry(&self.staging())?.is_some()
        {
            let outcome = self.carry_out(&plan, &host, &host.subtree(&self.staging())?)?;
            return Ok(Some(outcome.map_or_else(Recovery::RolledBack, |()| Recovery::Completed)));
        }
        self.tidy().map(|()| None)
    }

    /// The inner error says why all was put back.
    pub(crate) fn carry_out(&self, plan: &Plan, host: &Tree, staging: &Tree) -> Result<Result<()>> {
        let steps = plan.iter().enumerate().map(|(number, (path, step))| Move {
            host,
            staging,
            path: Path::new(path),
            slot: slot(number),
            step: *step,
        });
        let outcome = steps.clone().try_for_each(|it| {
            it.forward().with_context(|| format!("cannot change {}", it.path.display()))
        });
        let notes = match &outcome {
            Ok(()) => plan.iter().map(|(path, _)| Note::Settled(path.clone())).collect(),
            Err(cause) => roll_back(steps.rev().collect()).with_context(|| {
                let staging = self.head.workspace.join(self.staging());
                format!(
                    "{cause:#}; nor can the apply be undone, so your own files are kept in {}",
                    staging.display()
                )
            })?,
        };
        rustix::fs::syncfs(&host.0)?;
        self.note(notes)?;
        self.tidy().map(|()| outcome)
    }

    /// Once the staging directory holds nothing that is still wanted.
    pub(crate) fn tidy(&self) -> Result<()> {
        let gone = |it: std::io::Result<()>| {
            it.or_else(
                |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) },
            )
        };
        gone(fs::remove_file(self.directory.join(FILE)))?;
        self.handle.sync_all()?;
        Ok(gone(fs::remove_dir_all(self.head.workspace.join(self.staging())))?)
    }
}

fn roll_back(steps: Vec<Move>) -> Result<Vec<Note>> {
    // What the user has gone on to change, between a crash and now, stays as it is.
    let (mut kept, mut restored) = (HashSet::new(), Vec::new());
    for it in &steps {
        let is_staged = it.staging.entry(&it.slot)?.is_some();
        match it.step {
            Step::Mode(before, mode)
                if it.host.entry(it.path)?.is_some_and(|it| it.mode == mode) =>
            {
                it.set_mode(before.mode)?
            }
            Step::Put(put) if !is_staged && is_still(it.host, it.path, put)? => it.take()?,
            Step::Put(_) if !is_staged => _ = kept.insert(it.path),
            Step::Take(taken) if is_staged && !kept.contains(it.path) => {
                let is_unchanged =
                    is_still(it.staging, &it.slot, taken)? || taken.kind == Kind::Directory;
                it.put()?;
                restored.extend(is_unchanged.then_some(it));
            }
            _ => {}
        }
    }
    let stamp =
        |it: &Move| Some(Note::Restored(it.path.into(), it.host.entry(it.path).ok()??.changed));
    let settled = kept.into_iter().map(|path| Note::Settled(path.into()));
    Ok(restored.into_iter().filter_map(stamp).chain(settled).collect())
}

/// Whether `path` is the file that was seen, or that directory with nothing in it.
fn is_still(tree: &Tree, path: &Path, seen: Entry) -> Result<bool> {
    Ok(match tree.entry(path)?.filter(|now| (now.kind, now.inode) == (seen.kind, seen.inode)) {
        Some(now) if now.kind == Kind::Directory => tree.subtree(path)?.names()?.is_empty(),
        Some(now) => (now.modified, now.size, now.mode) == (seen.modified, seen.size, seen.mode),
        None => false,
    })
}

struct Move<'a> {
    host: &'a Tree,
    staging: &'a Tree,
    path: &'a Path,
    slot: PathBuf,
    step: Step,
}

impl Move<'_> {
    fn forward(&self) -> Result<()> {
        let is_staged = self.staging.entry(&self.slot)?.is_some();
        match self.step {
            Step::Take(seen) => {
                (!is_staged).then(|| self.take()).transpose()?;
                // Afterwards, so that no change can come between the look and the move.
                ensure!(is_still(self.staging, &self.slot, seen)?, "you have changed it meanwhile");
                Ok(())
            }
            Step::Put(_) if is_staged => self.put(),
            Step::Put(_) => Ok(()),
            Step::Mode(_, mode) => self.set_mode(mode),
        }
    }

    fn take(&self) -> Result<()> {
        let (directory, name) = self.host.place(self.path)?;
        Ok(renameat_with(directory, name, &self.staging.0, &self.slot, RenameFlags::NOREPLACE)?)
    }

    fn put(&self) -> Result<()> {
        let (directory, name) = self.host.place(self.path)?;
        Ok(renameat_with(&self.staging.0, &self.slot, directory, name, RenameFlags::NOREPLACE)?)
    }

    fn set_mode(&self, mode: u32) -> Result<()> {
        Ok(rustix::fs::fchmod(self.host.subtree(self.path)?.0, Mode::from(mode))?)
    }
}
