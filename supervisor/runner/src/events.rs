//! From what a decider says to an event that is fit to be stored.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_gateway::Secrets;
use agent_run_matcher::Ruling;
use agent_run_matcher::event::{Denial, hook};
use agent_run_policy::after::Blocks;
use agent_run_policy::files::PROBE;
use agent_run_policy::{Access, Action as Judged, Judgement, OnViolation, lock, printable};
use agent_run_recorder::{Action, Detail, Event, MAX_TOOL_CALL, PolicyText, Verdict, redact, text};
use agent_run_sandbox::{Actor, internet_address};

use crate::observer::Observer;
use crate::supervise::Alarm;

impl Observer {
    pub fn kernel_denied(&self, denial: &Denial, target: &[u8]) {
        let program = denial.program.split(|byte| *byte == 0).next().unwrap_or_default().into();
        let actor = Actor { pid: denial.pid, program, parent: None };
        let path = Path::new(OsStr::from_bytes(target));
        let (action, access) = match denial.hook {
            hook::READ if path == Path::new(PROBE) => return,
            hook::READ => (Action::Read, Access::Read),
            hook::WRITE => (Action::Write, Access::Write),
            hook::EXEC => (Action::Exec, Access::Read),
            hook::MISSING => return self.missing(&actor, Judged::Read, path, None),
            _ => {
                let target = internet_address(target)
                    .map_or("unix:".into(), |it| self.gateway().destination(it).to_string());
                let judgement = Judgement::wall("it tried to get past the broker");
                return self.record(
                    &actor,
                    Action::Connect,
                    target.as_bytes(),
                    judgement,
                    Detail::default(),
                    None,
                );
            }
        };
        let policy = lock(&self.rules).policies[denial.generation as usize & 1].clone();
        let ruling = Ruling::deny(denial.entry, denial.firm != 0);
        let program = policy.files.ruling(path, access, false) != ruling;
        let judgement = policy.explain(path, access, program, ruling);
        self.record(&actor, action, target, judgement, Detail::default(), None);
    }

    pub fn missing(&self, actor: &Actor, action: Judged, path: &Path, waiting: Option<OwnedFd>) {
        // The C library tries these for every name and user that it looks up, and does without.
        if action == Judged::Connect && path.iter().any(|name| name == "nscd" || name == "systemd")
        {
            return;
        }
        let policy = self.policy();
        self.remember_absence(action, path);
        let Some((path, judgement)) = policy.hidden(action, path) else { return };
        // Programs look for their settings all the time. Only what a rule names is a violation.
        let waiting = waiting.filter(|_| policy.files.is_denied_by_name(&path));
        let kind: &[u8] = if action == Judged::Connect { b"unix:" } else { b"" };
        let target = [kind, path.as_os_str().as_bytes()].concat();
        self.submit(
            self.event(actor, action.into(), &target, judgement, Detail::default()),
            waiting,
        );
    }

    /// Takes out the policy's secrets, and what is a key by its looks.
    pub fn redact_name(&self, name: &[u8]) -> Vec<u8> {
        redact::name(&self.gateway().secrets.redact(name)).into()
    }

    /// And what is a credential by what it stands after.
    pub fn redact_line(&self, line: &[u8]) -> Vec<u8> {
        redact::line(&self.gateway().secrets.redact(line))
    }

    /// Takes the policy's secrets out of a target, where quoting may have cut one in pieces.
    pub fn without_secrets(&self, action: Action, target: &[u8]) -> Vec<u8> {
        let gateway = self.gateway();
        let secrets = &gateway.secrets;
        let words = (action == Action::Exec && !gateway.policy.secrets.is_empty())
            .then(|| shlex::bytes::split(target))
            .flatten();
        let words = words.filter(|words| words.iter().any(|word| secrets.redact(word) != *word));
        let redacted =
            words.map(|words| words.iter().map(|word| secrets.redact(word)).collect::<Vec<_>>());
        let line =
            redacted.and_then(|words| shlex::bytes::try_join(words.iter().map(Vec::as_slice)).ok());
        secrets.redact(line.as_deref().unwrap_or(target)).to_vec()
    }

