//! Feeding a path through the tables.

use bytemuck::{Pod, Zeroable};

use crate::{Cell, LANES, LISTS, List, Matches, Tables};

/// The progress of one absolute, resolved path through the DFA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Walk {
    pub states: [u32; LANES],
    pub matches: Matches,
}

impl Walk {
    #[inline(always)]
    pub fn new(start: [u32; LANES]) -> Walk {
        Walk { states: start, matches: Matches::default() }
    }

    #[inline(always)]
    pub fn step(&mut self, tables: &impl Tables, byte: u8) {
        if byte == b'/' {
            self.collect(tables, List::INHERITED);
        }
        for state in &mut self.states {
            if *state != 0 {
                *state = tables.next(*state, byte);
            }
        }
    }

    /// Ends the path. The walk then holds every list's last match.
    #[inline(always)]
    pub fn finish(&mut self, tables: &impl Tables) {
        self.collect(tables, LISTS);
    }

    #[inline(always)]
    fn collect(&mut self, tables: &impl Tables, lists: usize) {
        for lane in 0..LANES {
            let index = tables.cell(self.states[lane]).owner & !Cell::HEADER;
            if index != 0
                && let Some(found) = tables.matches(index)
            {
                for list in 0..lists {
                    self.matches.0[list] = self.matches.0[list].max(found.0[list]);
                }
            }
        }
    }
}
