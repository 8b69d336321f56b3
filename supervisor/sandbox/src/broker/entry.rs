//! Making, removing, linking and renaming directory entries.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_policy::view::leads_to_cache;
use agent_run_policy::{Access, Action, Judgement};
use agent_run_recorder::Change;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags, Stat, readlinkat};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::caller::Caller;
use super::lookup::{At, Place, is_program, kind};
use super::{DONE, Reply};
use crate::mirror::Request;

impl Caller<'_> {
    /// Resolves a name to make. That it is taken is no secret, and is no denial: `mkdir -p` asks so
    /// about every ancestor.
    pub fn vacancy(&self, at: &At) -> Result<Place> {
        let place = self.place(at)?;
        match place.occupant() {
            Err(Errno::NOENT) if !place.is_special() => Ok(place),
            Ok(_) | Err(Errno::NOENT) => Err(Errno::EXIST),
            Err(errno) => Err(errno),
        }
    }

    /// Judges a name for anything but a directory or a new regular file, which alone can be mirrored.
    pub fn permit_special(&self, place: &Place, program: bool) -> Result<()> {
        self.permit(&place.path, Access::Write, program)?;
        if self.is_mirrored(place) { Err(Errno::PERM) } else { Ok(()) }
    }

    pub fn make_directory(&self, at: &At, mode: Mode) -> Result<Reply> {
        let _names = self.broker.names.read();
        let place = self.vacancy(at)?;
        self.permit_directory(&place.path)?;
        let umask = self.adopt_umask()?;
        if self.is_mirrored(&place) {
            let request = Request::Create {
                path: place.path.clone().into(),
                mode: (mode - umask).bits(),
                directory: true,
            };
            self.broker.ask_keeper(&request, None)?;
        } else {
            rustix::fs::mkdirat(&place.directory, &place.name, mode)?;
        }
        self.done(Change::Mkdir, &place, None)
    }

    pub fn make_node(&self, at: &At, mode: u32, device: u64) -> Result<Reply> {
        let _names = self.broker.names.read();
        let place = self.vacancy(at)?;
        self.permit_special(&place, false)?;
        self.adopt_umask()?;
        let kind = if mode & libc::S_IFMT == 0 {
            FileType::RegularFile
        } else {
            FileType::from_raw_mode(mode)
        };
        rustix::fs::mknodat(&place.directory, &place.name, kind, Mode::from(mode), device)?;
        self.done(Change::Create, &place, None)
    }

    pub fn make_symlink(&self, target: &Path, at: &At) -> Result<Reply> {
        let _names = self.broker.names.read();
        let place = self.vacancy(at)?;
        self.permit_special(&place, false)?;
        self.permit_symlink(&place.path, target)?;
        rustix::fs::symlinkat(target, &place.directory, &place.name)?;
        self.done(Change::Symlink, &place, Some(target))
    }

    fn permit_symlink(&self, path: &Path, target: &Path) -> Result<()> {
        if leads_to_cache(target.as_os_str().as_bytes()) {
            return self.decide(
                Action::Write,
                path.as_os_str().as_bytes().into(),
                Judgement::wall("no symlink may lead the host into a cache"),
            );
        }
        let conflict = self.policy.files.symlink_conflict(path, target);
        conflict.map_or(Ok(()), |ruling| self.enforce(path, Access::Write, false, ruling))
    }

    /// The same, for a symlink that exists and is to get the name `path`.
    fn permit_moved_symlink(&self, directory: impl AsFd, name: &OsStr, path: &Path) -> Result<()> {
        let target = readlinkat(directory, name, Vec::new())?;
        self.permit_symlink(path, Path::new(OsStr::from_bytes(target.as_bytes())))
    }

    pub fn remove(&self, at: &At, directory: bool) -> Result<Reply> {
        let _names = self.broker.names.read();
        let place = self.place(at)?;
        if !place.is_special() {
            let stat = place.occupant()?;
            match (directory, kind(&stat) == FileType::Directory) {
                (true, true) => self.permit_directory(&place.path)?,
                (false, false) => self.permit_unlink(&place, &stat)?,
                (true, false) => return Err(Errno::NOTDIR),
                (false, true) => return Err(Errno::ISDIR),
            }
            if self.is_mirrored(&place) {
                let request = Request::Remove { path: place.path.clone().into(), directory };
                self.broker.ask_keeper(&request, None)?;
                return self.done(Change::Delete, &place, None);
            }
        }
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        rustix::fs::unlinkat(&place.directory, &place.name, flags)?;
        self.done(Change::Delete, &place, None)
    }

    pub fn link(&self, from: &At, to: &At, flags: i32) -> Result<Reply> {
        let _names = self.broker.names.write();
        let follow =
            if flags & libc::AT_SYMLINK_FOLLOW == 0 { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
        let source = self.find_with(from, follow | (flags & libc::AT_EMPTY_PATH))?;
        let place = self.vacancy(to)?;
        if !source.path.is_absolute() {
            return Err(Errno::XDEV);
        }
        self.permit(&source.path, Access::Write, is_program(&source.stat))?;
        self.permit_special(&place, is_program(&source.stat))?;
        if source.kind() == FileType::Symlink {
            self.permit_moved_symlink(&source.fd, OsStr::new(""), &place.path)?;
        }
        self.before_renaming(&source.path, &place.path)?;
        let own = DecInt::from_fd(&source.fd);
        rustix::fs::linkat(
            &self.broker.own_fds,
            own,
            &place.directory,
            &place.name,
            AtFlags::SYMLINK_FOLLOW,
        )?;
        self.done(Change::Link, &place, Some(&source.path))
    }

    pub fn rename(&self, from: &At, to: &At, flags: RenameFlags) -> Result<Reply> {
        let _names = self.broker.names.write();
        let (from, to) = (self.place(from)?, self.place(to)?);
        if from.is_special() || to.is_special() {
            return Err(Errno::BUSY);
        }
        let (moved, replaced) = (from.occupant()?, to.occupant().ok());
        if flags.contains(RenameFlags::NOREPLACE) && replaced.is_some() {
            return Err(Errno::EXIST);
        }
        if kind(&moved) != FileType::Directory && from.name.as_bytes().ends_with(b"/") {
            return Err(Errno::NOTDIR);
        }
        let one_way = RenameFlags::NOREPLACE.contains(flags);
        if one_way && self.replace_control_file(&from, &moved, &to)? {
            return self.done(Change::Rename, &to, Some(&from.path));
        }
        self.permit_move(&from, &moved, &to)?;
        match replaced {
            Some(other) if flags.contains(RenameFlags::EXCHANGE) => {
                self.permit_move(&to, &other, &from)?
            }
            Some(other) if is_program(&other) => self.permit(&to.path, Access::Write, true)?,
            _ => {}
        }
        match (self.is_mirrored(&from), self.is_mirrored(&to)) {
            (false, false) => self.move_entry(&from, &to, flags),
            (true, true) => self.broker.ask_keeper(
                &Request::Rename {
                    from: from.path.clone().into(),
                    to: to.path.clone().into(),
                    flags: flags.bits(),
                },
                None,
            ),
            // The usual way to save a file, from a temporary sibling that the host never sees.
            (false, true) if kind(&moved) == FileType::RegularFile && one_way => {
                let content = rustix::fs::openat(
                    &from.directory,
                    &from.name,
                    OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                )?;
                self.broker.ask_keeper(
                    &Request::Replace { path: to.path.clone().into() },
                    Some(&content),
                )?;
                rustix::fs::unlinkat(&from.directory, &from.name, AtFlags::empty())
            }
            _ => Err(Errno::XDEV),
        }?;
        if flags.contains(RenameFlags::EXCHANGE) {
            self.changed(Change::Modify, &from.path, None);
            return self.done(Change::Modify, &to, None);
        }
        self.done(Change::Rename, &to, Some(&from.path))
    }

    fn done(&self, change: Change, place: &Place, from: Option<&Path>) -> Result<Reply> {
        self.changed(change, &place.path, from);
        Ok(DONE)
    }

    fn permit_move(&self, from: &Place, moved: &Stat, to: &Place) -> Result<()> {
        self.permit(&from.path, Access::Write, is_program(moved))?;
        self.permit(&to.path, Access::Write, is_program(moved))?;
        match kind(moved) {
            FileType::Symlink => self.permit_moved_symlink(&from.directory, &from.name, &to.path),
            // `mv` answers this error by moving each file itself, and each is then judged.
            FileType::Directory
                if self.policy.files.move_conflict(&from.path, &to.path).is_some() =>
            {
                Err(Errno::XDEV)
            }
            FileType::Directory => Ok(()),
            _ => self.before_renaming(&from.path, &to.path),
        }
    }
}
