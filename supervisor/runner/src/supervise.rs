//! The main thread while the command runs: signals, job control, violations and limits.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use agent_run_policy::limits::Bounded;
use agent_run_policy::{Judgement, OnViolation, lock};
use agent_run_recorder::{Action, Outcome, redact};
use agent_run_sandbox::{Channel, Command, FORWARDED, Sandbox, Status};
use anyhow::{Result, anyhow, bail};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::approvals::summary;
use crate::observer::Observer;
use crate::terminal::Relay;

const ALSO_CAUGHT: [Signal; 4] =
    [Signal::SIGALRM, Signal::SIGWINCH, Signal::SIGTSTP, Signal::SIGCONT];

/// From the other threads.
#[derive(Serialize, Deserialize)]
pub enum Alarm {
    /// With it comes a descriptor that holds the offending call until it is dropped.
    Violation(String),
    /// The question with this id waits for a person.
    Asked(String),
    /// Some question no longer does.
    Settled,
    /// [`Observer::ending`] has been set.
    End,
    /// That thread has the error.
    Failure,
}

pub type RaiseAlarm = Channel<Alarm, ()>;

pub struct Signals(SignalFd);

impl Signals {
    /// Before any other thread starts, so that each has them blocked.
    pub fn catch() -> Result<Signals> {
        let caught = SigSet::from_iter(FORWARDED.into_iter().chain(ALSO_CAUGHT));
        caught.thread_block()?;
        Ok(Signals(SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub enum Ending {
    Exited(i32),
    /// Killed for this violation.
    Violation(String),
    Killed {
        by: String,
    },
    Limit(Judgement),
}

impl Ending {
    pub fn status(&self) -> i32 {
        match self {
            Ending::Exited(status) => *status,
            Ending::Violation(_) | Ending::Killed { .. } => 128 + libc::SIGKILL,
            Ending::Limit(_) => 124,
        }
    }

    /// Records why the run ended, unless it did so by itself.
    pub(crate) fn record(&self, observer: &Observer) -> (i32, Outcome) {
        let (outcome, event) = match self {
            Ending::Exited(_) => (Outcome::Exited, None),
            Ending::Violation(what) => {
                (Outcome::Killed, Some((Action::Kill, violated(what), None)))
            }
            Ending::Killed { by } => {
                (Outcome::Killed, Some((Action::Kill, Judgement::unruled("by order"), Some(&**by))))
            }
            Ending::Limit(reached) => {
                (Outcome::Limit, Some((Action::Limit, reached.clone(), None)))
            }
        };
        event.into_iter().for_each(|(action, why, by)| observer.note(action, "", why, by));
        (self.status(), outcome)
    }
}

fn violated(what: &str) -> Judgement {
    Judgement::unruled(&format!("on_violation, after {what}"))
}

pub struct Supervisor<'a> {
    pub sandbox: Sandbox,
    pub signals: Signals,
    pub terminal: Option<Relay>,
    pub alarms: Channel<(), Alarm>,
    pub observer: &'a Observer,
}

impl Supervisor<'_> {
    /// When this returns, no process of the run is left.
    pub fn run(mut self) -> Result<Ending> {
        let ending = self.tend();
        // In this order, so that the last output is not lost.
        drop(self.sandbox);
        drop(self.terminal);
        ending
    }

    fn tend(&mut self) -> Result<Ending> {
        let (mut held, mut asked_to_stop) = (Vec::new(), false);
        let refused_forks = self.observer.backing.cage.refused_forks();
        loop {
            let ours = [self.sandbox.as_fd(), self.alarms.as_fd(), self.signals.0.as_fd()];
            let mut watched: Vec<_> =
                ours.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            watched.extend(self.terminal.iter().flat_map(Relay::interests));
            let typed = ours.len()..watched.len();
            watched.extend(refused_forks.iter().map(|file| PollFd::new(file, PollFlags::PRI)));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let ready: Vec<_> = watched.iter().map(PollFd::revents).collect();

            if let Some(file) = refused_forks.as_ref().filter(|_| !ready[typed.end].is_empty()) {
                _ = file.read_at(&mut [0; 64], 0);
                if let Some(ending) = self.limit_reached() {
                    return Ok(ending);
                }
            }
            if self.terminal.as_mut().is_some_and(|terminal| terminal.pump(&ready[typed])) {
                self.take_terminal();
            }
            if !ready[1].is_empty() {
                match self.alarms.receive()? {
                    Some((Alarm::Violation(what), call)) => {
                        held.extend(call);
                        if self.observer.policy().on_violation == OnViolation::Kill {
                            lock(&self.observer.ending).get_or_insert(Ending::Violation(what));
                            self.sandbox.send(&Command::Kill);
                        } else if self.pause(&what)? {
                            held.clear();
                        }
                    }
                    Some((Alarm::Asked(id), _)) => self.announce(&id),
                    Some((Alarm::Settled, _)) => self.terminal.iter_mut().for_each(Relay::settled),
                    Some((Alarm::End, _)) if let Some(ending) = self.imposed() => {
                        return Ok(ending);
                    }
                    _ => bail!("the run was ended, because its supervisor failed"),
                }
            }
            while let Some(info) = self.signals.0.read_signal()? {
                let signal = Signal::try_from(info.ssi_signo as i32)?;
                asked_to_stop |= signal == Signal::SIGTSTP;
                self.forward(signal, info.ssi_code == libc::SI_KERNEL);
            }
            if !ready[0].is_empty() {
                let ending = match self.sandbox.control.receive()?.map(|(status, _)| status) {
                    Some(Status::Stopped(signal)) => {
                        self.command_stopped(
                            Signal::try_from(signal)?,
                            std::mem::take(&mut asked_to_stop),
                        );
                        continue;
                    }
                    Some(Status::Exited(status)) => Ok(Ending::Exited(status)),
                    Some(Status::OutOfTime) => Ok(self.out_of_time()),
                    Some(Status::Failed(why)) => Err(anyhow!(why)),
                    _ => Err(anyhow!("the run's first process died, and the run with it")),
                };
                return self.imposed().or_else(|| self.limit_reached()).map_or(ending, Ok);
            }
        }
    }

    fn imposed(&self) -> Option<Ending> {
        lock(&self.observer.ending).clone()
    }

    fn limit_reached(&self) -> Option<Ending> {
        let policy = self.observer.policy();
        self.observer
            .backing
            .cage
            .reached(&policy.limits)
            .map(|limit| Ending::Limit(limit.reached()))
    }

    fn out_of_time(&self) -> Ending {
        let reached = self.observer.policy().limits.get(Bounded::Time).map(|limit| limit.reached());
        Ending::Limit(reached.unwrap_or_else(|| Judgement::wall("limits.time is reached")))
    }

    fn announce(&mut self, id: &str) {
        let questions = self.observer.approvals.questions();
        let Some(question) = questions.iter().find(|it| it.id == id) else { return };
        if !self.terminal.as_mut().is_some_and(|terminal| terminal.announce(question)) {
            let line = format!(
                "agent-run: {}; answer with `agent-run approve {id}` or `reject {id}`\n",
                // This may go to a log.
                String::from_utf8_lossy(&redact::line(summary(question).as_bytes()))
            );
            _ = std::io::stderr().write_all(line.as_bytes());
        }
    }

    fn forward(&mut self, signal: Signal, from_terminal: bool) {
        match (signal, &mut self.terminal) {
            // The run's terminal tells its own foreground job.
            (Signal::SIGWINCH, Some(terminal)) => {
                terminal.resize();
                if terminal.is_claimed() {
                    return;
                }
            }
            (Signal::SIGCONT, Some(terminal)) if terminal.is_wanted() => _ = self.take_terminal(),
            _ => {}
        }
        let group = from_terminal || matches!(signal, Signal::SIGTSTP | Signal::SIGCONT);
        self.sandbox.send(&Command::Signal { number: signal as i32, group });
    }

    /// Gives the user's keyboard to the command, if ours is the foreground job.
    fn take_terminal(&mut self) -> bool {
        let claimed = self.terminal.as_mut().is_some_and(Relay::claim);
        if claimed {
            self.sandbox.send(&Command::Foreground);
        }
        claimed
    }

    /// The shell sees only us, so we stop when the command does.
    fn command_stopped(&mut self, signal: Signal, asked: bool) {
        let wants_keyboard = matches!(signal, Signal::SIGTTIN | Signal::SIGTTOU);
        if self.terminal.is_none() && !asked {
            return;
        }
        if !(wants_keyboard && self.take_terminal()) {
            self.suspend(if wants_keyboard { signal } else { Signal::SIGTSTP });
            if wants_keyboard && !self.take_terminal() {
                // To go on would only stop it again. The SIGCONT that woke us, if any, is passed on.
                return;
            }
        }
        self.sandbox.send(&Command::Signal { number: libc::SIGCONT, group: true });
    }

    /// Returns whether the run goes on.
    fn pause(&mut self, violation: &str) -> Result<bool> {
        /// An order to kill has to wake us first, and is then on its way.
        const LOOK_FOR_KILL: Duration = Duration::from_millis(100);
        let observer = self.observer;
        observer.set_paused(true, violated(violation), None)?;
        self.terminal.iter_mut().for_each(Relay::release);
        let id = &observer.backing.id;
        _ = writeln!(
            std::io::stderr(),
            "agent-run: paused, after denying {violation}\nagent-run: to go on, use `fg` or `agent-run resume {id}`; to end the run, `agent-run kill {id}`"
        );
        let scribe = observer.pen.hold();
        // Unlike SIGTSTP, this stops us even where no shell is watching.
        _ = kill(Pid::this(), Signal::SIGSTOP);
        drop(scribe);
        std::thread::sleep(LOOK_FOR_KILL);
        let goes_on = self.imposed().is_none();
        if goes_on {
            observer.set_paused(false, Judgement::unruled("continued"), None)?;
        }
        Ok(goes_on)
    }

    /// Returns once we are continued.
    fn suspend(&mut self, signal: Signal) {
        // A key that we took from the terminal would have stopped the whole job.
        let whole_job = self.terminal.as_ref().is_some_and(Relay::is_claimed);
        self.terminal.iter_mut().for_each(Relay::release);
        let mask = SigSet::from(signal).thread_swap_mask(SigmaskHow::SIG_UNBLOCK);
        let scribe = self.observer.pen.hold();
        _ = kill(if whole_job { Pid::from_raw(0) } else { Pid::this() }, signal);
        drop(scribe);
        _ = mask.and_then(|mask| mask.thread_set_mask());
        if self.terminal.as_ref().is_some_and(Relay::is_wanted) {
            self.take_terminal();
        }
    }
}
