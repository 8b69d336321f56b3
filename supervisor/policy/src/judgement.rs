//! A verdict, with its explanation.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Access, Origin, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Read,
    Write,
    Exec,
    Connect,
    Request,
    Model,
    Tool,
}

impl Action {
    pub const ALL: [Action; 7] = [
        Action::Read,
        Action::Write,
        Action::Exec,
        Action::Connect,
        Action::Request,
        Action::Model,
        Action::Tool,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Action::Read => "read",
            Action::Write => "write",
            Action::Exec => "exec",
            Action::Connect => "connect",
            Action::Request => "request",
            Action::Model => "model",
            Action::Tool => "tool",
        }
    }
}

impl From<Access> for Action {
    fn from(access: Access) -> Action {
        match access {
            Access::Read => Action::Read,
            Access::Write => Action::Write,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// From the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

impl Verdict {
    pub const ALL: [Verdict; 3] = [Verdict::Allow, Verdict::Ask, Verdict::Deny];

    pub fn name(self) -> &'static str {
        match self {
            Verdict::Allow => "allow",
            Verdict::Ask => "ask",
            Verdict::Deny => "deny",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Judgement {
    pub allowed: bool,
    /// Set on a denial that neither audit mode nor the user's own policy can lift.
    pub firm: bool,
    /// Set on a denial that a person may lift. Whatever has nobody to ask treats it as any other.
    pub asks: bool,
    /// `file:line` of the deciding rule or, when nothing matched, of the list that could have.
    pub rule: String,
    pub reason: String,
    /// The lines of policy that would allow what was denied.
    pub fix: Option<String>,
}

impl Judgement {
    pub(crate) fn by(rule: &Rule, allowed: bool, firm: bool) -> Judgement {
        Judgement {
            allowed,
            firm,
            asks: !allowed && rule.key.asks(),
            rule: rule.origin.to_string(),
            reason: rule.to_string(),
            fix: None,
        }
    }

    pub(crate) fn ungranted(cited: &str, firm: bool) -> Judgement {
        let reason = if firm { "the host's policy does not allow it" } else { "nothing allows it" };
        Judgement {
            allowed: false,
            firm,
            asks: false,
            rule: cited.into(),
            reason: reason.into(),
            fix: None,
        }
    }

    /// A denial by a setting that is no list.
    pub(crate) fn firmly(origin: &Origin, reason: String) -> Judgement {
        Judgement {
            allowed: false,
            firm: true,
            asks: false,
            rule: origin.to_string(),
            reason,
            fix: None,
        }
    }

    /// A denial that holds whatever the policy says.
    pub fn wall(reason: &str) -> Judgement {
        Judgement::by(&Rule::guard(crate::Key::Deny, reason), false, true)
    }

    pub(crate) fn fixed_by(self, line: String) -> Judgement {
        Judgement { fix: (!self.allowed && !self.firm).then_some(line), ..self }
    }

    /// A `deny` list's verdict over an `allow` list's. To be allowed, both have to be fixed.
    pub(crate) fn overrule(
        denial: Option<Judgement>,
        grant: Option<Judgement>,
    ) -> Option<Judgement> {
        let Some(denial) = denial else { return grant };
        let lines: Vec<_> = denial.fix.iter().cloned().chain(grant.and_then(|it| it.fix)).collect();
        Some(denial.fixed_by(lines.join("\n")))
    }

    /// The verdict of the `ask` entries that match, over the `allow` list's. `*` asks only about
    /// what nothing else decides.
    pub(crate) fn question<'a>(
        matching: impl DoubleEndedIterator<Item = &'a Rule>,
        firm: bool,
        grant: Option<Judgement>,
        lift: impl FnOnce(&Rule) -> String,
    ) -> Option<Judgement> {
        let mut standing = matching.rev().take_while(|rule| !rule.negated).peekable();
        let Some(&last) = standing.peek() else { return grant };
        match standing.find(|rule| rule.text != "*" || rule.when.is_some()) {
            Some(rule) => Judgement::overrule(
                Some(Judgement::by(rule, false, firm).fixed_by(lift(rule))),
                grant,
            ),
            None if grant.as_ref().is_some_and(|it| it.allowed) => grant,
            None => Some(Judgement {
                fix: grant.and_then(|it| it.fix),
                ..Judgement::by(last, false, firm)
            }),
        }
    }

    /// The stricter of the host's verdict and the user's.
    pub(crate) fn stricter(hosts: Option<Judgement>, own: Judgement) -> Judgement {
        match hosts.filter(|it| !it.allowed) {
            Some(hosts) if hosts.asks && own.verdict() == Verdict::Deny => own.walled(),
            hosts => hosts.unwrap_or(own),
        }
    }

    /// The same denial, where the walls would fail the call whatever audit mode or a person says.
    pub fn walled(self) -> Judgement {
        Judgement { firm: true, asks: false, ..self }
    }

    /// The same question, once a person has said yes.
    pub fn approved(self) -> Judgement {
        let reason = format!("approved: {}", self.reason);
        Judgement { allowed: true, firm: false, asks: false, rule: self.rule, reason, fix: None }
    }

    /// Something that no rule decides, such as a pause.
    pub fn unruled(reason: &str) -> Judgement {
        Judgement::by(&Rule::guard(crate::Key::Read, reason), true, false)
    }

    pub fn verdict(&self) -> Verdict {
        match (self.allowed, self.asks) {
            (true, _) => Verdict::Allow,
            (false, true) => Verdict::Ask,
            (false, false) => Verdict::Deny,
        }
    }

    /// Whether a person has to answer before the operation can happen.
    pub fn needs_answer(&self, audit: bool) -> bool {
        self.asks && self.blocks(audit)
    }

    /// Whether the operation fails.
    pub fn blocks(&self, audit: bool) -> bool {
        !self.allowed && (self.firm || !audit)
    }
}
