//! Descriptors on recent callers, kept from one call to the next.
//!
//! A pidfd or a file in `/proc` stays with its thread, and fails with `ESRCH` once that is gone. So
//! one that works is on the caller, whatever has become of thread ids meanwhile.

use std::cell::RefCell;
use std::os::fd::OwnedFd;

use nix::unistd::Pid;
use rustix::io::{Errno, Result};

use super::caller::Caller;

const KEPT: usize = 16;

#[derive(Default)]
pub struct Handles(RefCell<[Option<(Pid, OwnedFd)>; KEPT]>);

impl Handles {
    /// Runs `work` on the caller's handle. The outer error is that there is none to be had.
    pub fn with<T>(
        &self,
        caller: &Caller,
        open: impl FnOnce() -> Result<OwnedFd>,
        work: impl Fn(&OwnedFd) -> Result<T>,
    ) -> Result<Result<T>> {
        let slot = &mut self.0.borrow_mut()[caller.thread.as_raw() as usize % KEPT];
        if let Some((_, handle)) = slot.as_ref().filter(|(thread, _)| *thread == caller.thread) {
            match work(handle) {
                Err(Errno::SRCH) => {}
                done => return Ok(done),
            }
        }
        let handle = open()?;
        caller.still_waits()?;
        Ok(work(&slot.insert((caller.thread, handle)).1))
    }
}
