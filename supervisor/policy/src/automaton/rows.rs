//! A DFA as sparse rows: merging those that behave alike, and packing them into one table.

use agent_run_matcher::Cell;
use rustc_hash::FxHashMap;

/// How many places are tried for a row before it goes at the end of the table.
const PLACES_TRIED: usize = 24;

/// A smaller DFA is read quickly as it is, and a larger one would take too long to merge.
const WORTH_MERGING: std::ops::Range<usize> = 2_000..20_000;
/// Each round tells states apart by one more byte.
const MAX_ROUNDS: usize = 32;

/// A state, by its row. Its place in the table is known only once it is packed. Number 0 matches
/// nothing and never leaves.
pub type Number = u32;

struct Row {
    matches: u32,
    default: Number,
    edges: std::ops::Range<usize>,
}

#[derive(Default)]
pub struct Rows {
    rows: Vec<Row>,
    edges: Vec<(u8, Number)>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// For the row that is yet to be ended, in the order of their bytes.
    pub fn add_edge(&mut self, byte: u8, target: Number) {
        self.edges.push((byte, target));
    }

    pub fn end_row(&mut self, matches: u32, default: Number) {
        let edges = self.rows.last().map_or(0, |it| it.edges.end)..self.edges.len();
        self.rows.push(Row { matches, default, edges });
    }

    fn edges(&self, row: &Row) -> impl Iterator<Item = (u8, Number)> {
        self.edges[row.edges.clone()].iter().copied()
    }

    /// Moore's algorithm: states start in classes by their matches, which are split until all of a
    /// class go to the same classes. Returns the DFA of those, and what has become of `start`.
    pub fn minimal(self, start: Number) -> (Rows, Number) {
        if !WORTH_MERGING.contains(&self.len()) {
            return (self, start);
        }
        let (mut classes, mut count) = (Vec::from_iter(self.rows.iter().map(|it| it.matches)), 0);
        for _ in 0..MAX_ROUNDS {
            let renamed = self.renamed(&classes);
            let mut known = FxHashMap::with_capacity_and_hasher(2 * count, Default::default());
            let class = |row: &Row| {
                let new = known.len() as Number;
                *known
                    .entry((row.matches, row.default, &renamed.edges[row.edges.clone()]))
                    .or_insert(new)
            };
            classes = renamed.rows.iter().map(class).collect();
            if std::mem::replace(&mut count, known.len()) == count {
                return (self.renamed(&classes).firsts(&classes), classes[start as usize]);
            }
        }
        (self, start)
    }

    /// The same rows, leading to their targets' classes.
    fn renamed(&self, classes: &[Number]) -> Rows {
        let mut renamed = Rows {
            rows: Vec::with_capacity(self.len()),
            edges: Vec::with_capacity(self.edges.len()),
        };
        for row in &self.rows {
            let default = classes[row.default as usize];
            let edges = self.edges(row).map(|(byte, target)| (byte, classes[target as usize]));
            renamed.edges.extend(edges.filter(|(_, target)| *target != default));
            renamed.end_row(row.matches, default);
        }
        renamed
    }

    /// One row for each class. They are numbered in the order of their first rows.
    fn firsts(self, classes: &[Number]) -> Rows {
        let mut rows = Vec::new();
        for (row, class) in self.rows.into_iter().zip(classes) {
            rows.extend((*class as usize == rows.len()).then_some(row));
        }
        Rows { rows, edges: self.edges }
    }

    /// Interleaves the rows in one table, and returns it with each one's state.
    pub fn pack(&self) -> (Vec<Cell>, Vec<u32>) {
        let (mut taken, mut states, mut cursor) = (vec![true], vec![0; self.len()], 0);
        for (row, state) in self.rows.iter().zip(&mut states).skip(1) {
            let offsets = || self.edges(row).map(|(byte, _)| usize::from(byte)).chain([0]);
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
            *state = place as u32;
        }

        let mut cells = vec![Cell::VACANT; taken.len()];
        for (row, &state) in self.rows.iter().zip(&states).skip(1) {
            let header =
                Cell { owner: Cell::HEADER | row.matches, target: states[row.default as usize] };
            cells[state as usize] = header;
            for (byte, target) in self.edges(row) {
                let cell = Cell { owner: state, target: states[target as usize] };
                cells[state as usize + usize::from(byte)] = cell;
            }
        }
        (cells, states)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::*;

    /// The matches of each state that `text` leads through.
    fn trace(rows: &Rows, start: Number, text: &[u8]) -> Vec<u32> {
        let (cells, states) = rows.pack();
        let step = |state: &mut u32, byte: &u8| {
            let edge =
                cells.get(*state as usize + usize::from(*byte)).filter(|it| it.owner == *state);
            *state = edge.unwrap_or(&cells[*state as usize]).target;
            Some(cells[*state as usize].owner - Cell::HEADER)
        };
        text.iter().scan(states[start as usize], step).collect()
    }

    #[test]
    fn copies_of_a_state_are_merged_and_every_text_matches_as_before() {
        const STATES: u32 = 20;
        const COPIES: u32 = 100;
        let original = vec((0..3_u32, [1..=STATES, 1..=STATES, 1..=STATES]), STATES as usize);
        let cases = (original, vec(b'a'..=b'c', 500));
        let check = |(original, text): (Vec<(u32, [u32; 3])>, Vec<u8>)| {
            let mut rows = Rows::default();
            rows.end_row(0, 0);
            for (copy, (matches, targets)) in
                (0..COPIES).flat_map(|copy| original.iter().map(move |it| (copy, it)))
            {
                let [a, b, default] = targets.map(|it| it + (copy * 7 + it) % COPIES * STATES);
                rows.add_edge(b'a', a);
                rows.add_edge(b'b', b);
                rows.end_row(*matches, default);
            }
            let before = trace(&rows, 1, &text);
            let (merged, start) = rows.minimal(1);
            prop_assert!(merged.len() <= 1 + STATES as usize);
            prop_assert_eq!(trace(&merged, start, &text), before);
            Ok(())
        };
        let seeded = TestRunner::deterministic().new_rng();
        TestRunner::new_with_rng(ProptestConfig::with_cases(10), seeded)
            .run(&cases, check)
            .unwrap();
    }
}
