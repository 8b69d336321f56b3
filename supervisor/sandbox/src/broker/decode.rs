//! From a system call's number and registers to the operation that it asks for.

use libc::*;
use rustix::fs::{Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use rustix::process::{getgid, getuid};

use super::Reply;
use super::caller::Caller;
use super::lookup::{At, Owner};
use super::metadata::{Change, Subject, TimeUnit};

#[allow(non_upper_case_globals)]
pub fn dispatch(caller: &Caller) -> Result<Reply> {
    let args = caller.args;
    let int = |n: usize| args[n] as c_int;
    let mode = |n: usize| Mode::from_bits_truncate(args[n] as u32 & 0o7777);
    let open_flags = |n: usize| OFlags::from_bits_retain(args[n] as u32);
    // The path in argument `n`: from the working directory, or from the descriptor before it.
    let path = |n: usize| caller.read_path(args[n]).map(|path| At { directory: AT_FDCWD, path });
    let path_at =
        |n: usize| caller.read_path(args[n]).map(|path| At { directory: int(n - 1), path });
    let only =
        |n: usize, known: c_int| if int(n) & !known == 0 { Ok(int(n)) } else { Err(Errno::INVAL) };

    let followed = || path(0).map(|at| Subject::Path(at, 0));
    let link = || path(0).map(|at| Subject::Path(at, AT_SYMLINK_NOFOLLOW));
    let flagged = |n: usize| {
        Ok::<_, Errno>(Subject::Path(path_at(1)?, only(n, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)?))
    };
    let open = || Subject::Open(int(0));
    let owner = |n: usize| Change::Owner(args[n] as u32, args[n + 1] as u32);
    let times = |n: usize, unit| Change::times(caller, args[n], unit);
    let set_attribute = || Change::set_attribute(caller, args[1], args[2], args[3], int(4));
    let remove_attribute = || Change::remove_attribute(caller, args[1]);

    match caller.number {
        SYS_openat => caller.open(path_at(1)?, open_flags(2), mode(3)),
        SYS_open => caller.open(path(0)?, open_flags(1), mode(2)),
        SYS_creat => {
            caller.open(path(0)?, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC, mode(1))
        }
        SYS_write => caller.write_control_file(args[1], args[2]),

        SYS_mkdir => caller.make_directory(&path(0)?, mode(1)),
        SYS_mkdirat => caller.make_directory(&path_at(1)?, mode(2)),
        SYS_mknod => caller.make_node(&path(0)?, args[1] as u32, args[2]),
        SYS_mknodat => caller.make_node(&path_at(1)?, args[2] as u32, args[3]),
        SYS_symlink => caller.make_symlink(&path(0)?.path, &path(1)?),
        SYS_symlinkat => caller.make_symlink(&path(0)?.path, &path_at(2)?),
        SYS_link => caller.link(&path(0)?, &path(1)?, 0),
        SYS_linkat => {
            caller.link(&path_at(1)?, &path_at(3)?, only(4, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?)
        }
        SYS_unlink => caller.remove(&path(0)?, false),
        SYS_rmdir => caller.remove(&path(0)?, true),
        SYS_unlinkat => caller.remove(&path_at(1)?, only(2, AT_REMOVEDIR)? != 0),
        SYS_rename => caller.rename(&path(0)?, &path(1)?, RenameFlags::empty()),
        SYS_renameat => caller.rename(&path_at(1)?, &path_at(3)?, RenameFlags::empty()),
        SYS_renameat2 => caller.rename(
            &path_at(1)?,
            &path_at(3)?,
            RenameFlags::from_bits_retain(only(4, 7)? as u32),
        ),

        SYS_truncate if (args[1] as i64) < 0 => Err(Errno::INVAL),
        SYS_truncate => caller.change(followed()?, Change::Size(args[1])),
        SYS_chmod => caller.change(followed()?, Change::Mode(mode(1))),
        SYS_fchmod => caller.change(open(), Change::Mode(mode(1))),
        SYS_fchmodat => caller.change(Subject::Path(path_at(1)?, 0), Change::Mode(mode(2))),
        SYS_chown => caller.change(followed()?, owner(1)),
        SYS_lchown => caller.change(link()?, owner(1)),
        SYS_fchown => caller.change(open(), owner(1)),
        SYS_fchownat => caller.change(flagged(4)?, owner(2)),
        SYS_utime => caller.change(followed()?, times(1, TimeUnit::Seconds)?),
        SYS_utimes => caller.change(followed()?, times(1, TimeUnit::Microseconds)?),
        SYS_futimesat if args[1] == 0 => caller.change(open(), times(2, TimeUnit::Microseconds)?),
        SYS_futimesat => {
            caller.change(Subject::Path(path_at(1)?, 0), times(2, TimeUnit::Microseconds)?)
        }
        SYS_utimensat if args[1] == 0 => {
            only(3, 0).and_then(|_| caller.change(open(), times(2, TimeUnit::Nanoseconds)?))
        }
        SYS_utimensat => caller.change(flagged(3)?, times(2, TimeUnit::Nanoseconds)?),
        SYS_setxattr => caller.change(followed()?, set_attribute()?),
        SYS_lsetxattr => caller.change(link()?, set_attribute()?),
        SYS_fsetxattr => caller.change(open(), set_attribute()?),
        SYS_removexattr => caller.change(followed()?, remove_attribute()?),
        SYS_lremovexattr => caller.change(link()?, remove_attribute()?),
        SYS_fremovexattr => caller.change(open(), remove_attribute()?),
        SYS_getxattr => caller.get_attribute(&path(0)?, true, args[1], args[2], args[3]),
        SYS_lgetxattr => caller.get_attribute(&path(0)?, false, args[1], args[2], args[3]),

        SYS_execve => caller.exec(&path(0)?, args[1], 0),
        SYS_execveat => caller.exec(&path_at(1)?, args[2], int(4)),
        SYS_connect => caller.connect(int(0), args[1], int(2)),
        SYS_bind => caller.bind(int(0), args[1], int(2)),
        SYS_prlimit64 if int(0) != 0 && caller.owner_of(int(0)) == Owner::Broker => {
            Err(Errno::PERM)
        }
        SYS_prlimit64 => Ok(Reply::Proceed),
        SYS_setuid => stay(getuid().as_raw(), &args[..1]),
        SYS_setreuid => stay(getuid().as_raw(), &args[..2]),
        SYS_setresuid => stay(getuid().as_raw(), &args[..3]),
        SYS_setgid => stay(getgid().as_raw(), &args[..1]),
        SYS_setregid => stay(getgid().as_raw(), &args[..2]),
        SYS_setresgid => stay(getgid().as_raw(), &args[..3]),
        SYS_socket => caller.datagram_socket(),
        SYS_socketpair => caller.datagram_pair(int(1), args[3]),
        _ => Err(Errno::NOSYS),
    }
}

/// What a call that needs write would do, for a person who is asked about it.
#[allow(non_upper_case_globals)]
pub fn change_of(number: c_long) -> agent_run_recorder::Change {
    use agent_run_recorder::Change::*;
    match number {
        SYS_open | SYS_openat | SYS_creat | SYS_write | SYS_truncate => Modify,
        SYS_mknod | SYS_mknodat | SYS_bind => Create,
        SYS_mkdir | SYS_mkdirat => Mkdir,
        SYS_symlink | SYS_symlinkat => Symlink,
        SYS_link | SYS_linkat => Link,
        SYS_unlink | SYS_unlinkat | SYS_rmdir => Delete,
        SYS_rename | SYS_renameat | SYS_renameat2 => Rename,
        _ => Metadata,
    }
}

/// The kernel calls an id that the run cannot name invalid. Programs expect it to be forbidden.
fn stay(own: u32, wanted: &[u64]) -> Result<Reply> {
    let unchanged = wanted.iter().all(|id| [own, u32::MAX].contains(&(*id as u32)));
    if unchanged { Ok(Reply::Proceed) } else { Err(Errno::PERM) }
}
