//! The subset construction, and the packing of its sparse rows into one table.

use std::rc::Rc;

use agent_run_matcher::{Cell, Matches};
use rustc_hash::FxHashMap;

use super::lane::Lane;
use super::nfa::{Nfa, NodeId, Repeat};
use crate::Error;

const MAX_STATES: usize = 500_000;
/// NFA nodes visited, which bounds the time until a refusal.
const MAX_WORK: usize = 12_000_000;
/// How many places are tried for a row before it goes at the end of the table.
const PLACES_TRIED: usize = 24;

/// A state, numbered by discovery. Its place in the table is known only once it is packed.
type Number = u32;

struct Row {
    matches: u32,
    default: Number,
    /// The end of this row's part of [`Subsets::edges`].
    edges_end: usize,
}

struct Compiler {
    cells: Vec<Cell>,
    matches: Vec<Matches>,
    known_matches: FxHashMap<Matches, u32>,
    work: usize,
}

#[derive(Default)]
struct Subsets {
    sets: Vec<Rc<[NodeId]>>,
    numbers: FxHashMap<Rc<[NodeId]>, Number>,
    rows: Vec<Row>,
    edges: Vec<(u8, Number)>,
}

impl Subsets {
    fn number(&mut self, set: &mut Vec<NodeId>) -> Number {
        set.sort_unstable();
        set.dedup();
        if let Some(known) = self.numbers.get(set.as_slice()) {
            return *known;
        }
        let (set, number) = (Rc::<[NodeId]>::from(set.as_slice()), self.sets.len() as Number);
        self.sets.push(set.clone());
        self.numbers.insert(set, number);
        number
    }
}

pub fn compile(nfa: &Nfa) -> Result<Lane, Error> {
    let mut compiler = Compiler {
        cells: vec![Cell::VACANT],
        matches: vec![Matches::default()],
        known_matches: FxHashMap::from_iter([(Matches::default(), 0)]),
        work: 0,
    };
    let (mut subsets, mut next, mut moves) = (Subsets::default(), Vec::new(), Vec::new());
    // The empty set is number 0, and becomes state 0.
    subsets.number(&mut next);
    nfa.enter(Nfa::ROOT, &mut next);
    let start = subsets.number(&mut next);

    while let Some(set) = subsets.sets.get(subsets.rows.len()).cloned() {
        let row = compiler.row(nfa, &set, &mut subsets, &mut moves, &mut next);
        subsets.rows.push(row);
        if subsets.sets.len() > MAX_STATES || compiler.work > MAX_WORK {
            return Err(Error::new("the policy is too big: its path rules need too large a DFA")
                .help("look for rules with many wildcards, such as `*a????????` or `**/a/**/b`"));
        }
    }
    let start = compiler.pack(&subsets)[start as usize];
    Ok(Lane { cells: compiler.cells, matches: compiler.matches, start })
}

impl Compiler {
    fn row(
        &mut self,
        nfa: &Nfa,
        set: &[NodeId],
        subsets: &mut Subsets,
        moves: &mut Vec<(u8, NodeId)>,
        next: &mut Vec<NodeId>,
    ) -> Row {
        const STAY: NodeId = NodeId::MAX;
        // Every byte that does something other than repeat the `*` and `**` nodes.
        moves.clear();
        let mut matches = Matches::default();
        for node in set.iter().map(|id| nfa.node(*id)) {
            moves.extend(&node.bytes);
            for &(class, to) in &node.classes {
                let bytes = (1..=u8::MAX).filter(|&byte| byte != b'/' && class.starts_with(byte));
                moves.extend(bytes.map(|byte| (byte, to)));
            }
            match node.repeat {
                Repeat::Continuation => moves.extend((0x80..0xc0).map(|byte| (byte, STAY))),
                Repeat::WithinName => moves.push((b'/', STAY)),
                Repeat::Nothing | Repeat::Everything => {}
            }
            for &(list, entry) in &node.accepts {
                matches.0[list as usize] = entry.max(matches[list]);
            }
        }
        moves.sort_unstable();

        let repeat = |byte: u8, next: &mut Vec<NodeId>| {
            next.clear();
            for &id in set.iter().filter(|id| nfa.node(**id).repeat.takes(byte)) {
                nfa.enter(id, next);
            }
        };
        repeat(b'a', next);
        let default = subsets.number(next);
        let mut previous: Option<(&[(u8, NodeId)], Number)> = None;
        for group in moves.chunk_by(|a, b| a.0 == b.0) {
            let byte = group[0].0;
            // The bytes of a class all go the same way.
            let alike = previous.filter(|(last, _)| {
                byte != b'/'
                    && last[0].0 != b'/'
                    && last.iter().map(|it| it.1).eq(group.iter().map(|it| it.1))
            });
            let target = alike.map(|(_, target)| target).unwrap_or_else(|| {
                repeat(byte, next);
                group.iter().filter(|it| it.1 != STAY).for_each(|it| nfa.enter(it.1, next));
                nfa.drop_outranked(next);
                self.work += set.len() + next.len();
                subsets.number(next)
            });
            previous = Some((group, target));
            if target != default {
                subsets.edges.push((byte, target));
            }
        }
        self.work += set.len() + moves.len();

        let matches = *self.known_matches.entry(matches).or_insert_with(|| {
            self.matches.push(matches);
            self.matches.len() as u32 - 1
        });
        Row { matches, default, edges_end: subsets.edges.len() }
    }

    /// Interleaves the rows in one table, and returns each one's state.
    fn pack(&mut self, subsets: &Subsets) -> Vec<u32> {
        let edges = |number: usize| {
            &subsets.edges[subsets.rows[number - 1].edges_end..subsets.rows[number].edges_end]
        };
        let base = self.cells.len();
        let mut taken: Vec<bool> = Vec::new();
        let mut states = vec![0; subsets.rows.len()];
        let mut cursor = 0;
        for (number, state) in states.iter_mut().enumerate().skip(1) {
            let offsets = || edges(number).iter().map(|(byte, _)| usize::from(*byte)).chain([0]);
            let free = |at: usize| taken.get(at) != Some(&true);
            let mut places =
                (cursor.max(taken.len().saturating_sub(256))..).filter(|at| free(*at)).peekable();
            cursor = places.peek().copied().unwrap_or_default();
            let fits = |at: &usize| offsets().all(|offset| free(at + offset));
            let place = places.take(PLACES_TRIED).find(fits).unwrap_or(taken.len());
            for at in offsets().map(|offset| place + offset) {
                taken.resize(taken.len().max(at + 1), false);
                taken[at] = true;
            }
            *state = (base + place) as u32;
        }

        self.cells.resize(base + taken.len(), Cell::VACANT);
        for (number, row) in subsets.rows.iter().enumerate().skip(1) {
            let state = states[number];
            let header =
                Cell { owner: Cell::HEADER | row.matches, target: states[row.default as usize] };
            self.cells[state as usize] = header;
            for &(byte, target) in edges(number) {
                let cell = Cell { owner: state, target: states[target as usize] };
                self.cells[state as usize + usize::from(byte)] = cell;
            }
        }
        states
    }
}
