//! The compiled form of a policy's path rules.

use bytemuck::{Pod, Zeroable};

/// The DFA runs as independent lanes: the built-in patterns that float (`**/name`), the user's that
/// do, and the rest. One automaton would hold their product, which 10,000 rules cannot afford.
pub const LANES: usize = 3;

/// How many variants [`List`] has.
pub const LISTS: usize = 16;

/// The lists that a path is matched against. `Ceiling*` lists hold the host's policy and
/// `agent-run`'s own guards: they are judged separately, and audit mode does not relax them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum List {
    Read,
    Write,
    Readonly,
    Deny,
    Ask,
    /// Programs that are denied by path.
    Program,
    CeilingRead,
    CeilingWrite,
    CeilingReadonly,
    CeilingDeny,
    CeilingAsk,
    CeilingProgram,
    /// What belongs to the run and not to the host: its `/tmp`, its terminals, its caches.
    Scratch,
    /// What every run may read without a grant: `/proc` and its standard input.
    Given,
    /// Programs that are denied by name. These match a whole path, never an ancestor.
    ProgramName,
    CeilingProgramName,
}

impl List {
    /// The lists before this index cover everything beneath a match.
    pub const INHERITED: usize = List::ProgramName as usize;
}

/// One entry of one list. A later entry compares greater, so the last match is the maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(transparent)]
pub struct Entry(u32);

impl Entry {
    pub const NONE: Entry = Entry(0);
    const POSITIVE: u32 = 1;
    const SPARES_SCRATCH: u32 = 2;

    /// The entry at `index` in the policy's order.
    pub const fn new(index: u32, negated: bool) -> Entry {
        Entry((index + 1) << 2 | !negated as u32)
    }

    /// The same entry, made to speak of the host's files only.
    pub const fn sparing_scratch(self) -> Entry {
        Entry(self.0 | Entry::SPARES_SCRATCH)
    }

    pub const fn index(self) -> Option<u32> {
        (self.0 >> 2).checked_sub(1)
    }

    /// Whether the path is in the list: an entry matched, and it was not a `!` entry.
    #[inline(always)]
    pub const fn holds(self) -> bool {
        self.0 & Entry::POSITIVE != 0
    }

    #[inline(always)]
    pub const fn spares_scratch(self) -> bool {
        self.0 & Entry::SPARES_SCRATCH != 0
    }
}

/// The last matching entry of each list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(transparent)]
pub struct Matches(pub [Entry; LISTS]);

impl core::ops::Index<List> for Matches {
    type Output = Entry;

    #[inline(always)]
    fn index(&self, list: List) -> &Entry {
        &self.0[list as usize]
    }
}

/// One slot of the transition table, in which the states' sparse rows are interleaved.
///
/// A state is the index of its header cell. Its transition on a byte is at `state + byte` if that
/// cell is owned by the state, and is the header's target otherwise. No path holds a zero byte, so
/// the header takes that place. State 0 matches nothing and never leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Cell {
    /// The owning state or, in a header, [`Cell::HEADER`] plus the index of the state's matches.
    pub owner: u32,
    pub target: u32,
}

impl Cell {
    pub const HEADER: u32 = 1 << 31;
    pub const VACANT: Cell = Cell { owner: Cell::HEADER, target: 0 };
}

/// Where the tables are stored: slices in user space, array maps in the kernel.
pub trait Tables {
    /// The cell at `index`, or [`Cell::VACANT`] past the end.
    fn cell(&self, index: u32) -> Cell;
    fn matches(&self, index: u32) -> Option<&Matches>;

    #[inline(always)]
    fn next(&self, state: u32, byte: u8) -> u32 {
        let cell = self.cell(state.wrapping_add(byte as u32));
        if cell.owner == state { cell.target } else { self.cell(state).target }
    }
}
