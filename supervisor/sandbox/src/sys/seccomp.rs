//! Loading a filter, and answering the calls that it traps.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Result;

use super::check;

pub use libc::seccomp_notif as Notification;

/// Confines the calling thread, and returns the descriptor on which its trapped calls arrive.
pub fn install(filter: &[u8]) -> Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: (filter.len() / 8) as u16,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    // Once the broker has a call, only a fatal signal may end the wait: any other would make the
    // caller repeat an operation that is already done.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads `program`, and returns a descriptor that nothing else owns.
    unsafe {
        let fd = check(libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        ))?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}

pub struct Listener(pub OwnedFd);

impl Listener {
    /// # Safety
    ///
    /// `T` is the type that `request` takes.
    unsafe fn request<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32> {
        // SAFETY: the caller's promise.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) })
    }

    /// Asks that the caller and the broker wake each other on one CPU. Linux 6.6 and later.
    pub fn prefer_same_cpu(&self) -> Result<()> {
        const SYNC_WAKE_UP: u64 = 1;
        // SAFETY: this request takes its flags by value.
        check(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP)
        })
        .map(drop)
    }

    pub fn receive(&self) -> Result<Notification> {
        // SAFETY: the request takes a zeroed notification, which is plain integers.
        unsafe {
            let mut notification: Notification = std::mem::zeroed();
            self.request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification)?;
            Ok(notification)
        }
    }

    /// Whether the caller still waits, so that its thread id still means that thread.
    pub fn is_waiting(&self, mut id: u64) -> bool {
        // SAFETY: the request takes an id.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok()
    }

    pub fn answer(&self, id: u64, result: Result<i64>) -> Result<()> {
        let error = result.err().map_or(0, |errno| -errno.raw_os_error());
        self.send(libc::seccomp_notif_resp { id, val: result.unwrap_or(0), error, flags: 0 })
    }

    /// Lets the kernel make the call, on arguments that may have changed since they were read.
    pub fn proceed(&self, id: u64) -> Result<()> {
        self.send(libc::seccomp_notif_resp {
            id,
            val: 0,
            error: 0,
            flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        })
    }

    fn send(&self, mut response: libc::seccomp_notif_resp) -> Result<()> {
        // SAFETY: the request takes a response.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) }.map(drop)
    }

    /// Gives the caller a copy of `fd`, as `number` if there is one. With `answer`, the copy's number
    /// is also the call's result.
    pub fn give(
        &self,
        id: u64,
        fd: BorrowedFd,
        number: Option<i32>,
        close_on_exec: bool,
        answer: bool,
    ) -> Result<i32> {
        let flag = |wanted: bool, flag: u64| if wanted { flag as u32 } else { 0 };
        let mut request = libc::seccomp_notif_addfd {
            id,
            flags: flag(number.is_some(), libc::SECCOMP_ADDFD_FLAG_SETFD)
                | flag(answer, libc::SECCOMP_ADDFD_FLAG_SEND),
            srcfd: fd.as_raw_fd() as u32,
            newfd: number.unwrap_or(0) as u32,
            newfd_flags: flag(close_on_exec, libc::O_CLOEXEC as u64),
        };
        // SAFETY: the request takes this structure.
        unsafe { self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }
}
