//! PID 1's main thread: it reaps the run's orphans, and passes signals to the command.

use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use anyhow::{Result, bail};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::walls::network;
use crate::walls::terminal::Terminal;
use crate::{Channel, Command, Status, lock, sys};

/// The signals that the command gets when `agent-run`, or its PID 1, does.
pub const FORWARDED: [Signal; 6] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

const EVERYONE: Pid = Pid::from_raw(-1);

pub struct Reaper {
    pub command: Pid,
    terminal: Option<Terminal>,
    waiting: RwLock<()>,
    paused: Mutex<bool>,
    resumed: Condvar,
}

impl Reaper {
    pub fn new(command: Pid, terminal: Option<Terminal>) -> Reaper {
        Reaper {
            command,
            terminal,
            waiting: RwLock::new(()),
            paused: Mutex::new(false),
            resumed: Condvar::new(),
        }
    }

    /// Keeps the reaper from waiting. When another thread traces one of its children, the kernel
    /// would give it the stops that are meant for the tracer.
    pub fn hold(&self) -> RwLockReadGuard<'_, ()> {
        self.waiting.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until no thread has a [`Reaper::hold`], and keeps it so.
    pub fn await_tracers(&self) -> RwLockWriteGuard<'_, ()> {
        self.waiting.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// A process can undo its stop with a timer, and then still gets no answer from the broker.
    pub fn await_resumption(&self) {
        drop(self.resumed.wait_while(lock(&self.paused), |paused| *paused));
    }

    /// Returns once the command has ended, or its time is up.
    pub fn run(
        &self,
        control: &Channel<Status, Command>,
        reload: impl Fn(OwnedFd) -> Result<()>,
    ) -> Result<Status> {
        let mut deadline = None::<Instant>;
        let watched = SigSet::from_iter(FORWARDED.into_iter().chain([Signal::SIGCHLD]));
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        loop {
            let mut ready =
                [PollFd::new(&signals, PollFlags::IN), PollFd::new(control, PollFlags::IN)];
            let left = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                self.obey(&Command::Kill);
                return Ok(Status::OutOfTime);
            }
            let left = left.map(Timespec::try_from).transpose()?;
            rustix::io::retry_on_intr(|| poll(&mut ready, left.as_ref()))?;
            if !ready[1].revents().is_empty() {
                match control.receive()? {
                    // The visitor is turned away if this fails.
                    Some((Command::LendSockets, mut asker)) => {
                        _ = asker.pop().map(network::lend_sockets)
                    }
                    Some((Command::Deadline(left), _)) => {
                        deadline = left.map(|it| Instant::now() + it)
                    }
                    Some((command, fds)) => {
                        let mut fds = fds.into_iter();
                        let asker = fds.next().map(Channel::<(), ()>::from);
                        fds.try_for_each(&reload)?;
                        self.obey(&command);
                        _ = asker.map(|asker| asker.send(&(), &[]));
                    }
                    None => bail!("the supervisor is gone"),
                }
            }
            while let Some(info) = signals.read_signal()? {
                if info.ssi_signo != libc::SIGCHLD as u32 {
                    self.obey(&Command::Signal { number: info.ssi_signo as i32, group: false });
                } else if let Some(status) = self.reap(control)? {
                    return Ok(Status::Exited(status));
                }
            }
        }
    }

    /// A process that has just ended cannot be signalled, and needs no more.
    fn obey(&self, command: &Command) {
        match *command {
            Command::Signal { number, group } => {
                let signal = Signal::try_from(number).ok();
                if !group || killpg(self.command, signal).is_err() {
                    _ = kill(self.command, signal);
                }
            }
            Command::Foreground => {
                _ = self.terminal.as_ref().map(|terminal| terminal.give_to(self.command))
            }
            Command::Pause { paused, signal } => {
                *lock(&self.paused) = paused;
                self.resumed.notify_all();
                if signal {
                    _ = kill(EVERYONE, if paused { Signal::SIGSTOP } else { Signal::SIGCONT });
                }
            }
            Command::Kill => _ = kill(EVERYONE, Signal::SIGKILL),
            _ => {}
        }
    }

    fn reap(&self, control: &Channel<Status, Command>) -> Result<Option<i32>> {
        const CHANGED: i32 = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG;
        // Each traced exec raises SIGCHLD too, and need not hold up the next.
        if matches!(sys::process::wait(None, CHANGED | libc::WNOWAIT), Ok(None)) {
            return Ok(None);
        }
        let _alone = self.await_tracers();
        while let Ok(Some(change)) = sys::process::wait(None, CHANGED) {
            match (change.code, change.pid == self.command) {
                // A child has asked its parent to trace it, and this parent is no debugger.
                (libc::CLD_TRAPPED, _) => {
                    _ = sys::process::detach(
                        change.pid,
                        if change.status == libc::SIGTRAP { 0 } else { change.status },
                    )
                }
                (libc::CLD_EXITED, true) => return Ok(Some(change.status)),
                (libc::CLD_KILLED | libc::CLD_DUMPED, true) => {
                    return Ok(Some(128 + change.status));
                }
                (libc::CLD_STOPPED, true) if !*lock(&self.paused) => {
                    control.send(&Status::Stopped(change.status), &[])?
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
