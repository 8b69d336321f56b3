//! The short way for the commonest call: an allowed open of a regular file, for reading.
//!
//! A file is otherwise resolved to a handle first, since to open a FIFO or a device has effects.
//! From Linux 7.2 an open can refuse those itself. This way never denies and never asks: whatever it
//! is not sure of goes the long way.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_matcher::event::DELETED;
use agent_run_policy::Level;
use rustix::fs::{CWD, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::caller::Caller;
use super::lookup::{At, Miss, is_plain};
use crate::sys::file::open_regular;

pub fn is_supported() -> bool {
    // An older kernel calls the flag invalid before it looks at the path.
    open_regular(CWD, Path::new(""), OFlags::CLOEXEC, ResolveFlags::empty()).err()
        == Some(Errno::NOENT)
}

impl Caller<'_> {
    /// `flags` neither write nor create.
    pub fn open_regular(&self, at: &At, flags: OFlags) -> Option<Result<OwnedFd, Miss>> {
        let bytes = at.path.as_os_str().as_bytes();
        let is_special = bytes.starts_with(b"/proc/") || bytes.starts_with(b"/dev/");
        if !self.broker.opens_regular
            || self.policy.level == Level::All
            || is_special
            || bytes.is_empty()
        {
            return None;
        }
        // With no symlink and nothing to normalise, a path is its own resolution.
        let is_resolved = at.path.is_absolute() && is_plain(bytes);
        if is_resolved && !self.reads_freely(&at.path) {
            return None;
        }
        let held = at.path.is_relative().then(|| self.directory(at.directory)).transpose().ok()?;
        let base = held.as_ref().map_or(CWD, AsFd::as_fd);
        let open = |resolve| open_regular(base, &at.path, flags | OFlags::CLOEXEC, resolve);
        let fd = match open(ResolveFlags::NO_SYMLINKS) {
            Ok(fd) if is_resolved => return Some(Ok(fd)),
            Err(Errno::NOENT) => return Some(Err(self.broker.absent(base, &at.path))),
            Err(Errno::LOOP) => open(ResolveFlags::NO_MAGICLINKS),
            opened => opened,
        };
        let fd = fd.ok()?;
        self.reads_freely(&self.broker.name_of(fd.as_fd()).ok()?).then_some(Ok(fd))
    }

    fn reads_freely(&self, path: &Path) -> bool {
        let bytes = path.as_os_str().as_bytes();
        // In /proc, the broker is not the caller.
        !bytes.starts_with(b"/proc/")
            && !bytes.ends_with(DELETED)
            && self.policy.files.reads_freely(path)
    }
}
