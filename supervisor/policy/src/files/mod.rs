//! The `[files]` rules, compiled.

mod after;
mod compile;
mod explain;
pub(crate) mod grant;
mod subtree;

use std::path::{Path, PathBuf};

use agent_run_matcher::{Access, Entry, List, Ruling};
use serde::{Deserialize, Serialize};

use crate::after::Staged;
use crate::glob::PathGlob;
use crate::{Automaton, Key, Rule};

pub(crate) use compile::compile;
pub use explain::DESPITE;

/// A file that is denied in every run and that nothing needs. Opening it shows a decider to be live.
pub const PROBE: &str = "/proc/1/limits";

/// A rule as the tables hold it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub list: List,
    pub rule: Rule,
    /// With symlinks resolved.
    pub globs: Vec<PathGlob>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FileRules {
    pub automaton: Automaton,
    pub(crate) after: Staged<Automaton>,
    /// Indexed by [`Entry::index`].
    pub(crate) entries: Vec<Listed>,
    /// Whether a mounted tree can hold a file that may not be read. If not, the walls say it all.
    pub has_read_exceptions: bool,
    workspace: PathBuf,
    home: PathBuf,
    /// The lines to cite when nothing grants a path: reading, then writing.
    ungranted: [String; 2],
    ungranted_by_host: [String; 2],
}

impl FileRules {
    /// The verdict on a resolved path as the run sees it. `program`: it is an executable file.
    #[inline]
    pub fn ruling(&self, path: &Path, access: Access, program: bool) -> Ruling {
        self.narrow(self.automaton.walk(path).ruling(access, program), path, access, program)
    }

    /// Whether `path` may be read, be it a program or not, and sets nothing off.
    pub fn reads_freely(&self, path: &Path) -> bool {
        self.ruling(path, Access::Read, true).allowed && self.triggered_by(path) == 0
    }

    /// Whether some rule on reading takes the broker.
    pub(crate) fn holds_reads(&self) -> bool {
        self.entries.iter().any(|it| {
            it.rule.key.asks() || (it.rule.role.is_some() && it.rule.key != Key::Readonly)
        })
    }

    pub fn rule(&self, entry: Entry) -> Option<&Rule> {
        self.listed(entry).map(|listed| &listed.rule)
    }

    fn listed(&self, entry: Entry) -> Option<&Listed> {
        self.entries.get(entry.index()? as usize)
    }

    /// Whether the path is denied only for being one that git takes settings or hooks from.
    pub fn is_git_guard(&self, ruling: Ruling) -> bool {
        self.listed(ruling.entry)
            .is_some_and(|listed| listed.list == List::Readonly && listed.rule.origin.is_in("git"))
    }
}
