//! Renaming in a reviewed workspace. A rootless overlay cannot move a directory that was there before
//! the run, and few programs but `mv` know what to do then. So the broker moves what is in it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use agent_run_recorder::Change;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, openat, renameat_with};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::lookup::{Place, kind};

/// Past this, the caller gets the kernel's answer.
const MAX_DEPTH: usize = 64;

impl Caller<'_> {
    /// The move has been judged, and so has all that is beneath a directory.
    pub fn move_entry(&self, from: &Place, to: &Place, flags: RenameFlags) -> Result<()> {
        self.move_within(MAX_DEPTH, from, to, flags)
    }

    fn move_within(
        &self,
        depth: usize,
        from: &Place,
        to: &Place,
        flags: RenameFlags,
    ) -> Result<()> {
        let is_overlaid =
            |it: &Place| self.broker.overlaid.is_some_and(|top| it.path.starts_with(top));
        let moved = match renameat_with(&from.directory, &from.name, &to.directory, &to.name, flags)
        {
            Err(Errno::XDEV)
                if is_overlaid(from)
                    && is_overlaid(to)
                    && RenameFlags::NOREPLACE.contains(flags) =>
            {
                from.occupant()?
            }
            outcome => return outcome,
        };
        if depth == 0 || kind(&moved) != FileType::Directory {
            return Err(Errno::XDEV);
        }
        if to.occupant().is_ok() {
            rustix::fs::unlinkat(&to.directory, &to.name, AtFlags::REMOVEDIR)?;
        }
        rustix::fs::mkdirat(&to.directory, &to.name, Mode::RWXU)?;
        let outcome = self.pour(depth - 1, from, to, Mode::from(moved.st_mode));
        if outcome.is_err() {
            _ = self.pour(depth - 1, to, from, Mode::from(moved.st_mode));
        }
        outcome
    }

    /// Empties one directory into another, which gets `mode`, and removes the first.
    fn pour(&self, depth: usize, from: &Place, to: &Place, mode: Mode) -> Result<()> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |it: &Place| openat(&it.directory, &it.name, flags, Mode::empty());
        let (source, target) = (open(from)?, open(to)?);
        rustix::fs::fchmod(&source, mode | Mode::RWXU)?;
        for entry in Dir::read_from(&source)?.collect::<Result<Vec<_>>>()? {
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let inside = |directory, it: &Place| {
                let directory = rustix::io::fcntl_dupfd_cloexec(directory, 0)?;
                Ok::<_, Errno>(Place { directory, name: name.into(), path: it.path.join(name) })
            };
            if name != "." && name != ".." {
                let (from, to) = (inside(&source, from)?, inside(&target, to)?);
                // A directory takes write to get another parent, which the caller has not asked for.
                let stat = from.occupant()?;
                let mode = Some(Mode::from(stat.st_mode))
                    .filter(|it| kind(&stat) == FileType::Directory && !it.contains(Mode::RWXU));
                let set = |it: &Place, mode| {
                    rustix::fs::chmodat(&it.directory, &it.name, mode, AtFlags::empty())
                };
                mode.map(|mode| set(&from, mode | Mode::RWXU)).transpose()?;
                let moved = self.move_within(depth, &from, &to, RenameFlags::NOREPLACE);
                mode.map(|mode| set(if moved.is_ok() { &to } else { &from }, mode)).transpose()?;
                moved?;
                self.changed(Change::Rename, &to.path, Some(&from.path));
            }
        }
        rustix::fs::fchmod(target, mode)?;
        rustix::fs::unlinkat(&from.directory, &from.name, AtFlags::REMOVEDIR)
    }
}
