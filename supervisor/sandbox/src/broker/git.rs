//! The changes that git has to make to its protected files.
//!
//! Each is allowed only for content that has been vetted, and the broker writes that content to a
//! new inode itself: the agent may still have the old one open.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use agent_run_matcher::Ruling;
use agent_run_policy::git::{ControlFile, Vetting};
use agent_run_policy::{Access, Action};
use agent_run_recorder::Change;
use rustix::fs::{AtFlags, FileType, MemfdFlags, Mode, OFlags, SealFlags, Stat, fstat, openat};
use rustix::io::{Errno, Result};
use rustix::rand::{GetRandomFlags, getrandom};

use super::caller::Caller;
use super::lookup::{Found, Place, identity, is_program, kind};
use super::{Identity, Reply, from_io, lock};

const STAND_IN_FD: i32 = match i32::from_str_radix(env!("STAND_IN_FD"), 10) {
    Ok(fd) => fd,
    Err(_) => panic!("the build script sets STAND_IN_FD"),
};

const MAX_CONTENT: u64 = 1 << 20;
const MAX_REMEMBERED: usize = 64;

impl Caller<'_> {
    pub fn control_file(&self, path: &Path, ruling: Ruling) -> Option<ControlFile> {
        ControlFile::at(path).filter(|_| !ruling.allowed && self.policy.files.is_git_guard(ruling))
    }

    /// `.git` is protected as a file. As a directory it is only what its entries make it.
    pub fn permit_directory(&self, path: &Path) -> Result<()> {
        let ruling = self.ruling(path, Access::Write, false);
        match self.control_file(path, ruling) {
            Some(ControlFile::GitLink) => Ok(()),
            _ => self.enforce(path, Access::Write, false, ruling),
        }
    }

    /// `git init` flips this bit of its settings file, and stops tracking modes if it cannot.
    pub fn is_file_mode_probe(&self, found: &Found, mode: Mode) -> bool {
        let ruling = self.ruling(&found.path, Access::Write, false);
        self.control_file(&found.path, ruling) == Some(ControlFile::Settings)
            && Mode::from(found.stat.st_mode) ^ mode == Mode::XUSR
    }

    /// A repository that runs nothing can be deleted.
    pub fn permit_unlink(&self, place: &Place, stat: &Stat) -> Result<()> {
        let ruling = self.ruling(&place.path, Access::Write, is_program(stat));
        match self.control_file(&place.path, ruling).filter(|_| kind(stat) == FileType::RegularFile)
        {
            Some(control) => self.vet(place, control, None),
            None => self.enforce(&place.path, Access::Write, is_program(stat), ruling),
        }
    }

    /// Does a rename onto a control file, which is how git saves its settings. False if it is not one.
    pub fn replace_control_file(&self, from: &Place, moved: &Stat, to: &Place) -> Result<bool> {
        let ruling = self.ruling(&to.path, Access::Write, false);
        let Some(control) =
            self.control_file(&to.path, ruling).filter(|_| kind(moved) == FileType::RegularFile)
        else {
            return Ok(false);
        };
        self.permit(&from.path, Access::Write, is_program(moved))?;
        let content = read(from)?.ok_or(Errno::NOENT)?;
        self.vet(to, control, Some(&content))?;
        let mode = to.occupant().map_or(moved.st_mode, |replaced| replaced.st_mode);
        install(&to.directory, &to.name, Mode::from(mode), &mut content.as_slice())?;
        rustix::fs::unlinkat(&from.directory, &from.name, AtFlags::empty()).map(|()| true)
    }

    pub fn is_own_control_file(&self, found: &Found) -> bool {
        ControlFile::at(&found.path).is_some()
            && lock(&self.broker.control_files_made).contains(&made(&found.stat, &found.path))
    }

    /// Whether this is a `.git` or `commondir` file, which git writes in place and in one piece.
    pub fn is_pointer(&self, path: &Path, ruling: Ruling) -> bool {
        self.control_file(path, ruling).is_some_and(|control| control != ControlFile::Settings)
    }

    /// Answers with a stand-in that takes no data, as the one descriptor whose writes are trapped.
    pub fn open_control_file(&self, place: Place, flags: OFlags) -> Result<Reply> {
        if self.file(STAND_IN_FD).err() != Some(Errno::BADF) {
            return Err(Errno::MFILE);
        }
        let fd = rustix::fs::memfd_create(
            "git-control-file",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::WRITE | SealFlags::GROW | SealFlags::SEAL)?;
        let mut stand_ins = lock(&self.broker.stand_ins);
        if stand_ins.len() == MAX_REMEMBERED {
            stand_ins.remove(0);
        }
        stand_ins.push((identity(&fstat(&fd)?), place));
        Ok(Reply::File {
            fd,
            number: Some(STAND_IN_FD),
            close_on_exec: flags.contains(OFlags::CLOEXEC),
        })
    }

    pub fn write_control_file(&self, address: u64, len: u64) -> Result<Reply> {
        let stand_in = identity(&fstat(self.file(STAND_IN_FD)?)?);
        let open =
            lock(&self.broker.stand_ins).extract_if(.., |(known, _)| *known == stand_in).next();
        // Any other file that has come to this number was judged when it was opened.
        let Some((_, opened)) = open else { return Ok(Reply::Proceed) };
        let content = self.read_bytes(address, len.min(MAX_CONTENT) as usize)?;

        let _names = self.broker.names.write();
        // Its directory may have moved since, and a relative pointer means what it does from there.
        let path = self
            .broker
            .describe(opened.directory.try_clone().map_err(from_io)?, false)?
            .path
            .join(&opened.name);
        let place = Place { path, ..opened };
        self.vet(&place, ControlFile::at(&place.path).ok_or(Errno::ACCESS)?, Some(&content))?;
        let mode = Mode::from(0o666) - self.adopt_umask()?;
        let is_new = place.occupant().is_err();
        install(&place.directory, &place.name, mode, &mut content.as_slice())?;
        self.changed(if is_new { Change::Create } else { Change::Modify }, &place.path, None);
        let mut known = lock(&self.broker.control_files_made);
        if known.len() == MAX_REMEMBERED {
            known.remove(0);
        }
        known.extend(is_new.then_some(made(&place.occupant()?, &place.path)));
        Ok(Reply::Value(content.len() as i64))
    }

    fn vet(&self, place: &Place, kind: ControlFile, new: Option<&[u8]>) -> Result<()> {
        let (files, path) = (&self.policy.files, &place.path);
        let objection = match read(place) {
            Ok(old) => Vetting { files, kind, path }.objection(old.as_deref(), new),
            Err(errno) => Some(format!("it cannot be vetted: {errno}")),
        };
        let Some(objection) = objection else { return Ok(()) };
        let mut judgement = self.policy.explain(
            path,
            Access::Write,
            false,
            self.ruling(path, Access::Write, false),
        );
        judgement.reason = format!("{objection}: {}", judgement.reason);
        self.decide(Action::Write, path.as_os_str().as_bytes().into(), judgement)
    }
}

