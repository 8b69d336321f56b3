//! The main thread while the command runs: signals, job control, and violations.

use std::os::fd::AsFd;

use agent_run_policy::OnViolation;
use agent_run_sandbox::{Channel, Command, FORWARDED, Sandbox, Status};
use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};

use crate::terminal::Relay;

const ALSO_CAUGHT: [Signal; 4] =
    [Signal::SIGALRM, Signal::SIGWINCH, Signal::SIGTSTP, Signal::SIGCONT];

/// From the other threads.
#[derive(Serialize, Deserialize)]
pub enum Alarm {
    /// With it comes a descriptor that holds the offending call until it is dropped.
    Violation(String),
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(i32),
    /// For a violation.
    Killed,
}

pub struct Supervisor {
    pub sandbox: Sandbox,
    pub signals: Signals,
    pub terminal: Option<Relay>,
    pub alarms: Channel<(), Alarm>,
    pub on_violation: OnViolation,
}

impl Supervisor {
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
        loop {
            let ours = [self.sandbox.as_fd(), self.alarms.as_fd(), self.signals.0.as_fd()];
            let mut watched: Vec<_> =
                ours.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            watched.extend(self.terminal.iter().flat_map(Relay::interests));
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let ready: Vec<_> = watched.iter().map(PollFd::revents).collect();

            if self.terminal.as_mut().is_some_and(|terminal| terminal.pump(&ready[3..])) {
                self.take_terminal();
            }
            if !ready[1].is_empty() {
                match self.alarms.receive()? {
                    Some((Alarm::Violation(what), call)) => {
                        held.extend(call);
                        if self.on_violation == OnViolation::Kill {
                            self.sandbox.send(&Command::Kill);
                        } else {
                            self.pause(&what);
                            held.clear();
                        }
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
                match self.sandbox.control.receive()? {
                    Some((Status::Exited(_), _)) if !held.is_empty() => return Ok(Ending::Killed),
                    Some((Status::Exited(status), _)) => return Ok(Ending::Exited(status)),
                    Some((Status::Stopped(signal), _)) => self.command_stopped(
                        Signal::try_from(signal)?,
                        std::mem::take(&mut asked_to_stop),
                    ),
                    Some((Status::Failed(why), _)) => bail!(why),
                    _ => bail!("the run's first process died, and the run with it"),
                }
            }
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

    fn pause(&mut self, violation: &str) {
        self.sandbox.send(&Command::Pause);
        self.terminal.iter_mut().for_each(Relay::release);
        let pid = Pid::this();
        eprintln!(
            "agent-run: paused, after denying {violation}\nagent-run: to go on, use `fg` or `kill -CONT {pid}`; to end the run, `kill -KILL {pid}`"
        );
        // Unlike SIGTSTP, this stops us even where no shell is watching.
        _ = kill(pid, Signal::SIGSTOP);
        self.sandbox.send(&Command::Resume);
    }

    /// Returns once we are continued.
    fn suspend(&mut self, signal: Signal) {
        // A key that we took from the terminal would have stopped the whole job.
        let whole_job = self.terminal.as_ref().is_some_and(Relay::is_claimed);
        self.terminal.iter_mut().for_each(Relay::release);
        let mask = SigSet::from(signal).thread_swap_mask(SigmaskHow::SIG_UNBLOCK);
        _ = kill(if whole_job { Pid::from_raw(0) } else { Pid::this() }, signal);
        _ = mask.and_then(|mask| mask.thread_set_mask());
        if self.terminal.as_ref().is_some_and(Relay::is_wanted) {
            self.take_terminal();
        }
    }
}
