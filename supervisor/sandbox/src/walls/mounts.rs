//! Making and placing mounts by descriptor, with no symlink followed.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use crate::sys;

pub const NO_DEVICES: MountAttrFlags =
    MountAttrFlags::MOUNT_ATTR_NOSUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
pub const READ_ONLY: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_RDONLY;

/// Opens a resolved path. A symlink on it was put there since the policy was compiled.
pub fn open_beneath(base: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let base = base.as_fd();
    let within = if std::os::fd::AsRawFd::as_raw_fd(&base) == libc::AT_FDCWD {
        ResolveFlags::empty()
    } else {
        ResolveFlags::IN_ROOT
    };
    openat2(
        base,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS | within,
    )
}

/// The same, making the directories that are missing.
pub fn make_beneath(base: impl AsFd + Copy, path: &Path) -> rustix::io::Result<OwnedFd> {
    match (open_beneath(base, path), path.parent(), path.file_name()) {
        (Err(Errno::NOENT), Some(parent), Some(name)) => {
            make_mount_point(make_beneath(base, parent)?, name, true)?;
            open_beneath(base, path)
        }
        (opened, ..) => opened,
    }
}

pub fn make_mount_point(
    parent: impl AsFd,
    name: &OsStr,
    directory: bool,
) -> rustix::io::Result<()> {
    let made = match directory {
        true => rustix::fs::mkdirat(parent, name, Mode::from(0o755)),
        // Unreadable, so that it cannot pass for an empty file while its mount is being replaced.
        false => {
            rustix::fs::mknodat(parent, name, rustix::fs::FileType::RegularFile, Mode::empty(), 0)
        }
    };
    made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })
}

/// A detached copy of the host's mounts at and beneath `path`.
pub fn host_tree(path: &Path, writable: bool) -> rustix::io::Result<OwnedFd> {
    clone_tree(CWD, path, if writable { NO_DEVICES } else { NO_DEVICES | READ_ONLY })
}

pub fn clone_tree(
    base: impl AsFd,
    path: &Path,
    restrictions: MountAttrFlags,
) -> rustix::io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(open_beneath(base, path)?, "", flags)?;
    sys::file::restrict_mounts(&tree, restrictions)?;
    Ok(tree)
}

pub fn file_system(
    kind: &str,
    options: &[(&str, &str)],
    restrictions: MountAttrFlags,
) -> rustix::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        rustix::mount::fsconfig_set_string(&context, *key, *value)?;
    }
    rustix::mount::fsconfig_create(&context)?;
    rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, restrictions)
}

/// Mounts `tree` on the entry `name`, which is not followed if it is a symlink.
pub fn attach(
    tree: impl AsFd,
    parent: impl AsFd,
    name: impl AsRef<OsStr>,
) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(tree, "", parent, name.as_ref(), flags)
}
