//! Path globs, compiled to the tables that [`agent_run_matcher`] walks.

mod dfa;
mod lane;
mod nfa;
mod rows;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::{Cell, Entry, LANES, List, Matches, Tables, Walk};
use serde::{Deserialize, Serialize};

use crate::glob::{Part, PathGlob};
use crate::{Context, Error};
use lane::Pattern;
pub use lane::{Lane, Unstored};

/// The lane of the patterns that do not float.
pub(crate) const ANCHORED: usize = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Automaton {
    pub cells: Vec<Cell>,
    pub matches: Vec<Matches>,
    pub start: [u32; LANES],
    /// Where each lane begins in `cells` and in `matches`.
    origins: [(u32, u32); LANES],
    #[serde(skip)]
    pub unstored: Vec<Unstored>,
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
        for &byte in bytes.trim_suffix(b"/") {
            walk.step(self, byte);
        }
        walk
    }
}

#[derive(Default)]
pub(crate) struct Builder<'a> {
    lanes: [Vec<Pattern<'a>>; LANES],
}

impl<'a> Builder<'a> {
    pub fn add(&mut self, glob: &'a PathGlob, workspace: &Path, list: List, entry: Entry) {
        let floats = glob.rest.first() == Some(&Part::Any)
            && (glob.prefix == workspace || glob.prefix.parent().is_none());
        let lane = if floats { usize::from(!entry.spares_scratch()) } else { ANCHORED };
        self.lanes[lane].push((glob, list, entry));
    }

    pub fn build(self, context: &Context) -> Result<Automaton, Error> {
        let cache = &context.state_dir.join("compiled");
        let mut automaton = Automaton {
            cells: Vec::new(),
            matches: Vec::new(),
            start: [0; LANES],
            origins: [(0, 0); LANES],
            unstored: Vec::new(),
        };
        for (number, patterns) in self.lanes.iter().enumerate() {
            let (lane, unstored) = Lane::obtain(patterns, cache)?;
            automaton.append(number, lane);
            automaton.unstored.extend(unstored);
        }
        Ok(automaton)
    }
}

impl Automaton {
    fn append(&mut self, number: usize, mut lane: Lane) {
        let (cells, matches) = (self.cells.len() as u32, self.matches.len() as u32);
        // The built-in lane comes first, and is usually the largest.
        if number == 0 {
            (self.cells, self.matches) = (lane.cells, lane.matches);
        } else {
            lane.shift(cells, matches);
            self.cells.extend(lane.cells);
            self.matches.extend(lane.matches);
        }
        (self.start[number], self.origins[number]) = (lane.start, (cells, matches));
    }

    /// The lanes as they were compiled, so that runs can share those that they have in common.
    pub fn lanes(&self) -> [Lane; LANES] {
        let end = (self.cells.len() as u32, self.matches.len() as u32);
        std::array::from_fn(|number| {
            let (from, to) = (self.origins[number], *self.origins.get(number + 1).unwrap_or(&end));
            let mut lane = Lane {
                cells: self.cells[from.0 as usize..to.0 as usize].into(),
                matches: self.matches[from.1 as usize..to.1 as usize].into(),
                start: self.start[number],
            };
            lane.shift(from.0.wrapping_neg(), from.1.wrapping_neg());
            lane
        })
    }
}
