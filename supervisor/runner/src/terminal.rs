//! Relaying between the user's terminal and the run's own.
//!
//! When the command has the screen to itself, the keyboard is claimed from the start. In a
//! pipeline or in the background it may be another program's, so the command starts as a background
//! job of its own terminal, and the keyboard is claimed when it or the user first asks.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use agent_run_daemon::protocol::Question;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::stdio;
use rustix::termios::{
    LocalModes, OptionalActions, Termios, Winsize, isatty, tcgetattr, tcgetpgrp, tcgetwinsize,
    tcsetattr, tcsetwinsize,
};

use crate::observer::Observer;
use crate::prompt::Prompt;

const CHUNK: usize = 16 << 10;

/// The user's terminal.
pub struct Terminal {
    /// Which of standard input, output and error are terminals.
    pub streams: [bool; 3],
    keyboard: BorrowedFd<'static>,
    screen: BorrowedFd<'static>,
}

impl Terminal {
    pub fn find() -> Option<Terminal> {
        let all = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let streams = all.map(isatty);
        let first = |order: [usize; 3]| order.into_iter().find(|at| streams[*at]).map(|at| all[at]);
        Some(Terminal { streams, keyboard: first([0, 1, 2])?, screen: first([1, 2, 0])? })
    }

    /// One that is not our controlling terminal has no job control to wait for.
    fn is_ours(&self) -> bool {
        tcgetpgrp(self.keyboard).ok().is_none_or(|group| group == rustix::process::getpgrp())
    }

    pub fn is_interactive(&self) -> bool {
        self.streams[0] && self.streams[1] && self.is_ours()
    }

    pub fn relay(self, master: OwnedFd, observer: &Arc<Observer>) -> Result<Relay> {
        let policy = observer.policy();
        let prompts =
            policy.asks() && policy.approvals.prompt != Some(false) && self.is_interactive();
        rustix::io::ioctl_fionbio(&master, true)?;
        let (wanted, listening) = (self.is_interactive(), self.streams[0]);
        let mut relay = Relay {
            user: self,
            master: Some(master),
            saved: None,
            wanted,
            listening,
            typed: Vec::new(),
            prompt: prompts.then(|| Prompt::new(observer.clone()).into()),
        };
        if wanted {
            relay.claim();
        }
        Ok(relay)
    }
}

pub struct Relay {
    user: Terminal,
    /// `None` once either side has hung up.
    master: Option<OwnedFd>,
    /// The user's settings, while we have the keyboard.
    saved: Option<Termios>,
    /// Whether the command has had the keyboard, and so gets it back after a stop.
    wanted: bool,
    /// Whether typing that nobody has asked for is the command's.
    listening: bool,
    /// Read from the keyboard, and not yet taken by the run's terminal.
    typed: Vec<u8>,
    prompt: Option<Box<Prompt>>,
}