    pub fn event(
        &self,
        actor: &Actor,
        action: Action,
        target: &[u8],
        judgement: Judgement,
        detail: Detail,
    ) -> Event {
        let target = self.without_secrets(action, target);
        let mut target = match action {
            Action::Exec | Action::Request | Action::Tool => redact::line(&target),
            _ => redact::name(&target).into(),
        };
        if action == Action::Tool && target.len() > MAX_TOOL_CALL {
            target.splice(MAX_TOOL_CALL.., *b"...");
        }
        let enforced = judgement.allowed || judgement.blocks(self.policy().audits());
        let judgement = Judgement {
            reason: text(&self.redact_name(judgement.reason.as_bytes())),
            // A line with a secret in it would not work without.
            fix: judgement.fix.filter(|fix| self.redact_line(fix.as_bytes()) == fix.as_bytes()),
            ..judgement
        };
        let program = text(&self.gateway().secrets.redact(&actor.program));
        Event {
            pid: actor.pid,
            program,
            enforced,
            detail,
            ..Event::new(action, text(&target), judgement)
        }
    }

    /// `waiting` holds the call until it is dropped. With a denial, it makes that a violation.
    pub fn record(
        &self,
        actor: &Actor,
        action: Action,
        target: &[u8],
        judgement: Judgement,
        detail: Detail,
        waiting: Option<OwnedFd>,
    ) {
        self.remember(action, target, &judgement);
        self.submit(self.event(actor, action, target, judgement, detail), waiting)
    }

    /// Records what the run may not be told of, since it shows what the host has.
    pub fn submit(&self, mut event: Event, waiting: Option<OwnedFd>) {
        // A question that comes this way had nobody to be put to.
        if event.verdict == Verdict::Ask && event.enforced {
            event.verdict = Verdict::Deny;
        }
        let blocked = event.verdict == Verdict::Deny && event.enforced;
        let violation =
            waiting.filter(|_| blocked && self.policy().on_violation != OnViolation::Deny);
        let violation = violation.map(|call| {
            (
                call,
                format!(
                    "{} {} ({})",
                    event.action,
                    printable(&event.target),
                    printable(&event.rule)
                ),
            )
        });
        self.pen.write(event);
        if let Some((call, what)) = violation {
            _ = self.alarm.send(&Alarm::Violation(what), &[call.as_fd()]);
        }
    }

    /// Puts `[[after]]` blocks in force, since `actor` is about to do this.
    pub fn trigger(&self, actor: &Actor, blocks: Blocks, action: Action, target: &[u8]) {
        let gateway = self.gateway();
        let Some(progress) = gateway.policy.progress().filter(|_| blocks != 0) else { return };
        let new = progress.fire(blocks, || {
            self.approvals.forget();
            gateway.narrowed();
        });
        for block in gateway.policy.blocks(new) {
            let event = self.event(actor, action, target, block.judgement(), Detail::default());
            self.pen.write(Event {
                action: Action::After,
                target: format!("{action} {}", event.target),
                ..event
            });
        }
    }

    /// Records something that is done to the run as a whole. `by`: the person, if it was one.
    pub fn note(&self, action: Action, target: &str, judgement: Judgement, by: Option<&str>) {
        let detail = Detail { by: by.map(Into::into), ..Detail::default() };
        self.pen.write(Event { detail, ..Event::new(action, target.into(), judgement) });
    }
}

/// A command's words, as the record holds them. An option's value is told by the word before it.
pub fn redact_words(words: &[std::ffi::OsString], secrets: &Secrets) -> Vec<String> {
    let words: Vec<_> = words.iter().map(|word| secrets.redact(word.as_encoded_bytes())).collect();
    let words: Vec<_> = words.iter().map(|word| redact::line(word)).collect();
    let line = shlex::bytes::try_join(words.iter().map(Vec::as_slice)).unwrap_or_default();
    let split =
        shlex::bytes::split(&redact::line(&line)).filter(|split| split.len() == words.len());
    split.unwrap_or(words).iter().map(|word| text(word)).collect()
}

pub fn redact_policy(layers: Vec<(String, String)>, secrets: &Secrets) -> PolicyText {
    let redact = |(name, written): (String, String)| match name.starts_with("builtin/") {
        true => (name, written),
        false => (name, text(&redact::line(&secrets.redact(written.as_bytes())))),
    };
    PolicyText(layers.into_iter().map(redact).collect())
}
