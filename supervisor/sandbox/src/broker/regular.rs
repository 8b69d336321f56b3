//! The short way for the commonest call: an allowed open of a regular file, for reading.
//!
//! A file is otherwise resolved to a handle first, since to open a FIFO or a device has effects.
//! From Linux 7.2 an open can refuse those itself, so the name is judged and then opened.
//! This way never denies and never asks: whatever it is not sure of goes the long way.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use agent_run_policy::Level;
use rustix::fs::{CWD, OFlags};
use rustix::io::Errno;

use super::caller::Caller;
use super::lookup::{At, Miss};
use crate::sys::file::open_regular;

pub fn is_supported() -> bool {
    // An older kernel calls the flag invalid before it looks at the path.
    open_regular(CWD, Path::new(""), OFlags::empty()).err() == Some(Errno::NOENT)
}

impl Caller<'_> {
    /// `flags` neither write nor create.
    pub fn open_regular(&self, at: &At, flags: OFlags) -> Option<Result<OwnedFd, Miss>> {
        let is_direct = at.path.components().all(|it| it != Component::ParentDir);
        if !self.broker.opens_regular
            || self.policy.level == Level::All
            || !is_direct
            || at.path.is_empty()
        {
            return None;
        }
        let held = at.path.is_relative().then(|| self.directory(at.directory)).transpose().ok()?;
        // The directory must keep its name until the file is open.
        let _names = held.as_ref().map(|_| self.broker.names.read());
        let start = held.as_ref().map(|it| self.broker.name_of(it.as_fd())).transpose().ok()?;
        // This is the path's resolution if it has no symlink, and the open fails if it has.
        let mut path = start.unwrap_or_default();
        path.extend(at.path.components().filter(|it| *it != Component::CurDir));
        // In /proc, the broker is not the caller.
        if !path.is_absolute()
            || path.starts_with("/proc")
            || !self.policy.files.reads_freely(&path)
        {
            return None;
        }
        match open_regular(held.as_ref().map_or(CWD, AsFd::as_fd), &at.path, flags) {
            Ok(fd) => Some(Ok(fd)),
            Err(Errno::NOENT) => Some(Err(Miss::Absent(path))),
            Err(_) => None,
        }
    }
}
