//! Rules of which the first that matches decides. Backwards, they are lists in which the last does.

use agent_run_policy::Key;

use crate::draft::Draft;
use crate::path::{Syntax, Tree};
use crate::{command, host};

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Read,
    Write,
    Delete,
    Exec,
    Net,
    Any,
}

pub struct Rule {
    /// How notes refer to it.
    pub name: String,
    pub action: Action,
    /// A glob for a path, a URL, a host or a command line.
    pub object: String,
    pub allows: bool,
}

impl Rule {
    pub fn on_everything(name: &str, action: Action, allows: bool) -> Rule {
        Rule { name: name.into(), action, object: "*".into(), allows }
    }

    fn is_about(&self, action: Action) -> bool {
        let fits = match action {
            Action::Net => !self.object.starts_with(['/', '~']),
            _ => !self.object.contains("://") || self.action == Action::Exec,
        };
        self.action == action || (self.action == Action::Any && fits)
    }

    fn is_total(&self) -> bool {
        is_everything(&self.object) || (self.object == "/**" && self.action != Action::Exec)
    }

    /// Whether it matches all that `other` does, as far as their text shows.
    fn covers(&self, other: &Rule) -> bool {
        let tree = self.object.strip_suffix("**").filter(|it| it.ends_with('/'));
        self.is_total()
            || self.object == other.object
            || tree.is_some_and(|it| other.object.starts_with(it))
    }

    fn tree(&self) -> Tree {
        let root = if self.object.starts_with("**") { "/" } else { "" };
        Tree::new(&format!("{root}{}", self.object))
    }
}

pub fn is_everything(object: &str) -> bool {
    matches!(object, "*" | "**")
}

/// The last of `rules` must be about every action and object.
pub fn convert(rules: &[Rule], syntax: Syntax, draft: &mut Draft) {
    let mut converter = Converter { rules, syntax, draft };
    converter.reads();
    converter.writes();
    converter.programs();
    converter.network();
}

struct Converter<'a> {
    rules: &'a [Rule],
    syntax: Syntax,
    draft: &'a mut Draft,
}

impl<'a> Converter<'a> {
    /// Whether `action` is allowed where no narrower rule decides, and the rules before that one.
    fn about(&self, action: Action) -> (bool, &'a [Rule]) {
        let last = self.rules.iter().position(|it| it.is_about(action) && it.is_total());
        last.map_or((false, self.rules), |at| (self.rules[at].allows, &self.rules[..at]))
    }

    fn reads(&mut self) {
        let (mut is_open, rules) = self.about(Action::Read);
        if is_open {
            self.draft.keep_usual_reads();
        } else {
            self.draft.withdraw_reads();
            let why = "programs must be readable to start; add the system's to files.read";
            self.draft.narrow("reading", why);
        }
        for rule in rules.iter().rev().filter(|it| it.is_about(Action::Read)) {
            is_open &= rule.allows;
            self.add_path(Key::Read, rule, is_open);
        }
    }

    fn writes(&mut self) {
        self.draft.withdraw_writes();
        let (is_open, rules) = self.about(Action::Write);
        if is_open {
            self.draft.narrow("writing", "only the workspace, and the paths that rules name");
        }
        let rules = &self.rules[..rules.len() + usize::from(is_open)];
        for (at, rule) in rules.iter().enumerate().rev() {
            let is_hidden = |it: &Rule| it.is_about(Action::Write) && it.covers(rule);
            if !rule.is_about(Action::Write) || (rule.allows && rules[..at].iter().any(is_hidden)) {
                continue;
            }
            self.add_path(Key::Write, rule, false);
            if rule.allows {
                self.limit_to(Action::Read, "read", rule);
                self.limit_to(Action::Delete, "deleted", rule);
            }
        }
    }

    /// What we let be written can be read and deleted too, so the rules on `action` bear on `grant`.
    fn limit_to(&mut self, action: Action, done: &str, grant: &Rule) {
        for rule in self.rules.iter().filter(|it| it.is_about(action)) {
            if rule.covers(grant) {
                if !rule.allows {
                    self.draft.lose(&grant.name, &format!("what can be written can be {done} too"));
                }
                return;
            }
            if !rule.allows {
                self.add_path(Key::Write, rule, false);
            }
        }
    }

