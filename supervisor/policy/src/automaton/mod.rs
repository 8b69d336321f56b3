//! Path globs, compiled to the tables that [`agent_run_matcher`] walks.

mod dfa;
mod nfa;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::{Cell, Entry, LANES, List, Matches, Tables, Walk};

use crate::Error;
use crate::glob::{Part, PathGlob};
use dfa::Compiler;
use nfa::Nfa;

/// The lane of the patterns that do not float.
pub(crate) const ANCHORED: usize = 0;

#[derive(Clone, Debug)]
pub struct Automaton {
    pub cells: Vec<Cell>,
    pub matches: Vec<Matches>,
    pub start: [u32; LANES],
}

impl Tables for Automaton {
    #[inline]
    fn cell(&self, index: u32) -> Cell {
        self.cells.get(index as usize).copied().unwrap_or(Cell::VACANT)
    }

    #[inline]
    fn matches(&self, index: u32) -> Option<&Matches> {
        self.matches.get(index as usize)
    }
}

impl Automaton {
    /// The finished walk of an absolute, resolved path.
    pub fn walk(&self, path: &Path) -> Walk {
        let mut walk = self.walk_into(path);
        walk.finish(self);
        walk
    }

    /// The unfinished walk of `path`, which can go on to what lies beneath it.
    pub(crate) fn walk_into(&self, path: &Path) -> Walk {
        let bytes = path.as_os_str().as_bytes();
        let mut walk = Walk::new(self.start);
        for &byte in bytes.strip_suffix(b"/").unwrap_or(bytes) {
            walk.step(self, byte);
        }
        walk
    }
}

#[derive(Default)]
pub(crate) struct Builder {
    lanes: [Nfa; LANES],
}

impl Builder {
    pub fn add(&mut self, glob: &PathGlob, workspace: &Path, list: List, entry: Entry) {
        let floats = glob.rest.first() == Some(&Part::Any)
            && (glob.prefix == workspace || glob.prefix.parent().is_none());
        let lane = if floats { 1 + usize::from(entry.spares_scratch()) } else { ANCHORED };
        self.lanes[lane].add(glob, list, entry);
    }

    pub fn build(self) -> Result<Automaton, Error> {
        let mut compiler = Compiler::new();
        let mut start = [0; LANES];
        for (start, lane) in start.iter_mut().zip(&self.lanes) {
            *start = compiler.compile(lane)?;
        }
        Ok(Automaton { cells: compiler.cells, matches: compiler.matches, start })
    }
}
