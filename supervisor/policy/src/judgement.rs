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
}

impl Action {
    pub const ALL: [Action; 5] =
        [Action::Read, Action::Write, Action::Exec, Action::Connect, Action::Request];

    pub fn name(self) -> &'static str {
        match self {
            Action::Read => "read",
            Action::Write => "write",
            Action::Exec => "exec",
            Action::Connect => "connect",
            Action::Request => "request",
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Judgement {
    pub allowed: bool,
    /// Set on a denial that neither audit mode nor the user's own policy can lift.
    pub firm: bool,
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
            rule: rule.origin.to_string(),
            reason: rule.to_string(),
            fix: None,
        }
    }

    pub(crate) fn ungranted(cited: &str, firm: bool) -> Judgement {
        let reason = if firm { "the host's policy does not allow it" } else { "nothing allows it" };
        Judgement { allowed: false, firm, rule: cited.into(), reason: reason.into(), fix: None }
    }

    /// A denial by a setting that is no list.
    pub(crate) fn firmly(origin: &Origin, reason: String) -> Judgement {
        Judgement { allowed: false, firm: true, rule: origin.to_string(), reason, fix: None }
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

    /// Whether the operation fails.
    pub fn blocks(&self, audit: bool) -> bool {
        !self.allowed && (self.firm || !audit)
    }
}
