//! The broker's threads.
//!
//! The kernel wakes every thread that waits for a call, so only one does. Another takes its place
//! when calls queue up, or when the one in hand may block.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::thread::{Builder, Scope};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::handles::Handles;
use super::{Broker, lock};
use crate::sys;

const STACK: usize = 256 << 10;

#[derive(Default)]
pub struct Pool {
    /// Threads that wait for a call, or have been told to.
    receiving: AtomicUsize,
    spare: Mutex<Spare>,
    called_up: Condvar,
}

#[derive(Default)]
struct Spare {
    resting: usize,
    summoned: usize,
}

/// What one thread has for itself.
pub struct Worker<'a> {
    /// Has another thread take the calls that follow, because this one may block.
    pub relieve: &'a dyn Fn(),
    pub pidfds: Handles,
    pub statuses: Handles,
}

impl<'a> Broker<'a> {
    /// Makes sure that some thread is there for the next call.
    pub fn start<'s>(&'s self, scope: &'s Scope<'s, '_>) -> io::Result<()> {
        if self.pool.receiving.compare_exchange(0, 1, SeqCst, SeqCst).is_err() {
            return Ok(());
        }
        let mut spare = lock(&self.pool.spare);
        if spare.resting > spare.summoned {
            spare.summoned += 1;
            self.pool.called_up.notify_one();
            return Ok(());
        }
        let spawned = Builder::new().stack_size(STACK).spawn_scoped(scope, || self.work(scope));
        spawned.map(drop).inspect_err(|_| _ = self.pool.receiving.fetch_sub(1, SeqCst))
    }

    fn work<'s>(&'s self, scope: &'s Scope<'s, '_>) {
        if sys::process::own_directory_and_umask().is_err() {
            sys::process::exit(1);
        }
        // With no thread to spare, the other calls wait their turn.
        let relieve = || _ = self.start(scope);
        let worker =
            Worker { relieve: &relieve, pidfds: Handles::default(), statuses: Handles::default() };
        let mut last_caller = 0;
        loop {
            let notification = match self.listener.receive() {
                Ok(notification) => notification,
                // The caller was interrupted or killed before we got to it.
                Err(Errno::NOENT | Errno::INTR) if !self.poll().contains(PollFlags::HUP) => {
                    continue;
                }
                Err(Errno::NOENT) => return,
                Err(_) => sys::process::exit(1),
            };
            self.pool.receiving.fetch_sub(1, SeqCst);
            if std::mem::replace(&mut last_caller, notification.pid) != notification.pid
                && self.poll().contains(PollFlags::IN)
            {
                relieve();
            }
            self.serve(&notification, &worker);

            if self.pool.receiving.compare_exchange(0, 1, SeqCst, SeqCst).is_err() {
                self.rest();
            }
        }
    }

    fn rest(&self) {
        let mut spare = lock(&self.pool.spare);
        spare.resting += 1;
        if let Ok(mut spare) = self.pool.called_up.wait_while(spare, |spare| spare.summoned == 0) {
            spare.summoned -= 1;
            spare.resting -= 1;
        }
    }

    fn poll(&self) -> PollFlags {
        let mut ready = [PollFd::new(&self.listener.0, PollFlags::IN)];
        _ = poll(&mut ready, Some(&Timespec::default()));
        ready[0].revents()
    }
}
