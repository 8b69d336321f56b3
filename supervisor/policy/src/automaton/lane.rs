//! One lane's tables, and their cache.
//!
//! A lane is a pure function of its patterns, so it is stored under their digest: an entry can be
//! missing, but never stale. The cache is in the state directory, where no run can write.

use std::fs::File;
use std::hash::{BuildHasher, Hash, Hasher};
use std::io::Read;
use std::path::{Path, PathBuf};

use agent_run_matcher::{Cell, Entry, LISTS, List, Matches};
use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, zeroed_vec};
use rustc_hash::FxBuildHasher;
use sha2::{Digest, Sha256};

use super::dfa;
use super::nfa::Nfa;
use crate::Error;
use crate::glob::PathGlob;

/// Changes whenever the tables' meaning does.
const FORMAT: u32 = 2;

/// A smaller lane is compiled faster than it is stored.
const WORTH_STORING: usize = 512;

pub type Pattern<'a> = (&'a PathGlob, List, Entry);

/// State 0 and matches 0 mean nothing, as in the whole automaton.
pub struct Lane {
    pub cells: Vec<Cell>,
    pub matches: Vec<Matches>,
    pub start: u32,
}

/// A compiled lane that the caller may store, to save the next launch the work.
#[derive(Clone, Debug)]
pub struct Unstored {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

impl Lane {
    pub(crate) fn obtain(
        patterns: &[Pattern],
        cache: &Path,
    ) -> Result<(Lane, Option<Unstored>), Error> {
        let mut key = Key(Sha256::new());
        (FORMAT, LISTS, env!("CARGO_PKG_VERSION"), patterns).hash(&mut key);
        let path = cache.join(hex::encode(key.0.finalize()));
        if let Some(lane) = Lane::read(&path) {
            return Ok((lane, None));
        }
        let mut nfa = Nfa::default();
        patterns.iter().for_each(|&(glob, list, entry)| nfa.add(glob, list, entry));
        let lane = dfa::compile(&nfa)?;
        let content = || [&lane.checksum()[..], &lane.encode()].concat();
        let unstored =
            (lane.cells.len() > WORTH_STORING).then(|| Unstored { path, content: content() });
        Ok((lane, unstored))
    }

    /// Renumbers the lane for a place this much further into the tables.
    pub fn shift(&mut self, cells: u32, matches: u32) {
        let moved = |index: u32, by: u32| if index == 0 { 0 } else { index.wrapping_add(by) };
        self.start = moved(self.start, cells);
        for Cell { owner, target } in &mut self.cells {
            *target = moved(*target, cells);
            *owner = match owner.checked_sub(Cell::HEADER) {
                Some(index) => Cell::HEADER | moved(index, matches),
                None => owner.wrapping_add(cells),
            };
        }
    }

    /// Whether no walk can be led out of the lane, as it must not be where lanes are of several users.
    pub fn is_sound(&self) -> bool {
        let is_state =
            |index: u32| self.cells.get(index as usize).is_some_and(|it| it.owner >= Cell::HEADER);
        let is_sound = |&Cell { owner, target }: &Cell| match owner.checked_sub(Cell::HEADER) {
            Some(index) => is_state(target) && (index as usize) < self.matches.len(),
            None => is_state(target) && is_state(owner),
        };
        is_state(self.start) && self.cells.iter().all(is_sound)
    }

    pub fn encode(&self) -> Vec<u8> {
        let head = [self.start, self.cells.len() as u32, self.matches.len() as u32];
        [bytes_of(&head), cast_slice(&self.cells), cast_slice(&self.matches)].concat()
    }

    fn read(path: &Path) -> Option<Lane> {
        let (mut file, mut sum) = (File::open(path).ok()?, [0; 8]);
        file.read_exact(&mut sum).ok()?;
        let len = file.metadata().ok()?.len().checked_sub(sum.len() as u64)?;
        Lane::decode(&file, len).filter(|lane| lane.checksum() == sum)
    }

    /// A power cut can leave a file half written, and damaged tables could allow anything.
    fn checksum(&self) -> [u8; 8] {
        let tables: [&[u8]; 2] = [cast_slice(&self.cells), cast_slice(&self.matches)];
        FxBuildHasher.hash_one((self.start, tables)).to_ne_bytes()
    }

    /// Straight into the tables: a launch spends more on touching fresh memory than on reading.
    pub fn decode(mut file: impl Read, len: u64) -> Option<Lane> {
        let mut head = [0_u32; 3];
        file.read_exact(bytes_of_mut(&mut head)).ok()?;
        let [start, cells, matches] = head.map(|it| it as usize);
        let size = size_of_val(&head) + cells * size_of::<Cell>() + matches * size_of::<Matches>();
        (len == size as u64).then_some(())?;
        let mut lane =
            Lane { cells: zeroed_vec(cells), matches: zeroed_vec(matches), start: start as u32 };
        file.read_exact(cast_slice_mut(&mut lane.cells))
            .and_then(|()| file.read_exact(cast_slice_mut(&mut lane.matches)))
            .ok()?;
        Some(lane)
    }
}

struct Key(Sha256);

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the whole digest is taken instead")
    }
}
