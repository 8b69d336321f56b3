//! What `[[after]]` says of files. Each block has small tables of its own, which only the broker walks.

use std::path::Path;

use agent_run_matcher::{Access, Entry, List, Ruling};

use super::grant::PathRule;
use super::{FileRules, Listed};
use crate::after::{Blocks, Role, Staged};
use crate::automaton::Builder;
use crate::document::Document;
use crate::exec::ExecRules;
use crate::glob::PathGlob;
use crate::resolve::Resolver;
use crate::{Automaton, Context, Error, Key, Rule};

/// The tables allow all that the blocks' lists do not take away. Their entries join `entries`.
pub(super) fn compile(
    documents: [&Document; 2],
    entries: &mut Vec<Listed>,
    exec: &ExecRules,
    context: &Context,
    resolver: &Resolver,
) -> Result<Staged<Automaton>, Error> {
    let mut programs = exec.denied_later();
    Staged::compile(documents, |document, firm| {
        let first = entries.len();
        for list in [List::Write, List::CeilingWrite] {
            let rule = Rule::guard(Key::Write, "[[after]] sets no limit");
            entries.push(Listed { list, rule, globs: vec![PathGlob::exactly("/")] });
        }
        for rule in &document.rules {
            let lists = match rule.key {
                Key::Readonly => [List::Readonly, List::CeilingReadonly],
                Key::Ask => [List::Ask, List::CeilingAsk],
                Key::Deny => [List::Deny, List::CeilingDeny],
                _ => continue,
            };
            let globs = PathRule::locate(rule, context, resolver)?.globs();
            entries.push(Listed { list: lists[usize::from(firm)], rule: rule.clone(), globs });
        }
        let is_effect = |it: &Listed| matches!(it.rule.role, Some(Role::Effect(_)));
        entries.extend(programs.next().into_iter().flatten().filter(is_effect));
        let mut builder = Builder::default();
        for (Listed { list, rule, globs }, index) in entries[first..].iter().zip(first as u32..) {
            let entry = Entry::new(index, rule.negated);
            globs.iter().for_each(|glob| builder.add(glob, &context.workspace, *list, entry));
        }
        builder.build(context)
    })
}

impl FileRules {
    /// The strictest of `base` and the rulings of the blocks in force.
    pub(super) fn narrow(
        &self,
        base: Ruling,
        path: &Path,
        access: Access,
        program: bool,
    ) -> Ruling {
        let rulings = self.after.in_force().map(|it| it.walk(path).ruling(access, program));
        rulings.filter(|it| !it.allowed).fold(base, |base, narrow| {
            let stricter = if narrow.asks && !base.is_possible() { base } else { narrow };
            Ruling { firm: base.firm || narrow.firm, ..stricter }
        })
    }

    /// The blocks that must be in force before anything of the file at `path` reaches the run.
    pub fn triggered_by(&self, path: &Path) -> Blocks {
        self.after.triggered(|triggers| triggers.walk(path).matches[List::Deny].holds())
    }
}
