//! A file's size, mode, owner, times and extended attributes.

use std::ffi::OsString;

use agent_run_policy::Access;
use agent_run_recorder::Change as Kind;
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid, XattrFlags,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::caller::Caller;
use super::lookup::{At, Found, Owner, is_program, through_proc};
use super::{DONE, Reply};

/// The kernel's limits.
const MAX_NAME: usize = 256;
const MAX_VALUE: u64 = 65_536;

pub enum Subject {
    /// With `AT_*` flags.
    Path(At, i32),
    Open(i32),
}

pub enum Change {
    Size(u64),
    Mode(Mode),
    Owner(u32, u32),
    Times(Timestamps),
    SetAttribute(OsString, Vec<u8>, XattrFlags),
    RemoveAttribute(OsString),
}

pub enum TimeUnit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

impl Change {
    pub fn times(caller: &Caller, address: u64, unit: TimeUnit) -> Result<Change> {
        let [access, access_part, change, change_part] = match unit {
            _ if address == 0 => [0, UTIME_NOW, 0, UTIME_NOW],
            TimeUnit::Seconds => {
                caller.read_words(address).map(|[access, change]| [access, 0, change, 0])?
            }
            TimeUnit::Nanoseconds => caller.read_words(address)?,
            TimeUnit::Microseconds => match caller.read_words(address)? {
                [access, a @ 0..1_000_000, change, b @ 0..1_000_000] => {
                    [access, a * 1000, change, b * 1000]
                }
                _ => return Err(Errno::INVAL),
            },
        };
        Ok(Change::Times(Timestamps {
            last_access: Timespec { tv_sec: access, tv_nsec: access_part },
            last_modification: Timespec { tv_sec: change, tv_nsec: change_part },
        }))
    }

    pub fn set_attribute(
        caller: &Caller,
        name: u64,
        value: u64,
        size: u64,
        flags: i32,
    ) -> Result<Change> {
        if size > MAX_VALUE {
            return Err(Errno::TOOBIG);
        }
        let (name, value) =
            (attribute_name(caller, name)?, caller.read_bytes(value, size as usize)?);
        Ok(Change::SetAttribute(name, value, XattrFlags::from_bits_retain(flags as u32)))
    }

    pub fn remove_attribute(caller: &Caller, name: u64) -> Result<Change> {
        attribute_name(caller, name).map(Change::RemoveAttribute)
    }
}

fn attribute_name(caller: &Caller, address: u64) -> Result<OsString> {
    caller.read_string(address, MAX_NAME, Errno::RANGE)
}

impl Caller<'_> {
    pub fn change(&self, subject: Subject, change: Change) -> Result<Reply> {
        let _names = self.broker.names.read();
        let found = match subject {
            Subject::Path(at, flags) => self.find_with(&at, flags)?,
            Subject::Open(fd) => {
                let file = self.file(fd)?;
                if rustix::fs::fcntl_getfl(&file)?.contains(OFlags::PATH) {
                    return Err(Errno::BADF);
                }
                self.broker.describe(file, true)?
            }
        };
        self.permit_change(&found, &change)?;

        let file = || through_proc(&found.fd);
        let kind = if matches!(change, Change::Size(_)) { Kind::Modify } else { Kind::Metadata };
        match change {
            Change::Size(_) if found.kind() == FileType::Directory => Err(Errno::ISDIR),
            Change::Size(_) if found.kind() != FileType::RegularFile => Err(Errno::INVAL),
            Change::Size(size) => {
                rustix::fs::ftruncate(self.broker.reopen(&found, OFlags::WRONLY)?, size)
            }
            Change::Mode(mode) => {
                let own = DecInt::from_fd(&found.fd);
                rustix::fs::chmodat(&self.broker.own_fds, own, mode, AtFlags::empty())
            }
            Change::Owner(user, group) => {
                let given = |id| Some(id).filter(|id| *id != u32::MAX);
                // An id that the run cannot even name is one that it has no right to give.
                let changed = rustix::fs::chownat(
                    &found.fd,
                    "",
                    given(user).map(Uid::from_raw),
                    given(group).map(Gid::from_raw),
                    AtFlags::EMPTY_PATH,
                );
                changed.map_err(|errno| if errno == Errno::INVAL { Errno::PERM } else { errno })
            }
            Change::Times(times) => {
                rustix::fs::utimensat(&found.fd, "", &times, AtFlags::EMPTY_PATH)
            }
            Change::SetAttribute(name, value, flags) => {
                rustix::fs::setxattr(file(), name, &value, flags)
            }
            Change::RemoveAttribute(name) => rustix::fs::removexattr(file(), name),
        }?;
        self.changed(kind, &found.path, None);
        Ok(DONE)
    }

    fn permit_change(&self, found: &Found, change: &Change) -> Result<()> {
        if !found.path.is_absolute() {
            return Ok(());
        }
        if self.owner(&found.path) == Some(Owner::Broker) {
            return Err(Errno::ACCESS);
        }
        self.refuse_foreign(found)?;
        match change {
            _ if found.kind() == FileType::Directory => self.permit_directory(&found.path),
            Change::Mode(mode) if self.is_file_mode_probe(found, *mode) => Ok(()),
            // `cp -a` and its like finish a copy this way.
            Change::Mode(_) | Change::Owner(..) | Change::Times(_)
                if self.is_own_control_file(found) =>
            {
                Ok(())
            }
            _ => self.permit(&found.path, Access::Write, is_program(&found.stat)),
        }
    }

    pub fn get_attribute(
        &self,
        at: &At,
        follow: bool,
        name: u64,
        buffer: u64,
        size: u64,
    ) -> Result<Reply> {
        let (found, name) = (self.find(at, follow)?, attribute_name(self, name)?);
        let mut value = vec![0; size.min(MAX_VALUE) as usize];
        let len = rustix::fs::getxattr(through_proc(&found.fd), &name, &mut value[..])?;
        // Labels and access lists are metadata, like the mode.
        if name.as_encoded_bytes().starts_with(b"user.") && found.kind() == FileType::RegularFile {
            self.permit(&found.path, Access::Read, is_program(&found.stat))?;
            self.before_reading(&found.path)?;
        }
        self.write(buffer, &value[..len]).map(|()| Reply::Value(len as i64))
    }
}