    /// `is_open`: whether the rules that come after this one allow everything anyway.
    fn add_path(&mut self, list: Key, rule: &Rule, is_open: bool) {
        if rule.is_total() {
            return self.draft.add(list, ["."]);
        }
        if !rule.allows {
            return match rule.tree().at_least(self.syntax) {
                Some(entry) => self.draft.add(list, [format!("!{entry}")]),
                None => self.draft.lose(&rule.name, "the glob cannot be converted"),
            };
        }
        let is_absolute = rule.object.starts_with('/') && !rule.object.contains("..");
        let Some(entry) = rule.tree().at_most(self.syntax).filter(|_| is_absolute) else {
            return self.draft.narrow(&rule.name, "grants no file: that takes an absolute path");
        };
        // Ours covers all that is beneath a match.
        let beneath = (!is_open && !rule.object.ends_with("/**")).then(|| format!("!{entry}/*"));
        self.draft.add(list, [entry].into_iter().chain(beneath));
    }

    fn programs(&mut self) {
        let (is_open, rules) = self.about(Action::Exec);
        if !is_open {
            self.draft.add(Key::ExecAllow, ["!*"]);
            self.draft.narrow("programs", "the agent is one too; add it to exec.allow");
        }
        for rule in rules.iter().filter(|it| it.is_about(Action::Exec)) {
            let is_path = rule.object.contains('/') && !rule.object.contains(' ');
            if rule.action == Action::Any && is_path {
                // A rule on files, and what cannot be read cannot be run.
            } else if !rule.allows {
                match command::restriction(&rule.object) {
                    Some(entry) => self.draft.add(Key::ExecDeny, [entry]),
                    None => self.draft.lose(&rule.name, "it is not a program, then plain words"),
                }
            } else if !is_open {
                match command::grant(&rule.object) {
                    Some(entry) => self.draft.add(Key::ExecAllow, [entry]),
                    None => {
                        self.draft.narrow(&rule.name, "grants no program: that takes `NAME **`")
                    }
                }
            }
        }
    }

    fn network(&mut self) {
        let (is_open, rules) = self.about(Action::Net);
        self.draft.add(Key::NetAllow, is_open.then_some("*:*"));
        for rule in rules.iter().rev().filter(|it| it.is_about(Action::Net)) {
            if rule.allows {
                match url_grant(&rule.object) {
                    Some(entry) => self.draft.add(Key::NetAllow, [entry]),
                    None => self.draft.narrow(&rule.name, "grants no host: that takes `URL/**`"),
                }
            } else if self.draft.has(Key::NetAllow) {
                match url_restriction(&rule.object) {
                    Some(entries) => {
                        self.draft.add(Key::NetAllow, entries.iter().map(|it| format!("!{it}")))
                    }
                    None => self.draft.lose(&rule.name, "it names no host to keep URLs from"),
                }
            }
        }
    }
}

/// We judge no query, so only a pattern that ends in `/**` allows as much as an entry would.
fn url_grant(pattern: &str) -> Option<String> {
    let (scheme, rest) = pattern.split_once("://")?;
    let (authority, path) = rest.strip_suffix("**")?.split_once('/')?;
    let port = match scheme.to_ascii_lowercase().as_str() {
        "https" => ":443",
        "http" => ":80",
        _ => return None,
    };
    let destination = host::grant(authority)?.replace(":*", port);
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte);
    match path {
        "" => Some(destination),
        _ => (path.ends_with('/') && path.bytes().all(is_plain))
            .then(|| format!("* {destination}/{path}**")),
    }
}

/// Takes away the whole host.
fn url_restriction(pattern: &str) -> Option<Vec<String>> {
    let (_, rest) = pattern.split_once("://")?;
    match rest.split('/').next()? {
        "**" => host::restriction("*"),
        // It can reach into the path of any host's URL.
        authority if authority.contains("**") => None,
        authority => host::restriction(authority),
    }
}
