//! Resolving the caller's paths as the kernel would have for the caller.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use agent_run_matcher::event::DELETED;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Stat, StatxFlags, fstat, openat, openat2,
    readlinkat, statat, statx,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::caller::Caller;
use super::{Broker, Identity};
use crate::walls::identity::without_ptrace;

/// The kernel's limit.
pub const MAX_LINKS: usize = 40;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A path as the caller gave it.
#[derive(Clone)]
pub struct At {
    /// One of the caller's descriptors, or `AT_FDCWD`.
    pub directory: i32,
    pub path: PathBuf,
}

impl At {
    pub fn cwd(path: impl Into<PathBuf>) -> At {
        At { directory: libc::AT_FDCWD, path: path.into() }
    }
}

/// A file that exists. Whatever happens to its name, `fd` is the file that `path` was read from.
pub struct Found {
    pub fd: OwnedFd,
    pub stat: Stat,
    /// Resolved. Not absolute for a pipe or socket.
    pub path: PathBuf,
    /// Whether it was reached through a descriptor, and so may be outside the run's mounts.
    pub by_descriptor: bool,
}

impl Found {
    pub fn kind(&self) -> FileType {
        kind(&self.stat)
    }
}

/// A name in a directory, which may or may not be taken.
pub struct Place {
    pub directory: OwnedFd,
    /// With its trailing slash, if it had one, for the kernel to make sense of.
    pub name: OsString,
    pub path: PathBuf,
}

