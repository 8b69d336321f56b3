//! `open`, in all its forms.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use agent_run_policy::{Access, Action, Judgement};
use agent_run_recorder::Change;
use rustix::fs::{FileType, Mode, OFlags, fcntl_getfl, fstat, openat, readlinkat};
use rustix::io::{Errno, Result};
use rustix::stdio;

use super::Reply;
use super::caller::Caller;
use super::lookup::{
    At, Found, MAX_LINKS, Miss, Owner, Place, identity, is_foreign, is_program, kind,
};
use crate::mirror::Request;
use crate::walls::identity::without_ptrace;

/// What `ps` reads, and all that a run may read about its broker.
const PUBLIC: [&str; 6] = ["stat", "statm", "status", "cmdline", "comm", "cgroup"];

const TTY: u64 = 5 << 8;
const PTS_MAJOR: u32 = 136;

/// What a lookup for writing came to.
enum Target {
    Existing(Found),
    Opened(Reply),
}

impl Caller<'_> {
    pub fn open(&self, at: At, flags: OFlags, mode: Mode) -> Result<Reply> {
        let follow = !flags.contains(OFlags::NOFOLLOW);
        if flags.contains(OFlags::TMPFILE) {
            return self.open_unnamed(&at, flags, mode);
        }
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
            return Err(Errno::INVAL);
        }
        if !flags.intersects(OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC) {
            let missed = |miss| self.missed(Action::Read, miss);
            if let Some(opened) = self.open_regular(&at, flags) {
                return Ok(hand_over(opened.map_err(missed)?, flags));
            }
            let found = self.find(&at, follow).map_err(missed)?;
            return self
                .open_existing(&found, flags)
                .inspect(|_| self.was_read(&found.path, &at.path));
        }
        let names = self.broker.names.read();
        match self.find_or_create(at, flags, mode)? {
            Target::Opened(reply) => Ok(reply),
            Target::Existing(found) => {
                // A FIFO can keep us for ever.
                let _names = (found.kind() != FileType::Fifo).then_some(names);
                self.open_existing(&found, flags)
            }
        }
    }

    fn find_or_create(&self, mut at: At, flags: OFlags, mode: Mode) -> Result<Target> {
        let (create, exclusive) =
            (flags.contains(OFlags::CREATE), flags.contains(OFlags::CREATE | OFlags::EXCL));
        let missed = |miss| self.missed(Action::Write, miss);
        if create && at.path.as_os_str().as_bytes().ends_with(b"/") {
            return Err(self.place(&at).map_or_else(missed, |_| Errno::ISDIR));
        }
        // Each turn follows a dangling symlink, or has lost a race to make the file.
        for _ in 0..=MAX_LINKS {
            if !exclusive {
                match self.find(&at, !flags.contains(OFlags::NOFOLLOW)) {
                    Err(Miss::Absent(_)) if create => {}
                    found => return found.map(Target::Existing).map_err(missed),
                }
            }
            let place = self.place(&at).map_err(missed)?;
            match place.occupant() {
                Ok(_) if exclusive => return Err(Errno::EXIST),
                Ok(stat) if kind(&stat) == FileType::Symlink => {
                    if let Ok(target) = readlinkat(&place.directory, &place.name, Vec::new()) {
                        at = At::cwd(
                            place.path.with_file_name(OsStr::from_bytes(target.as_bytes())),
                        );
                    }
                }
                Ok(_) => {}
                Err(Errno::NOENT) => match self.create(place, flags, mode) {
                    Err(Errno::EXIST) if !exclusive => {}
                    created => return created.map(Target::Opened),
                },
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::LOOP)
    }

    fn create(&self, place: Place, flags: OFlags, mode: Mode) -> Result<Reply> {
        let program = mode.bits() & 0o111 != 0;
        let ruling = self.ruling(&place.path, Access::Write, program);
        if self.control_file(&place.path, ruling).is_some() {
            return self.open_control_file(place, flags);
        }
        self.enforce(&place.path, Access::Write, program, ruling)?;
        let umask = self.adopt_umask()?;
        let safe = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let fd = if self.is_mirrored(&place) {
            // The owner's own bits are needed to open what the keeper has made.
            let request = Request::Create {
                path: place.path.clone().into(),
                mode: (mode - umask).bits() | 0o600,
                directory: false,
            };
            self.broker.ask_keeper(&request, None)?;
            let fd = openat(
                &place.directory,
                &place.name,
                safe - OFlags::CREATE - OFlags::EXCL,
                Mode::empty(),
            )?;
            rustix::fs::fchmod(&fd, mode - umask).map(|()| fd)
        } else {
            openat(&place.directory, &place.name, safe | OFlags::EXCL, mode)
        };
        fd.map(|fd| hand_over(fd, flags))
            .inspect(|_| self.changed(Change::Create, &place.path, None))
    }

    fn open_unnamed(&self, at: &At, flags: OFlags, mode: Mode) -> Result<Reply> {
        let directory = self
            .find(at, !flags.contains(OFlags::NOFOLLOW))
            .map_err(|miss| self.missed(Action::Write, miss))?;
        // The kernel calls such a file `#` and a number. To give it a real name is judged as a link.
        self.permit(&directory.path.join("#0"), Access::Write, false)?;
        self.adopt_umask()?;
        Ok(hand_over(openat(&directory.fd, ".", flags | OFlags::CLOEXEC, mode)?, flags))
    }

    fn open_existing(&self, found: &Found, flags: OFlags) -> Result<Reply> {
        let writes = flags.intersects(OFlags::ACCMODE | OFlags::TRUNC);
        match found.kind() {
            FileType::Symlink => return Err(Errno::LOOP),
            FileType::Directory if writes || flags.contains(OFlags::CREATE) => {
                return Err(Errno::ISDIR);
            }
            FileType::Directory => {}
            _ if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR),
            _ if !found.path.is_absolute()
                || (writes && found.by_descriptor && is_output(found, flags)) => {}
            _ if writes => {
                let ruling = self.ruling(&found.path, Access::Write, is_program(&found.stat));
                if flags.contains(OFlags::TRUNC) && self.is_pointer(&found.path, ruling) {
                    return self.open_control_file(self.place(&At::cwd(&found.path))?, flags);
                }
                self.refuse_foreign(found)?;
                self.enforce(&found.path, Access::Write, is_program(&found.stat), ruling)?;
            }
            _ => self.permit(&found.path, Access::Read, is_program(&found.stat))?,
        }

        if found.kind() != FileType::Directory && flags & OFlags::ACCMODE != OFlags::WRONLY {
            self.before_reading(&found.path)?;
        }

        let reopen = || self.broker.reopen(found, flags);
        let fd = match (found.kind(), self.owner(&found.path)) {
            (_, Some(Owner::Broker))
                if writes || !PUBLIC.iter().any(|name| found.path.ends_with(name)) =>
            {
                Err(Errno::ACCESS)
            }
            (_, Some(Owner::Other)) => {
                // A process that has just loaded a denied program must be dead before its memory can be opened.
                let _verified =
                    found.path.ends_with("mem").then(|| self.broker.reaper.await_tracers());
                without_ptrace(reopen)
            }
            (FileType::Fifo, _) if !flags.contains(OFlags::NONBLOCK) => self.interruptibly(reopen),
            (FileType::CharacterDevice, _) if is_terminal(found) => {
                // Whatever the path has become, the command's Landlock layer lets it write to
                // nothing but a terminal. Access mode 3 asks for no rights, and must not pass.
                if [OFlags::WRONLY, OFlags::RDWR].contains(&(flags & OFlags::ACCMODE)) {
                    return Ok(Reply::Proceed);
                }
                if found.stat.st_rdev == TTY { self.open_own_terminal(flags) } else { reopen() }
            }
            _ => reopen(),
        }?;
        if writes && found.kind() == FileType::RegularFile && !is_foreign(found) {
            self.changed(Change::Modify, &found.path, None);
        }
        Ok(hand_over(fd, flags))
    }

    /// A file from outside the run's mounts has a path that means something else inside them.
    pub fn refuse_foreign(&self, found: &Found) -> Result<()> {
        if !is_foreign(found) {
            return Ok(());
        }
        self.decide(
            Action::Write,
            found.path.as_os_str().as_bytes().into(),
            Judgement::wall("the file is outside the run"),
        )
    }

    /// `/dev/tty` is a different terminal for each session.
    fn open_own_terminal(&self, flags: OFlags) -> Result<OwnedFd> {
        let stat = self.broker.read_proc(self.thread, "stat")?;
        let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
        let device = String::from_utf8_lossy(after_name)
            .split_whitespace()
            .nth(4)
            .and_then(|it| it.parse::<u32>().ok());
        let device = u64::from(device.filter(|device| *device != 0).ok_or(Errno::NXIO)?);
        let terminal = self.find(
            &At::cwd(Path::new("/dev/pts").join(rustix::fs::minor(device).to_string())),
            false,
        )?;
        self.broker.reopen(&terminal, flags)
    }

    pub fn is_mirrored(&self, place: &Place) -> bool {
        self.policy.view.mirrored(&place.path).is_some()
    }
}

fn hand_over(fd: OwnedFd, flags: OFlags) -> Reply {
    Reply::File { fd, number: None, close_on_exec: flags.contains(OFlags::CLOEXEC) }
}

fn is_terminal(found: &Found) -> bool {
    found.stat.st_rdev == TTY || rustix::fs::major(found.stat.st_rdev) == PTS_MAJOR
}

/// Whether this is a write to the file that the user sent the run's output to.
fn is_output(found: &Found, flags: OFlags) -> bool {
    let same = |stream| fstat(stream).is_ok_and(|stat| identity(&stat) == identity(&found.stat));
    let writable =
        |stream| fcntl_getfl(stream).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE));
    flags & OFlags::ACCMODE == OFlags::WRONLY
        && [stdio::stdout(), stdio::stderr()].into_iter().any(|it| same(it) && writable(it))
}
