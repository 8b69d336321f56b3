//! Comparing the rules beneath two paths, without looking at what is there.

use std::collections::VecDeque;
use std::path::Path;

use agent_run_matcher::{Access, Entry, List, Ruling, Tables, Walk};
use rustc_hash::FxHashSet;

use super::{FileRules, Listed};
use crate::automaton::{ANCHORED, Automaton};
use crate::glob::Part;

/// Past this many pairs of states, two subtrees are taken to differ.
const MAX_PAIRS: usize = 20_000;

/// A name that no sensible rule singles out.
const NEUTRAL: &str = "\u{1}";

impl FileRules {
    /// Why a directory cannot move between these paths: the ruling on something beneath one of them
    /// that would get another verdict beneath the other. `None` if every verdict stays.
    pub fn move_conflict(&self, from: &Path, to: &Path) -> Option<Ruling> {
        // A `commondir` file means what it does from where it is.
        let guard = || self.enclosing_git_guard(from).or_else(|| self.enclosing_git_guard(to));
        if let Some(guard) = (from.parent() != to.parent()).then(guard).flatten() {
            return Some(guard);
        }
        let cases = [(Access::Read, false), (Access::Read, true), (Access::Write, false)];
        let compare = |tables| {
            search(
                tables,
                from,
                to,
                |a, b| a.states == b.states && self.interchangeable(a, b),
                |a, b| {
                    cases.into_iter().find_map(|(access, program)| {
                        let (here, there) = (a.ruling(access, program), b.ruling(access, program));
                        let same = (here.allowed, here.firm, here.asks, a.in_scratch())
                            == (there.allowed, there.firm, there.asks, b.in_scratch());
                        (!same).then_some(if here.allowed { there } else { here })
                    })
                },
            )
        };
        // What sets a block off, or would be kept by one, stays so too.
        [&self.automaton].into_iter().chain(self.after.all()).find_map(compare)
    }

    /// Why `path` cannot be a symlink: a rule protects something beneath that very name, and
    /// whatever on the host looks there would be led to a file of the agent's choosing.
    pub fn symlink_conflict(&self, path: &Path, target: &Path) -> Option<Ruling> {
        let parent = path.parent()?;
        // Git reads so many names that none in its directories may lead out of them.
        let is_sibling = target.file_name() == Some(target.as_os_str());
        if let Some(guard) = self.enclosing_git_guard(path).filter(|_| !is_sibling) {
            return Some(guard);
        }
        let compare = |tables| {
            search(
                tables,
                path,
                &parent.join(NEUTRAL),
                |a, b| a.states == b.states,
                |named, neutral| {
                    let ruling = named.ruling(Access::Write, false);
                    let neutral = neutral.ruling(Access::Write, false);
                    // Leave to make the link would not be leave for all that it redirects.
                    (!ruling.allowed && (neutral.allowed || (neutral.asks && !ruling.asks)))
                        .then_some(Ruling::deny(ruling.entry, ruling.firm))
                },
            )
        };
        [&self.automaton].into_iter().chain(self.after.in_force()).find_map(compare)
    }

    /// The ruling that protects a git directory, if `path` is within one.
    fn enclosing_git_guard(&self, path: &Path) -> Option<Ruling> {
        let holds = |dir: &&Path| {
            let is_bare = dir.as_os_str().as_encoded_bytes().ends_with(b".git");
            dir.ends_with(".git") || (is_bare && path.starts_with(dir.join("worktrees")))
        };
        let rulings = path
            .ancestors()
            .skip(1)
            .filter(holds)
            .map(|dir| self.ruling(&dir.join("config"), Access::Write, false));
        rulings.into_iter().find(|ruling| self.is_git_guard(*ruling))
    }

    /// Whether the matches of two walks in one state act alike, whichever entries match later.
    fn interchangeable(&self, a: &Walk, b: &Walk) -> bool {
        let never_lifted = |list| !self.entries.iter().any(|it| it.list == list && it.rule.negated);
        let written = a.matches[List::Write].holds() && b.matches[List::Write].holds();
        let only_floating_left = a.states[ANCHORED] == 0;
        let can_match = |it: &Listed| {
            !only_floating_left || it.globs.iter().any(|glob| glob.rest.contains(&Part::Any))
        };
        a.matches.0.iter().zip(b.matches.0).filter(|(a, b)| *a != b).all(|(a, b)| {
            let (low, high) = (b.min(*a), b.max(*a));
            let Some(list) = self.listed(high).map(|it| it.list) else { return false };
            let restricts = !matches!(list, List::Read | List::Write | List::Scratch);
            let effect = |entry: Entry| {
                (entry.holds(), entry.holds() && restricts && entry.spares_scratch())
            };
            // An entry between the two would win in one walk, and lose in the other.
            let between = &self.entries
                [low.index().unwrap_or(0) as usize..high.index().unwrap_or(0) as usize];
            let contrary =
                |it: &Listed| it.list == list && it.rule.negated == high.holds() && can_match(it);
            (list == List::Read && written && never_lifted(List::Write))
                || (effect(low) == effect(high) && !between.iter().any(contrary))
        })
    }
}

/// Explores what can follow both paths, shortest first, until `differ` finds something.
/// `settled` says that nothing further along can.
fn search(
    tables: &Automaton,
    first: &Path,
    second: &Path,
    settled: impl Fn(&Walk, &Walk) -> bool,
    differ: impl Fn(&Walk, &Walk) -> Option<Ruling>,
) -> Option<Ruling> {
    let step = |pair: [Walk; 2], byte| {
        pair.map(|mut walk| {
            walk.step(tables, byte);
            walk
        })
    };
    let start = step([first, second].map(|path| tables.walk_into(path)), b'/');
    let mut queue = VecDeque::from([(start, true)]);
    let mut seen = FxHashSet::default();
    while let Some((pair, after_slash)) = queue.pop_front() {
        if !after_slash {
            let [mut a, mut b] = pair;
            a.finish(tables);
            b.finish(tables);
            if let Some(found) = differ(&a, &b) {
                return Some(found);
            }
        }
        if settled(&pair[0], &pair[1]) {
            continue;
        }
        if seen.len() > MAX_PAIRS {
            return Some(Ruling::deny(Entry::NONE, false));
        }
        let states = || pair.iter().flat_map(|walk| walk.states).filter(|state| *state != 0);
        let special = |byte: u8| {
            byte == b'/'
                || states().any(|state| tables.cell(state + u32::from(byte)).owner == state)
        };
        let ordinary = (1..=u8::MAX).find(|byte| !special(*byte));
        for byte in (1..=u8::MAX).filter(|byte| special(*byte)).chain(ordinary) {
            let next = (step(pair, byte), byte == b'/');
            if !(after_slash && byte == b'/') && seen.insert(next) {
                queue.push_back(next);
            }
        }
    }
    None
}
