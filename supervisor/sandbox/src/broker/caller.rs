//! The thread that made a trapped call: its memory, descriptors and state.

use std::ffi::OsString;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use agent_run_policy::Policy;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::pool::Worker;
use super::question::Asking;
use super::{Broker, from_io};
use crate::sys::seccomp::Notification;

pub const PAGE: usize = 4096;
pub const PATH_MAX: usize = 4096;

pub struct Caller<'c> {
    pub broker: &'c Broker<'c>,
    pub policy: &'c Policy,
    pub asking: &'c Asking,
    pub id: u64,
    pub thread: Pid,
    pub number: i64,
    pub args: [u64; 6],
    pub worker: &'c Worker<'c>,
}

/// The text of `/proc/<thread>/status`.
pub struct Status(String);

impl Status {
    pub fn of(broker: &Broker, thread: Pid) -> Result<Status> {
        broker.read_proc(thread, "status").map(|bytes| Status(String::from_utf8_lossy_owned(bytes)))
    }

    pub fn text(&self, field: &str) -> Option<&str> {
        self.0.split('\n').find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t"))
    }

    pub fn number(&self, field: &str, radix: u32) -> Result<u64> {
        self.text(field).and_then(|value| u64::from_str_radix(value, radix).ok()).ok_or(Errno::SRCH)
    }
}

impl<'c> Caller<'c> {
    pub fn new(
        broker: &'c Broker<'c>,
        policy: &'c Policy,
        notification: &Notification,
        worker: &'c Worker<'c>,
        asking: &'c Asking,
    ) -> Caller<'c> {
        let Notification { id, pid, data, .. } = *notification;
        Caller {
            broker,
            policy,
            asking,
            id,
            thread: Pid::from_raw(pid as i32),
            number: data.nr.into(),
            args: data.args,
            worker,
        }
    }

    /// Fails once the caller has died, after which its thread id may be another's.
    pub fn still_waits(&self) -> Result<()> {
        self.broker.listener.is_waiting(self.id).ok_or(Errno::SRCH)
    }

    pub fn read_into(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let len = buffer.len();
        let remote = [RemoteIoVec { base: address as usize, len }];
        match process_vm_readv(self.thread, &mut [IoSliceMut::new(buffer)], &remote) {
            Ok(read) if read == len => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    pub fn read_bytes(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    pub fn read_words<const N: usize>(&self, address: u64) -> Result<[i64; N]> {
        let mut words = [[0; 8]; N];
        self.read_into(address, words.as_flattened_mut()).map(|()| words.map(i64::from_ne_bytes))
    }

    /// A C string of less than `limit` bytes.
    pub fn read_string(&self, address: u64, limit: usize, too_long: Errno) -> Result<OsString> {
        let mut bytes = Vec::new();
        while bytes.len() < limit {
            // Most strings are short, and the page after one may not be mapped.
            let (start, at) = (bytes.len(), address.wrapping_add(bytes.len() as u64));
            let most = if start == 0 { 256 } else { PAGE };
            bytes.resize(start + most.min(PAGE - at as usize % PAGE).min(limit - start), 0);
            self.read_into(at, &mut bytes[start..])?;
            if let Some(end) = bytes[start..].iter().position(|byte| *byte == 0) {
                bytes.truncate(start + end);
                return Ok(OsString::from_vec(bytes));
            }
        }
        Err(too_long)
    }

    pub fn read_path(&self, address: u64) -> Result<PathBuf> {
        self.read_string(address, PATH_MAX, Errno::NAMETOOLONG).map(PathBuf::from)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.still_waits()?;
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        match process_vm_writev(self.thread, &[IoSlice::new(bytes)], &remote) {
            Ok(written) if written == bytes.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    /// The same open file as the caller's descriptor `fd`.
    pub fn file(&self, fd: i32) -> Result<OwnedFd> {
        let get = |pidfd: &OwnedFd| pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty());
        let open = |pid: Pid, flags| {
            pidfd_open(rustix::process::Pid::from_raw(pid.as_raw()).ok_or(Errno::SRCH)?, flags)
        };
        // Before Linux 6.9, only a process's first thread has a pidfd.
        const THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
        let own = || open(self.thread, THREAD).or_else(|_| open(self.thread, PidfdFlags::empty()));
        self.worker.pidfds.with(self, own, get).unwrap_or_else(|_| {
            let file = get(&open(self.process()?, PidfdFlags::empty())?)?;
            self.still_waits().map(|()| file)
        })
    }

    /// What the caller's descriptor `fd`, or `AT_FDCWD`, refers to.
    pub fn directory(&self, fd: i32) -> Result<OwnedFd> {
        if fd != libc::AT_FDCWD {
            return self.file(fd);
        }
        rustix::fs::openat(
            &self.broker.proc,
            format!("{}/cwd", self.thread),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }

    /// Its first fields, up to `PPid`.
    pub fn status(&self) -> Result<Status> {
        let read = |file: &OwnedFd| {
            let mut head = [0; 256];
            let len = rustix::io::pread(file, &mut head, 0)?;
            Ok(Status(String::from_utf8_lossy(&head[..len]).into()))
        };
        self.worker.statuses.with(self, || self.broker.open_proc(self.thread, "status"), read)?
    }

    pub fn process(&self) -> Result<Pid> {
        Ok(Pid::from_raw(self.status()?.number("Tgid", 10)? as i32))
    }

    /// Gives this thread the caller's umask, so that the kernel applies it or a default ACL.
    pub fn adopt_umask(&self) -> Result<Mode> {
        let umask = Mode::from(self.status()?.number("Umask", 8)? as u32);
        rustix::process::umask(umask);
        Ok(umask)
    }
}

impl Broker<'_> {
    fn open_proc(&self, pid: Pid, name: &str) -> Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        rustix::fs::openat(&self.proc, format!("{pid}/{name}"), flags, Mode::empty())
    }

    pub(super) fn read_proc(&self, pid: Pid, name: &str) -> Result<Vec<u8>> {
        let file = self.open_proc(pid, name)?;
        let mut bytes = Vec::with_capacity(PAGE);
        // `take` spares the calls with which a `File` would first ask for its size.
        File::from(file).take(u64::MAX).read_to_end(&mut bytes).map_err(from_io)?;
        Ok(bytes)
    }
}
