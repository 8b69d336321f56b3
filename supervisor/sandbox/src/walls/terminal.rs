//! The run's own terminal. The supervisor relays it, so the run never holds the user's: it cannot
//! type into that, nor read from it while suspended.

use std::os::fd::OwnedFd;

use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::io::Result;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::stdio;
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize};

pub struct Terminal(OwnedFd);

impl Terminal {
    /// Replaces the chosen standard streams with a new terminal that is set up like the user's, and
    /// returns it with its master.
    pub fn open(streams: [bool; 3]) -> Result<Option<(Terminal, OwnedFd)>> {
        let all = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let Some(users) = streams.iter().position(|chosen| *chosen).map(|at| all[at]) else {
            return Ok(None);
        };
        let master = rustix::fs::open(
            "/dev/pts/ptmx",
            OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        unlockpt(&master)?;
        let terminal = ioctl_tiocgptpeer(
            &master,
            OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC,
        )?;
        tcsetattr(&terminal, OptionalActions::Now, &tcgetattr(users)?)?;
        tcsetwinsize(&terminal, tcgetwinsize(users)?)?;
        rustix::process::ioctl_tiocsctty(&terminal)?;
        let replace = [stdio::dup2_stdin, stdio::dup2_stdout, stdio::dup2_stderr];
        for (replace, _) in replace.into_iter().zip(streams).filter(|(_, chosen)| *chosen) {
            replace(&terminal)?;
        }
        Ok(Some((Terminal(terminal), master)))
    }

    pub fn give_to(&self, group: Pid) -> nix::Result<()> {
        nix::unistd::tcsetpgrp(&self.0, group)
    }
}
