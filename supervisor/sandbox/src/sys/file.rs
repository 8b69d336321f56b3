//! Calls on files, mounts and sockets.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{OFlags, ResolveFlags};
use rustix::io::Result;
use rustix::mount::MountAttrFlags;
use rustix::path::Arg;

use super::check;

/// Adds `flags` to a mount and all beneath it, and cuts them off from the host's later mounts.
pub fn restrict_mounts(tree: impl AsFd, flags: MountAttrFlags) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: flags.bits().into(),
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (fd, how) = (tree.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_RECURSIVE);
    // SAFETY: the kernel only reads the path and `attributes`, whose size it is told.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            how,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })
    .map(drop)
}

/// `openat2` with `OPENAT2_REGULAR`, which fails on any other kind of file without opening it. It
/// also fails on any symlink.
pub fn open_regular(base: BorrowedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    const REGULAR: u64 = 1 << 32;
    // A `struct open_how`: flags, mode, resolve.
    let how = [
        u64::from((flags | OFlags::CLOEXEC).bits()) | REGULAR,
        0,
        ResolveFlags::NO_SYMLINKS.bits(),
    ];
    // SAFETY: the kernel only reads the path and `how`, whose size it is told, and returns a
    // descriptor that nothing else owns.
    path.into_with_c_str(|path| unsafe {
        let fd = libc::syscall(
            libc::SYS_openat2,
            base.as_raw_fd(),
            path.as_ptr(),
            &raw const how,
            size_of_val(&how),
        );
        Ok(OwnedFd::from_raw_fd(check(fd)? as i32))
    })
}

/// `connect` with an address exactly as the agent gave it.
pub fn connect_raw(socket: impl AsFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads no more than the stated length.
    check(unsafe {
        libc::connect(socket.as_fd().as_raw_fd(), address.as_ptr().cast(), address.len() as u32)
    })
    .map(drop)
}

/// The newest Landlock ABI that the kernel has.
pub fn landlock_version() -> Result<i64> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION) })
}
