//! Rules that are valid, and yet do nothing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use agent_run_matcher::{Access, List};

use crate::files::Listed;
use crate::glob::{Part, PathGlob, Token};
use crate::{Error, Policy, Rule};

impl Policy {
    /// Warnings about the user's own rules.
    pub fn warnings(&self) -> Vec<Error> {
        let mut found: Vec<(&Rule, Error)> = Vec::new();
        for (index, listed) in
            self.files.entries.iter().enumerate().filter(|(_, it)| !it.rule.origin.is_builtin())
        {
            found.extend(self.path_warning(index, listed).map(|warning| (&listed.rule, warning)));
        }
        let mut begun = std::collections::HashSet::new();
        for rule in self.rules.iter().filter(|rule| !rule.key.is_on_files()) {
            if !rule.negated {
                begun.insert(rule.key);
            } else if !begun.contains(&rule.key) && rule.text != "*" {
                found.push((rule, lifts_nothing(rule)));
            }
        }
        for (rule, other) in self.exec.idle() {
            let help = match other.key == rule.key {
                true => "to allow only some programs, begin the list with \"!*\"",
                false => "deny beats allow: remove one of the two",
            };
            found.push((rule, shadowed(&other.to_string(), &other.origin.to_string()).help(help)));
        }
        for (rule, denial) in self.net.overruled() {
            found.push((
                rule,
                shadowed(&denial.reason, &denial.rule)
                    .help("deny beats allow: remove one of the two"),
            ));
        }
        found
            .into_iter()
            .filter(|(rule, _)| !rule.origin.is_builtin())
            .map(|(rule, warning)| warning.at(&rule.origin))
            .collect()
    }

    fn path_warning(&self, index: usize, Listed { list, rule, globs }: &Listed) -> Option<Error> {
        let access = match list {
            List::Read | List::Ask | List::Deny => Access::Read,
            List::Write | List::Readonly => Access::Write,
            _ => return None,
        };
        let related = |a: &PathGlob, b: &PathGlob| {
            a.prefix.starts_with(&b.prefix) || b.prefix.starts_with(&a.prefix)
        };
        if rule.negated {
            let mut earlier = self.files.entries[..index]
                .iter()
                .rev()
                .filter(|it| it.list == *list && !it.rule.negated)
                .flat_map(|it| &it.globs);
            let lifts = earlier.any(|other| globs.iter().any(|glob| related(glob, other)));
            return (!lifts).then(|| lifts_nothing(rule));
        }
        if rule.key.restricts() {
            let holds_grant = |glob: &PathGlob| {
                self.view
                    .nodes
                    .range(glob.prefix.clone()..)
                    .next()
                    .is_some_and(|(path, _)| path.starts_with(&glob.prefix))
            };
            let in_scratch = |glob: &PathGlob| self.files.private_directory(&glob.prefix).is_some();
            if !globs.iter().any(|glob| {
                self.view.shows_host(&glob.prefix) || holds_grant(glob) || in_scratch(glob)
            }) {
                return Some(
                    Error::new("this can never match: nothing grants the path")
                        .help("what is not granted is denied already"),
                );
            }
        } else if *list == List::Read && globs.iter().all(|glob| !glob.prefix.exists()) {
            return Some(
                Error::new("this matches nothing: the path does not exist")
                    .help("relative paths start at the workspace"),
            );
        }

        // A rule is shadowed if another overrules it on a typical path of each alternative.
        let mut overruling = globs.iter().flat_map(witnesses).map(|path| {
            let walk = self.files.automaton.walk(&path);
            let ruling = walk.ruling(access, false);
            match walk.matches[*list] {
                entry if !entry.holds() => self.files.rule(entry),
                _ if !rule.key.restricts() && !ruling.allowed => self.files.rule(ruling.entry),
                _ => None,
            }
        });
        let other = overruling.next().flatten().filter(|_| overruling.all(|it| it.is_some()))?;
        let help = match other.key == rule.key {
            true => "within a list, the last entry that matches wins".into(),
            false => format!("to lift that, add {}", other.key.line(&format!("!{}", rule.text))),
        };
        Some(shadowed(&other.to_string(), &other.origin.to_string()).help(help))
    }
}

fn lifts_nothing(rule: &Rule) -> Error {
    Error::new(format!("this can never match: no earlier entry of `{}` covers it", rule.key.name()))
        .help("`!` takes matches out of its own list, and comes after the entry that it lifts")
}

fn shadowed(by: &str, at: &str) -> Error {
    Error::new(format!("this has no effect: it is shadowed by {by} at {at}"))
}

/// Paths that `glob` matches, with names that only a wildcard would: one shallow, one deep.
fn witnesses(glob: &PathGlob) -> [PathBuf; 2] {
    [0, 3].map(|depth| {
        let mut path = glob.prefix.clone();
        for part in &glob.rest {
            let byte = |token: &Token| match token {
                Token::Byte(byte) => *byte,
                Token::One(class) => (1..0x80).find(|byte| class.starts_with(*byte)).unwrap_or(1),
                Token::Star => 1,
            };
            match part {
                Part::Any => path.extend(std::iter::repeat_n("\u{1}", depth)),
                Part::Name(tokens) => {
                    path.push(OsStr::from_bytes(&tokens.iter().map(byte).collect::<Vec<_>>()))
                }
            }
        }
        path
    })
}