impl Place {
    pub fn occupant(&self) -> Result<Stat> {
        statat(&self.directory, trim_slashes(&self.name), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// `.`, `..` and `/`, which nothing can make, remove or rename.
    pub fn is_special(&self) -> bool {
        matches!(trim_slashes(&self.name).as_bytes(), b"." | b".." | b"")
    }
}

pub enum Miss {
    /// Nothing is there. This is the path that was looked for.
    Absent(PathBuf),
    Failed(Errno),
}

impl From<Errno> for Miss {
    fn from(errno: Errno) -> Miss {
        Miss::Failed(errno)
    }
}

impl From<Miss> for Errno {
    fn from(miss: Miss) -> Errno {
        match miss {
            Miss::Absent(_) => Errno::NOENT,
            Miss::Failed(errno) => errno,
        }
    }
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn identity(stat: &Stat) -> Identity {
    (stat.st_dev, stat.st_ino)
}

pub fn is_program(stat: &Stat) -> bool {
    kind(stat) == FileType::RegularFile && stat.st_mode & 0o111 != 0
}

/// A path that leads to the very file that `fd` is open on, for calls that take no descriptor.
pub fn through_proc(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

fn trim_slashes(name: &OsStr) -> &OsStr {
    let bytes = name.as_bytes();
    OsStr::from_bytes(
        &bytes[..bytes.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1)],
    )
}

/// Whose directory in `/proc` a path is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Caller,
    Broker,
    Other,
}

impl Caller<'_> {
    pub fn find(&self, at: &At, follow: bool) -> std::result::Result<Found, Miss> {
        let bytes = at.path.as_os_str().as_bytes();
        if bytes.is_empty() {
            return Err(Errno::NOENT.into());
        }
        let held = at.path.is_relative().then(|| self.directory(at.directory)).transpose()?;
        let base = held.as_ref().map_or(CWD, AsFd::as_fd);
        let flags = if follow { HANDLE } else { HANDLE | OFlags::NOFOLLOW };
        let open = |resolve| openat2(base, &at.path, flags, Mode::empty(), resolve);

        match open(ResolveFlags::NO_SYMLINKS) {
            // With no symlink and nothing to normalise, the path is its own resolution.
            Ok(fd) if held.is_none() && is_plain(bytes) => {
                return Ok(Found {
                    stat: fstat(&fd)?,
                    fd,
                    path: at.path.clone(),
                    by_descriptor: false,
                });
            }
            Ok(fd) => return Ok(self.broker.describe(fd, false)?),
            Err(Errno::NOENT) => {
                let start = held.and_then(|it| self.broker.name_of(it.as_fd()).ok());
                return Err(Miss::Absent(start.unwrap_or_default().join(&at.path)));
            }
            Err(Errno::LOOP | Errno::ACCESS) => {}
            Err(errno) => return Err(errno.into()),
        }
        // The kernel can follow ordinary symlinks for us, but in /proc it would take us for the caller.
        if let Ok(fd) = open(ResolveFlags::NO_MAGICLINKS) {
            let found = self.broker.describe(fd, false)?;
            if !found.path.starts_with("/proc") {
                return Ok(found);
            }
        }
        self.walk(held, &at.path, follow)
    }

    /// Like [`Caller::find`], with the `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH` of `flags`.
    pub fn find_with(&self, at: &At, flags: i32) -> std::result::Result<Found, Miss> {
        if flags & libc::AT_EMPTY_PATH != 0 && at.path.is_empty() {
            return Ok(self.broker.describe(self.directory(at.directory)?, true)?);
        }
        self.find(at, flags & libc::AT_SYMLINK_NOFOLLOW == 0)
    }

    /// Resolves all but the last component.
    pub fn place(&self, at: &At) -> std::result::Result<Place, Miss> {
        let bytes = at.path.as_os_str().as_bytes();
        let trimmed = trim_slashes(at.path.as_os_str()).as_bytes();
        let (parent, name) = match trimmed.iter().rposition(|byte| *byte == b'/') {
            _ if bytes.is_empty() => return Err(Errno::NOENT.into()),
            _ if trimmed.is_empty() => (bytes, bytes),
            // With no slash at its end, the parent's path may be its own resolution.
            Some(slash) => (&bytes[..slash.max(1)], &bytes[slash + 1..]),
            None => (&b""[..], bytes),
        };
        let name = OsStr::from_bytes(name);
        let parent = At { directory: at.directory, path: OsStr::from_bytes(parent).into() };
        let found = match self.find_with(&parent, libc::AT_EMPTY_PATH) {
            Err(Miss::Absent(parent)) => return Err(Miss::Absent(parent.join(name))),
            other => other?,
        };
        if found.kind() != FileType::Directory {
            return Err(Errno::NOTDIR.into());
        }
        Ok(Place {
            directory: found.fd,
            name: name.into(),
            path: found.path.join(trim_slashes(name)),
        })
    }

    /// One component at a time, so that `/proc/self` can mean the caller.
    fn walk(
        &self,
        start: Option<OwnedFd>,
        path: &Path,
        follow: bool,
    ) -> std::result::Result<Found, Miss> {
        let root = || rustix::fs::open("/", HANDLE, Mode::empty());
        let mut here = start.map_or_else(root, Ok)?;
        let (mut pending, mut links, mut by_descriptor) = (components(path.as_os_str()), 0, false);
        while let Some(name) = pending.pop() {
            let next = match openat(&here, &name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
                Err(Errno::NOENT) => {
                    let known = self.broker.name_of(here.as_fd()).unwrap_or_default().join(name);
                    return Err(Miss::Absent(
                        pending.iter().rev().fold(known, |path, name| path.join(name)),
                    ));
                }
                Err(Errno::ACCESS) => {
                    (here, by_descriptor) = (self.own_descriptor(&here, &name)?, true);
                    continue;
                }
                other => other?,
            };
            if kind(&fstat(&next)?) != FileType::Symlink || (pending.is_empty() && !follow) {
                here = next;
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            let link = self.broker.name_of(next.as_fd())?;
            let jump = || openat(&here, &name, HANDLE, Mode::empty());
            let target = match self.owner(&link) {
                Some(owner) => {
                    let file = match owner {
                        Owner::Caller => jump(),
                        Owner::Other => without_ptrace(jump),
                        Owner::Broker => Err(Errno::ACCESS),
                    };
                    (here, by_descriptor) = (file?, true);
                    continue;
                }
                None if link == Path::new("/proc/self") => self.process()?.to_string().into(),
                None if link == Path::new("/proc/thread-self") => {
                    format!("{}/task/{}", self.process()?, self.thread).into()
                }
                None => OsString::from_vec(readlinkat(&next, "", Vec::new())?.into_bytes()),
            };
            if target.as_bytes().starts_with(b"/") {
                here = root()?;
            }
            pending.extend(components(&target));
        }
        Ok(self.broker.describe(here, by_descriptor)?)
    }

    /// A process may look into its own `fd` directory even when it is not dumpable and others may not.
    fn own_descriptor(&self, directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
        let path = self.broker.name_of(directory.as_fd())?;
        match name.to_str().and_then(|name| name.parse().ok()) {
            Some(fd) if path.ends_with("fd") && self.owner(&path) == Some(Owner::Caller) => {
                self.file(fd).map_err(|_| Errno::NOENT)
            }
            _ => Err(Errno::ACCESS),
        }
    }

    pub fn owner(&self, path: &Path) -> Option<Owner> {
        let within = path.strip_prefix("/proc").ok()?;
        let number = |at| within.iter().nth(at)?.to_str()?.parse::<i32>().ok();
        // In `/proc/A/task/B` it is B that counts, and A may be gone by now.
        let thread = number(2).filter(|_| within.iter().nth(1).is_some_and(|it| it == "task"));
        number(0).map(|process| self.owner_of(thread.unwrap_or(process)))
    }

    pub fn owner_of(&self, pid: i32) -> Owner {
        let is_thread_of =
            |process| statat(&self.broker.proc, format!("{process}/task/{pid}"), AtFlags::empty());
        // Anything but a clear "no" counts as the broker's own, which is the most guarded.
        match is_thread_of(1) {
            Err(Errno::NOENT) if is_thread_of(self.thread.as_raw()).is_ok() => Owner::Caller,
            Err(Errno::NOENT) => Owner::Other,
            _ => Owner::Broker,
        }
    }
}

impl Broker<'_> {
    /// The kernel's name for what `fd` refers to. A path too long to tell cannot be judged.
    pub(super) fn name_of(&self, fd: BorrowedFd) -> Result<PathBuf> {
        let name = readlinkat(&self.own_fds, DecInt::from_fd(fd), Vec::new())?;
        Ok(OsString::from_vec(name.into_bytes()).into())
    }

    pub(super) fn describe(&self, fd: OwnedFd, by_descriptor: bool) -> Result<Found> {
        let path = self.name_of(fd.as_fd())?;
        let mut found = Found { stat: fstat(&fd)?, fd, path, by_descriptor };
        // An unlinked file is judged by the name that it had, unless that is really its name.
        if let Some(name) = found.path.as_os_str().as_bytes().strip_suffix(DELETED)
            && !is_at_its_path(&found)
        {
            found.path = OsStr::from_bytes(name).into();
        }
        Ok(found)
    }

    pub(super) fn executable(&self, pid: nix::unistd::Pid) -> Result<Found> {
        self.describe(openat(&self.proc, format!("{pid}/exe"), HANDLE, Mode::empty())?, true)
    }

    /// Opens a found file for use.
    pub(super) fn reopen(&self, found: &Found, flags: OFlags) -> Result<OwnedFd> {
        let flags =
            flags.difference(OFlags::CREATE | OFlags::NOFOLLOW) | OFlags::CLOEXEC | OFlags::NOCTTY;
        openat(&self.own_fds, DecInt::from_fd(&found.fd), flags, Mode::empty())
    }
}

/// Whether the file is on none of the run's mounts, so that its path means something else in the run.
pub fn is_foreign(found: &Found) -> bool {
    if !found.by_descriptor || found.stat.st_nlink == 0 || is_at_its_path(found) {
        return false;
    }
    // It may only have lost the name that it was opened by.
    let mount = |base, path: &Path| {
        statx(base, path, AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok().map(|it| it.stx_mnt_id)
    };
    mount(found.fd.as_fd(), Path::new(""))
        != found.path.ancestors().skip(1).find_map(|directory| mount(CWD, directory))
}

fn is_at_its_path(found: &Found) -> bool {
    statat(CWD, &found.path, AtFlags::SYMLINK_NOFOLLOW)
        .is_ok_and(|stat| identity(&stat) == identity(&found.stat))
}

/// Whether an absolute path has no empty, `.` or `..` component.
fn is_plain(path: &[u8]) -> bool {
    path[1..].split(|byte| *byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."))
}

/// Last first. A trailing slash becomes `.`, which also demands a directory.
fn components(path: &OsStr) -> Vec<OsString> {
    let names = path.as_bytes().rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty());
    let dot = path.as_bytes().ends_with(b"/").then_some(&b"."[..]);
    dot.into_iter().chain(names).map(|name| OsStr::from_bytes(name).into()).collect()
}
