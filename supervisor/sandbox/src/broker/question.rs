//! Holding one call until a person has answered.
//!
//! The call first fails, which lets go of all that it holds. Once it is approved it is made again
//! from its arguments, and the approval counts only if they still come to what was shown.

use std::cell::RefCell;

use agent_run_policy::{Action, Judgement};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::caller::Caller;
use super::decode::change_of;
use crate::{Notice, Report};

/// A rename asks about two names. A caller that needs many more is changing its arguments.
const MAX_APPROVALS: usize = 8;
const LOOK_EVERY: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(Default)]
pub struct Asking {
    unasked: RefCell<Option<(Action, Vec<u8>, Judgement)>>,
    approved: RefCell<Vec<(Action, Vec<u8>)>>,
}

impl Asking {
    pub fn covers(&self, action: Action, target: &[u8]) -> bool {
        self.approved.borrow().iter().any(|it| it.0 == action && it.1 == target)
    }

    pub fn raise(&self, action: Action, target: Vec<u8>, judgement: Judgement) {
        self.unasked.borrow_mut().get_or_insert((action, target, judgement));
    }
}

impl Caller<'_> {
    /// Puts the question that the call has raised, if any.
    pub fn is_approved_now(&self) -> bool {
        let Some((action, target, judgement)) = self.asking.unasked.take() else { return false };
        if self.asking.approved.borrow().len() == MAX_APPROVALS {
            return self.decide(action, target, judgement.walled()).is_ok();
        }
        (self.worker.relieve)();
        let change = (action == Action::Write).then(|| change_of(self.number));
        let notice = Notice::Question { action, change, target: target.clone(), judgement };
        let Ok(answer) = self.ask(&Report { actor: self.actor(), notice }) else { return false };
        // To close the channel withdraws the question.
        while poll(&mut [PollFd::new(&answer, PollFlags::IN)], Some(&LOOK_EVERY)) != Ok(1) {
            if self.still_waits().is_err() {
                return false;
            }
        }
        let approved = matches!(answer.receive(), Ok(Some((0, _))));
        self.asking.approved.borrow_mut().extend(approved.then_some((action, target)));
        approved
    }
}
