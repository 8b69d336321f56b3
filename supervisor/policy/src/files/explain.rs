//! Saying why a path got its verdict, and what would change it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::{Access, Entry, List, Ruling, Walk};

use super::FileRules;
use crate::glob::escape;
use crate::{Judgement, Key};

/// Begins the reason for something that happened although a rule was against it.
pub const DESPITE: &str = "despite: ";

impl FileRules {
    /// Explains a decider's ruling on `path`.
    pub fn explain(&self, path: &Path, access: Access, program: bool, ruling: Ruling) -> Judgement {
        let walk = self.automaton.walk(path);
        let mut judgement = self.describe(access, ruling);
        let is_conditional = self.rule(ruling.entry).is_some_and(|it| it.role.is_some());
        if !ruling.allowed && !ruling.firm && !is_conditional {
            judgement.fix = if walk.ruling(access, program) == ruling {
                self.lines_to_allow(path, walk, access, program)
            } else {
                // The ruling is about something beneath the path.
                self.rule(ruling.entry).map(|rule| self.lift(rule.key, path))
            };
        }
        judgement
    }

    /// Whether a change at `path` would outlive the run, and matter: it is not in a private
    /// directory or a cache, nor a device or a process.
    pub fn is_hosts(&self, path: &Path) -> bool {
        path.is_absolute() && !path.starts_with("/proc") && !self.automaton.walk(path).in_scratch()
    }

    /// Why something that has been done was possible: a grant, or else the rule that was set aside by
    /// a person, by audit mode, for a listing, or for content that runs nothing.
    pub fn explain_use(&self, path: &Path, access: Access) -> Judgement {
        let ruling = self.ruling(path, access, false);
        let mut judgement = self.describe(access, ruling);
        if !ruling.allowed {
            judgement.reason.insert_str(0, DESPITE);
        }
        Judgement { allowed: true, firm: false, asks: false, ..judgement }
    }

    /// The verdict on the host's own file at the resolved `path`. Where the run has a private
    /// directory instead, that file is out of its reach.
    pub fn judge_host_file(&self, path: &Path, access: Access, program: bool) -> Judgement {
        let mut walk = self.automaton.walk(path);
        let Some(private) = self.private_rule(&walk) else {
            return self.explain(path, access, program, self.ruling(path, access, program));
        };
        let hidden = Ruling::deny(private, false);
        for list in [List::Scratch, List::Read, List::Write] {
            walk.matches.0[list as usize] = Entry::NONE;
        }
        let ruling = Some(walk.ruling(access, program))
            .filter(|it| !it.is_possible() && (it.firm || it.entry.holds()));
        let mut judgement = self.describe(access, ruling.unwrap_or(hidden));
        if ruling.is_none() {
            judgement.reason = "hidden: the run has its own private directory here".into();
        }
        judgement.fix = self.lines_to_allow(path, walk, access, program);
        judgement
    }

    /// Whether a `deny` rule names the host's file at `path`, as opposed to nothing granting it. The
    /// likes of `~/.npmrc` do not count as named by a built-in rule: their tools always look for them.
    pub fn is_denied_by_name(&self, path: &Path) -> bool {
        let walk = self.automaton.walk(path);
        let counts = |entry: Entry| {
            entry.holds() && !(entry.spares_scratch() && path.parent() == Some(&self.home))
        };
        counts(walk.matches[List::Deny]) || counts(walk.matches[List::CeilingDeny])
    }

    /// Whether a built-in rule keeps `path` from being read, as those on keys and `.env` files do.
    pub(crate) fn is_denied_as_credential(&self, path: &Path) -> bool {
        let entry = self.automaton.walk(path).matches[List::Deny];
        entry.holds() && self.rule(entry).is_some_and(|rule| rule.origin.is_builtin())
    }

    /// The private directory or cache that holds `path`, if one does.
    pub(crate) fn private_directory(&self, path: &Path) -> Option<(&Path, Key)> {
        let listed = self.listed(self.private_rule(&self.automaton.walk(path))?)?;
        Some((&listed.globs.first()?.prefix, listed.rule.key))
    }

    fn private_rule(&self, walk: &Walk) -> Option<Entry> {
        let entry = walk.matches[List::Scratch];
        let private = matches!(self.rule(entry)?.key, Key::Private | Key::Cache);
        (private && entry.holds()).then_some(entry)
    }

    pub(crate) fn describe(&self, access: Access, ruling: Ruling) -> Judgement {
        match self.rule(ruling.entry) {
            Some(rule) => {
                Judgement { asks: ruling.asks, ..Judgement::by(rule, ruling.allowed, ruling.firm) }
            }
            None if ruling.firm && self.ungranted_by_host[0].is_empty() => {
                Judgement::wall("the path cannot be judged")
            }
            None => {
                let cited = if ruling.firm { &self.ungranted_by_host } else { &self.ungranted };
                Judgement::ungranted(&cited[usize::from(access == Access::Write)], ruling.firm)
            }
        }
    }

    /// Takes away each denial in turn, until none is left.
    fn lines_to_allow(
        &self,
        path: &Path,
        mut walk: Walk,
        access: Access,
        program: bool,
    ) -> Option<String> {
        let mut lines = Vec::new();
        loop {
            let ruling = walk.ruling(access, program);
            if ruling.allowed || ruling.firm {
                return ruling.allowed.then(|| lines.join("\n"));
            }
            let (list, entry) = match self.listed(ruling.entry).filter(|_| ruling.entry.holds()) {
                Some(listed) => {
                    lines.push(self.lift(listed.rule.key, path));
                    (listed.list, Entry::NONE)
                }
                None => {
                    let (key, list) = match access {
                        Access::Read => (Key::Read, List::Read),
                        Access::Write => (Key::Write, List::Write),
                    };
                    lines.push(key.line(&self.spell(path)));
                    (list, Entry::new(0, false))
                }
            };
            walk.matches.0[list as usize] = entry;
        }
    }

    fn lift(&self, key: Key, path: &Path) -> String {
        let spelled =
            if key == Key::ExecDeny { crate::exec::spell_program(path) } else { self.spell(path) };
        key.line(&format!("!{spelled}"))
    }

    /// `path` as a person would write it in a policy.
    pub fn spell(&self, path: &Path) -> String {
        let glob = |path: &Path| escape(path.as_os_str().as_bytes());
        match (path.strip_prefix(&self.workspace), path.strip_prefix(&self.home)) {
            (Ok(inside), _) if inside.is_empty() => ".".into(),
            (Ok(inside), _) => glob(inside),
            (_, Ok(inside)) => format!("~/{}", glob(inside)),
            _ => glob(path),
        }
    }

    pub(crate) fn home(&self) -> &Path {
        &self.home
    }
}
