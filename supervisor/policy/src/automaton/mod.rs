//! Path globs, compiled to the tables that [`agent_run_matcher`] walks.

mod dfa;
mod lane;
mod nfa;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::{Cell, Entry, LANES, List, Matches, Tables, Walk};

use crate::Error;
use crate::glob::{Part, PathGlob};
pub use lane::Unstored;
use lane::{Lane, Pattern};

/// The lane of the patterns that do not float.
pub(crate) const ANCHORED: usize = 2;

#[derive(Clone, Debug)]
pub struct Automaton {
    pub cells: Vec<Cell>,
    pub matches: Vec<Matches>,
    pub start: [u32; LANES],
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
        for &byte in bytes.strip_suffix(b"/").unwrap_or(bytes) {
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

    /// `cache` is where lanes that were compiled before may be found.
    pub fn build(self, cache: &Path) -> Result<Automaton, Error> {
        let mut automaton = Automaton {
            cells: Vec::new(),
            matches: Vec::new(),
            start: [0; LANES],
            unstored: Vec::new(),
        };
        for (number, patterns) in self.lanes.iter().enumerate() {
            let (lane, unstored) = Lane::obtain(patterns, cache)?;
            automaton.start[number] = automaton.append(lane);
            automaton.unstored.extend(unstored);
        }
        Ok(automaton)
    }
}

impl Automaton {
    /// Returns the lane's start state in its new place.
    fn append(&mut self, lane: Lane) -> u32 {
        // The built-in lane comes first, and is usually the largest.
        if self.cells.is_empty() {
            (self.cells, self.matches) = (lane.cells, lane.matches);
            return lane.start;
        }
        let (cells, matches) = (self.cells.len() as u32, self.matches.len() as u32);
        let moved = |index: u32, by: u32| if index == 0 { 0 } else { index + by };
        self.cells.extend(lane.cells.iter().map(|&Cell { owner, target }| Cell {
            owner: if owner < Cell::HEADER {
                owner + cells
            } else {
                Cell::HEADER | moved(owner - Cell::HEADER, matches)
            },
            target: moved(target, cells),
        }));
        self.matches.extend(lane.matches);
        moved(lane.start, cells)
    }
}
