//! Making and ending processes.

use std::os::fd::{AsRawFd, BorrowedFd};

use agent_run_policy::after::Progress;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{ForkResult, Pid};
use rustix::io::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::{check, from_nix};

/// Memory that this process shares with its later copies, until they run a program.
pub fn shared_progress() -> Result<&'static Progress> {
    let (len, access) = (size_of::<Progress>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, aligned to a page, zeroed and never removed. `Progress` is atomic
    // integers alone, which work across processes.
    unsafe { Ok(&*mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::SHARED)?.cast()) }
}

/// Runs `child` in a copy of this process, in new `namespaces` and perhaps another cgroup.
///
/// The caller has one thread, so that the copy finds no lock held.
pub fn spawn(
    namespaces: i32,
    cgroup: Option<BorrowedFd>,
    child: impl FnOnce() -> i32,
) -> Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let pid = match cgroup {
        // SAFETY: with no new stack and no CLONE_VM this is a fork, which the caller has made safe.
        // `clone` is preferred because container engines refuse `clone3`.
        None => unsafe { libc::syscall(libc::SYS_clone, namespaces | libc::SIGCHLD, 0, 0, 0, 0) },
        // SAFETY: as above; all-zero arguments are valid, and outlive the call.
        Some(cgroup) => unsafe {
            let mut args: libc::clone_args = std::mem::zeroed();
            args.flags = namespaces as u64 | CLONE_INTO_CGROUP;
            args.exit_signal = libc::SIGCHLD as u64;
            args.cgroup = cgroup.as_raw_fd() as u64;
            libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args))
        },
    };
    match check(pid)? {
        0 => exit(child()),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Runs `child` in a fork of this process, which has one thread.
pub fn fork(child: impl FnOnce() -> i32) -> Result<Pid> {
    // SAFETY: with one thread, the child may call anything.
    match unsafe { nix::unistd::fork() }.map_err(from_nix)? {
        ForkResult::Child => exit(child()),
        ForkResult::Parent { child } => Ok(child),
    }
}

/// Ends the process without running the exit handlers that it inherited.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor from `first` on, but for `keep`.
///
/// Only for a child of [`spawn`] or [`fork`], which never drops the values that it inherited.
pub fn close_all(first: u32, keep: &[BorrowedFd]) -> Result<()> {
    let mut keep: Vec<_> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
    keep.sort_unstable();
    let mut from = first;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if from < kept {
            // SAFETY: the owners of these descriptors are never used again.
            check(unsafe { libc::syscall(libc::SYS_close_range, from, kept - 1, 0) })?;
        }
        from = from.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Gives the calling thread its own working directory and umask.
pub fn own_directory_and_umask() -> Result<()> {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).map_err(from_nix)
}

/// Makes `signal` interrupt a blocked call, and do nothing else.
pub fn interrupt_on(signal: Signal) -> Result<()> {
    extern "C" fn nothing(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(signal, &action) }.map(drop).map_err(from_nix)
}

/// Stops ignoring SIGCHLD, if we were started so. The kernel would discard our children's statuses.
pub fn keep_child_statuses() -> Result<()> {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }
        .map(drop)
        .map_err(from_nix)
}

/// What happened to a child or tracee. `nix` cannot express a real-time signal here.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    pub pid: Pid,
    /// One of `CLD_*`.
    pub code: i32,
    /// An exit code or a signal, with a ptrace event above it.
    pub status: i32,
}

/// Waits for one of the calling thread's own children or tracees.
pub fn wait(pid: Option<Pid>, flags: i32) -> Result<Option<Change>> {
    let (kind, id) = pid.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.as_raw() as u32));
    // SAFETY: a zeroed `siginfo_t` is valid, and `waitid` fills in the fields that are read.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check(libc::waitid(kind, id, &mut info, flags | libc::__WALL | libc::__WNOTHREAD))?;
        let change = Change {
            pid: Pid::from_raw(info.si_pid()),
            code: info.si_code,
            status: info.si_status(),
        };
        Ok((info.si_pid() != 0).then_some(change))
    }
}

/// Lets a stopped tracee go, with the signal that stopped it, or 0.
pub fn detach(pid: Pid, signal: i32) -> Result<()> {
    // SAFETY: this request takes no pointers.
    check(unsafe { libc::ptrace(libc::PTRACE_DETACH, pid.as_raw(), 0_usize, signal as usize) })
        .map(drop)
}
