//! The subset construction.

use std::rc::Rc;

use agent_run_matcher::Matches;
use rustc_hash::FxHashMap;

use super::lane::Lane;
use super::nfa::{Nfa, NodeId, Repeat};
use super::rows::{Number, Rows};
use crate::Error;

const MAX_STATES: usize = 500_000;
/// NFA nodes visited, which bounds the time until a refusal.
const MAX_WORK: usize = 12_000_000;

struct Compiler {
    matches: Vec<Matches>,
    known_matches: FxHashMap<Matches, u32>,
    work: usize,
}

#[derive(Default)]
struct Subsets {
    sets: Vec<Rc<[NodeId]>>,
    numbers: FxHashMap<Rc<[NodeId]>, Number>,
    rows: Rows,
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
        compiler.add_row(nfa, &set, &mut subsets, &mut moves, &mut next);
        if subsets.sets.len() > MAX_STATES || compiler.work > MAX_WORK {
            return Err(Error::new("the policy is too big: its path rules need too large a DFA")
                .help("look for rules with many wildcards, such as `*a????????` or `**/a/**/b`"));
        }
    }
    let (rows, start) = subsets.rows.minimal(start);
    let (cells, states) = rows.pack();
    Ok(Lane { cells, matches: compiler.matches, start: states[start as usize] })
}

impl Compiler {
    fn add_row(
        &mut self,
        nfa: &Nfa,
        set: &[NodeId],
        subsets: &mut Subsets,
        moves: &mut Vec<(u8, NodeId)>,
        next: &mut Vec<NodeId>,
    ) {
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
                subsets.rows.add_edge(byte, target);
            }
        }
        self.work += set.len() + moves.len();

        let matches = *self.known_matches.entry(matches).or_insert_with(|| {
            self.matches.push(matches);
            self.matches.len() as u32 - 1
        });
        subsets.rows.end_row(matches, default);
    }
}
