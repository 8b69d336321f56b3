//! Applying verdicts, and telling the supervisor of them.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::Ruling;
use agent_run_policy::after::Blocks;
use agent_run_policy::{Access, Action, Judgement, Level, OnViolation};
use agent_run_recorder::Change;
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::lookup::Miss;
use super::{from_io, lock};
use crate::{Actor, Channel, Notice, Report, sys};

/// How much of a command line is recorded.
const MAX_TARGET: usize = 16 << 10;
const MAX_REMEMBERED: usize = 4096;

impl Caller<'_> {
    pub fn ruling(&self, path: &Path, access: Access, program: bool) -> Ruling {
        self.policy.files.ruling(path, access, program)
    }

    /// Fails if the policy keeps the caller from `path`. `program`: it is an executable file.
    pub fn permit(&self, path: &Path, access: Access, program: bool) -> Result<()> {
        self.enforce(path, access, program, self.ruling(path, access, program))
    }

    pub fn enforce(
        &self,
        path: &Path,
        access: Access,
        program: bool,
        ruling: Ruling,
    ) -> Result<()> {
        if ruling.allowed {
            return Ok(());
        }
        let judgement = self.policy.explain(path, access, program, ruling);
        self.decide(access.into(), path.as_os_str().as_bytes().into(), judgement)
    }

    /// Returns once the rules that follow from reading `path` are in force.
    pub fn before_reading(&self, path: &Path) -> Result<()> {
        self.trigger(
            self.policy.files.triggered_by(path),
            Action::Read,
            path.as_os_str().as_bytes(),
        )
    }

    /// To give a file a name under which it would set off less counts as reading it.
    pub fn before_renaming(&self, from: &Path, to: &Path) -> Result<()> {
        let lost = self.policy.files.triggered_by(from) & !self.policy.files.triggered_by(to);
        self.trigger(lost, Action::Read, from.as_os_str().as_bytes())
    }

    pub fn trigger(&self, blocks: Blocks, action: Action, target: &[u8]) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let notice = Notice::Trigger {
            blocks,
            action,
            target: target[..target.len().min(MAX_TARGET)].into(),
        };
        let answer =
            self.ask(&Report { actor: self.actor(), notice })?.receive().map_err(from_io)?;
        answer.map(drop).ok_or(Errno::ACCESS)
    }

    /// Records a read, at the level that asks for it. `asked` may lead to `path` through symlinks.
    pub fn was_read(&self, path: &Path, asked: &Path) {
        if self.policy.level == Level::All && self.policy.files.is_hosts(path) {
            self.used(None, path, Some(asked).filter(|it| it.is_absolute() && *it != path));
        }
    }

    /// Records a change that has been made, unless it is to what the run alone can see.
    pub fn changed(&self, change: Change, path: &Path, from: Option<&Path>) {
        let moved = from.filter(|_| change == Change::Rename);
        if moved.into_iter().chain([path]).any(|it| self.policy.files.is_hosts(it)) {
            self.used(Some(change), path, from);
        }
    }

    fn used(&self, change: Option<Change>, path: &Path, from: Option<&Path>) {
        let access = if change.is_some() { Access::Write } else { Access::Read };
        let judgement = self.policy.files.explain_use(path, access);
        let notice =
            Notice::Used { change, path: path.into(), from: from.map(Into::into), judgement };
        self.tell(Report { actor: self.actor(), notice }, false);
    }

    /// Records a judgement, and fails if it is one that blocks the call.
    pub fn decide(&self, action: Action, target: Vec<u8>, judgement: Judgement) -> Result<()> {
        self.decide_for(self.actor(), action, target, judgement)
    }

    pub fn decide_for(
        &self,
        actor: Actor,
        action: Action,
        mut target: Vec<u8>,
        mut judgement: Judgement,
    ) -> Result<()> {
        if target.len() > MAX_TARGET {
            target.truncate(MAX_TARGET);
            target.extend(b"...");
            if judgement.needs_answer(self.policy.audits()) {
                judgement.reason += ", and it is too long to be shown";
                judgement = judgement.walled();
            }
        }
        if judgement.needs_answer(self.policy.audits()) {
            if self.asking.covers(action, &target) {
                return Ok(());
            }
            self.asking.raise(action, target, judgement);
            return Err(Errno::ACCESS);
        }
        let blocks = judgement.blocks(self.policy.audits());
        self.tell(Report { actor, notice: Notice::Decided { action, target, judgement } }, blocks);
        if blocks { Err(Errno::ACCESS) } else { Ok(()) }
    }

    /// The error for a failed lookup. If the walls could be the cause, the supervisor hears of it.
    pub fn missed(&self, action: Action, miss: Miss) -> Errno {
        let path = match miss {
            Miss::Failed(errno) => return errno,
            Miss::Absent(path) => path,
        };
        let walk = self.policy.files.automaton.walk(&path);
        let climbs = path.as_os_str().as_bytes().windows(3).any(|it| it == b"/..");
        if (climbs || walk.in_scratch() || !walk.ruling(Access::Read, false).allowed)
            && !path.starts_with("/proc")
        {
            let mut reported = lock(&self.broker.reported_missing);
            if reported.len() == MAX_REMEMBERED {
                reported.clear();
            }
            if reported.insert(path.clone()) {
                drop(reported);
                self.notify(Notice::Missing { action, path: path.into() });
            }
        }
        Errno::NOENT
    }

    /// Tells of something that the supervisor may find to be a denial.
    pub fn notify(&self, notice: Notice) {
        self.tell(Report { actor: self.actor(), notice }, true);
    }

    /// While the supervisor is behind, this blocks, and so holds the caller back. When a violation
    /// pauses or kills the run, it also waits until the supervisor has done so.
    fn tell(&self, report: Report, may_violate: bool) {
        let told = match may_violate && self.policy.on_violation != OnViolation::Deny {
            true => {
                self.ask(&report).and_then(|answer| answer.receive().map(drop).map_err(from_io))
            }
            false => self.broker.lines.reports.send(&report, &[]).map_err(from_io),
        };
        // A run that cannot be recorded does not go on.
        if told.is_err() {
            sys::process::exit(1);
        }
    }

    /// Sends a report with a channel for its answer.
    pub fn ask(&self, report: &Report) -> Result<Channel<(), i32>> {
        let (ours, theirs) = Channel::pair().map_err(from_io)?;
        self.broker.lines.reports.send(report, &[theirs.as_fd()]).map_err(from_io)?;
        Ok(ours)
    }
}