fn made(stat: &Stat, path: &Path) -> (Identity, PathBuf) {
    (identity(stat), path.into())
}

/// The content of the regular file at `place`, or `None` if nothing is there.
fn read(place: &Place) -> Result<Option<Vec<u8>>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match openat(&place.directory, &place.name, flags, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(None),
        other => File::from(other?),
    };
    let mut content = Vec::new();
    file.take(MAX_CONTENT).read_to_end(&mut content).map_err(from_io)?;
    if content.len() as u64 == MAX_CONTENT { Err(Errno::FBIG) } else { Ok(Some(content)) }
}

/// Puts a new file that holds `content` in the place of `name`, in one step.
pub fn install(
    directory: &OwnedFd,
    name: &OsStr,
    mode: Mode,
    content: &mut impl Read,
) -> Result<()> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let temporary = format!(".agent-run-{:016x}", u64::from_ne_bytes(random));
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(directory, &temporary, flags, Mode::from(0o600))?);
    let written = io::copy(content, &mut file)
        .map_err(from_io)
        .and_then(|_| rustix::fs::fchmod(file.as_fd(), mode));
    let placed =
        written.and_then(|()| rustix::fs::renameat(directory, &temporary, directory, name));
    placed.inspect_err(|_| _ = rustix::fs::unlinkat(directory, &temporary, AtFlags::empty()))
}