impl Relay {
    pub fn is_claimed(&self) -> bool {
        self.saved.is_some()
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    /// Passes every key through as it is, for the run's terminal to interpret.
    pub fn claim(&mut self) -> bool {
        if !self.user.is_ours() {
            return false;
        }
        let Ok(settings) = self.saved.clone().map_or_else(|| tcgetattr(self.user.keyboard), Ok)
        else {
            return false;
        };
        let mut raw = settings.clone();
        raw.make_raw();
        if self.user.streams[1..] != [true; 2] {
            // Another program shows the command's output, and expects its newlines to be handled.
            raw.output_modes = settings.output_modes;
        }
        _ = tcsetattr(self.user.keyboard, OptionalActions::Now, &raw);
        (self.saved, self.wanted) = (Some(settings), true);
        self.resize();
        true
    }

    /// Returns whether the user can now answer here.
    pub fn announce(&mut self, question: &Question) -> bool {
        if !self.is_prompting() {
            // So that the bell does not land inside one of the command's escape sequences.
            self.drain();
        }
        let settings = self.master.as_ref().and_then(|master| tcgetattr(master).ok());
        let by_lines = settings.is_some_and(|it| it.local_modes.contains(LocalModes::ICANON));
        self.is_claimed() && self.with_prompt(|prompt| Some(prompt.announce(question, by_lines)))
    }

    pub fn settled(&mut self) {
        self.with_prompt(|prompt| Some(prompt.settled()));
    }

    fn is_prompting(&self) -> bool {
        self.prompt.as_ref().is_some_and(|prompt| prompt.is_open())
    }

    /// Shows what `work` returns, and says whether there was any such thing.
    fn with_prompt(&mut self, work: impl FnOnce(&mut Prompt) -> Option<Vec<u8>>) -> bool {
        let was_open = self.is_prompting();
        let Some(output) = self.prompt.as_deref_mut().and_then(work) else { return false };
        _ = write_all(self.user.screen, &output);
        let is_full_screen = self.prompt.as_ref().is_some_and(|it| it.is_full_screen());
        if was_open && !self.is_prompting() && is_full_screen {
            // A change of size has a program set up its screen afresh, margins and all.
            if let (Some(master), Ok(size)) = (&self.master, tcgetwinsize(self.user.screen)) {
                _ = tcsetwinsize(master, Winsize { ws_xpixel: size.ws_xpixel ^ 1, ..size });
            }
            self.resize();
        }
        true
    }

    pub fn release(&mut self) {
        self.with_prompt(|prompt| Some(prompt.close()));
        self.drain();
        if let Some(settings) = self.saved.take().filter(|_| self.user.is_ours()) {
            _ = tcsetattr(self.user.keyboard, OptionalActions::Drain, &settings);
        }
    }

    pub fn resize(&mut self) {
        if let (Some(master), Ok(size)) = (&self.master, tcgetwinsize(self.user.screen)) {
            self.prompt.iter_mut().for_each(|prompt| prompt.resize(size.ws_row, size.ws_col));
            _ = tcsetwinsize(master, size);
        }
    }

    /// The master, then perhaps the keyboard.
    pub fn interests(&self) -> Vec<PollFd<'_>> {
        let Some(master) = &self.master else { return Vec::new() };
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, !self.is_prompting());
        wanted.set(PollFlags::OUT, !self.typed.is_empty());
        let mut interests = vec![PollFd::new(master, wanted)];
        if self.typed.is_empty() && (self.is_claimed() || self.listening) {
            interests.push(PollFd::new(&self.user.keyboard, PollFlags::IN));
        }
        interests
    }

    /// Moves what `ready`, the outcome of [`Relay::interests`], allows. Returns whether the user has
    /// typed a line for a command that does not have the keyboard yet.
    pub fn pump(&mut self, ready: &[PollFlags]) -> bool {
        let mut chunk = [0; CHUNK];
        if ready.first().is_some_and(|it| it.contains(PollFlags::HUP)) {
            self.with_prompt(|prompt| Some(prompt.close()));
        }
        if ready.first().is_some_and(|it| !it.is_empty()) && !self.is_prompting() {
            self.show(&mut chunk);
        }
        if ready.get(1).is_some_and(|it| !it.is_empty()) {
            if !self.is_claimed() {
                self.listening = false;
                // A pager further down the pipeline reads single keys, and must get them all.
                return tcgetattr(self.user.keyboard)
                    .is_ok_and(|it| it.local_modes.contains(LocalModes::ICANON));
            }
            match rustix::io::read(self.user.keyboard, &mut chunk) {
                Ok(len @ 1..) if self.with_prompt(|prompt| prompt.keys(&chunk[..len])) => {}
                Ok(len @ 1..) => self.typed.extend(&chunk[..len]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The user's terminal has hung up, and closing the master passes that on.
                _ => self.master = None,
            }
        }
        if let Some(master) = self.master.as_ref().filter(|_| !self.typed.is_empty()) {
            self.typed.drain(..rustix::io::write(master, &self.typed).unwrap_or(0));
        }
        false
    }

    /// Shows what the run has written so far. The limit is more than a terminal can hold, and is
    /// reached only if the run goes on writing.
    fn drain(&mut self) {
        _ = (0..256).all(|_| self.show(&mut [0; CHUNK]));
    }

    /// Returns whether there was anything to show.
    fn show(&mut self, chunk: &mut [u8]) -> bool {
        let Some(master) = &self.master else { return false };
        let shown = match rustix::io::read(master, &mut *chunk) {
            Err(Errno::AGAIN | Errno::INTR) => return false,
            // A terminal that is open only for reading shows no echo, and has not hung up.
            Ok(len @ 1..) => {
                self.prompt.iter_mut().for_each(|prompt| prompt.overhear(&chunk[..len]));
                matches!(write_all(self.user.screen, &chunk[..len]), Ok(()) | Err(Errno::BADF))
            }
            _ => false,
        };
        self.master.take_if(|_| !shown);
        shown
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
    }
}

/// Another program may have left the terminal non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}
