//! Blocking on the caller's behalf.
//!
//! Once the broker has a call, only a fatal signal wakes the caller. Where the real call would be
//! interruptible, such as the open of a FIFO, the broker watches for the others.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use rustix::io::{Errno, Result};

use super::caller::{Caller, Status};
use super::{Broker, from_io};
use crate::sys;

const WAKE: Signal = Signal::SIGURG;
const WATCH_EVERY: Duration = Duration::from_millis(20);

/// The kernel's `ERESTARTSYS`, which it turns into a restart or `EINTR` as the handler asks.
const RESTART: i32 = 512;

pub fn prepare() -> Result<()> {
    sys::process::interrupt_on(WAKE)
}

impl Caller<'_> {
    /// Runs `call` until it ends, or the caller dies or has a signal to handle.
    pub fn interruptibly<T>(&self, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        (self.worker.relieve)();
        let (broker, id, thread, blocked) = (self.broker, self.id, self.thread, pthread_self());
        let given_up = &AtomicBool::new(false);
        let (finished, watched) = channel::<()>();
        let watch = move || {
            while watched.recv_timeout(WATCH_EVERY) == Err(RecvTimeoutError::Timeout) {
                if !broker.listener.is_waiting(id) || has_signal(broker, thread) == Ok(true) {
                    given_up.store(true, SeqCst);
                    _ = pthread_kill(blocked, WAKE);
                }
            }
        };
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, watch).map_err(from_io)?;
            _ = SigSet::from(WAKE).thread_unblock();
            let result = loop {
                match call() {
                    Err(Errno::INTR) if given_up.load(SeqCst) => {
                        break Err(Errno::from_raw_os_error(RESTART));
                    }
                    Err(Errno::INTR) => {}
                    other => break other,
                }
            };
            _ = SigSet::from(WAKE).thread_block();
            drop(finished);
            result
        })
    }
}

/// Whether a signal is sure to be delivered to `thread` when its call returns.
fn has_signal(broker: &Broker, thread: Pid) -> Result<bool> {
    let status = Status::of(broker, thread)?;
    // A signal to the process goes to its first thread, unless that one blocks it.
    let is_first = status.number("Tgid", 10)? == thread.as_raw() as u64;
    let shared = if is_first { status.number("ShdPnd", 16)? } else { 0 };
    Ok((status.number("SigPnd", 16)? | shared) & !status.number("SigBlk", 16)? != 0)
}
