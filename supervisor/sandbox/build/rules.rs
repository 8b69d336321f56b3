//! Every system call that a run may make, and why. The first stage with a matching rule decides.

use libc::*;
use libseccomp::ScmpAction::{self, Allow, Errno, Notify};
use libseccomp::{ScmpArgCompare, ScmpCompareOp};

/// The descriptor that the broker hands out for git's control files, so as to see what is written.
/// It is the last one within the usual limit.
pub const STAND_IN_FD: i32 = 1023;

pub struct Rule {
    pub action: ScmpAction,
    pub name: &'static str,
    pub conditions: Vec<ScmpArgCompare>,
}

/// `argument & mask == value`. Only the low 32 bits count, as the kernel reads these as `int`.
fn masked(argument: u32, mask: c_int, value: c_int) -> ScmpArgCompare {
    let wide = |it: c_int| u64::from(it as u32);
    ScmpArgCompare::new(argument, ScmpCompareOp::MaskedEqual(wide(mask)), wide(value))
}

fn equal(argument: u32, value: c_int) -> ScmpArgCompare {
    masked(argument, !0, value)
}

fn when(action: ScmpAction, name: &'static str, conditions: &[ScmpArgCompare]) -> Rule {
    Rule { action, name, conditions: conditions.to_vec() }
}

const SOCKET_TYPE: c_int = 0xf;

/// Uses of a call that are harmless, although later stages trap or refuse it.
pub fn exemptions(passing: Option<c_int>) -> Vec<Rule> {
    let mut rules = Vec::new();
    let changes = O_ACCMODE | O_CREAT | O_TRUNC | (O_TMPFILE & !O_DIRECTORY);
    for (name, flags) in [("open", 1), ("openat", 2)] {
        // Such a descriptor gives no content, and its later use is judged.
        rules.push(when(Allow, name, &[masked(flags, O_PATH, O_PATH)]));
        // A directory gives only names, which may show.
        rules.extend(passing.map(|it| when(Allow, name, &[masked(flags, changes | it, it)])));
    }
    // Cloning needs both files open, and mapping extents changes nothing.
    const FS_IOC_FIEMAP: c_int = 0xc020_660b_u32 as c_int;
    for request in [FICLONE as c_int, FICLONERANGE as c_int, FS_IOC_FIEMAP] {
        rules.push(when(Allow, "ioctl", &[equal(1, request)]));
    }
    // The network namespace contains these. Other families and protocols are attack surface.
    for name in ["socket", "socketpair"] {
        for kind in [SOCK_STREAM, SOCK_SEQPACKET] {
            rules.push(when(Allow, name, &[equal(0, AF_UNIX), masked(1, SOCKET_TYPE, kind)]));
        }
    }
    for family in [AF_INET, AF_INET6] {
        for (kind, protocol) in [
            (SOCK_STREAM, 0),
            (SOCK_STREAM, IPPROTO_TCP),
            (SOCK_DGRAM, 0),
            (SOCK_DGRAM, IPPROTO_UDP),
        ] {
            rules.push(when(
                Allow,
                "socket",
                &[equal(0, family), masked(1, SOCKET_TYPE, kind), equal(2, protocol)],
            ));
        }
    }
    for protocol in [NETLINK_ROUTE, NETLINK_SOCK_DIAG] {
        rules.push(when(Allow, "socket", &[equal(0, AF_NETLINK), equal(2, protocol)]));
    }
    rules
}

/// Uses of a call that are trapped or refused, although the call is otherwise allowed.
pub fn by_argument() -> Vec<Rule> {
    let mut rules = Vec::new();
    // In a namespace of its own, a process could mount a denied file under another name.
    let namespaces = [
        CLONE_NEWUSER,
        CLONE_NEWNS,
        CLONE_NEWPID,
        CLONE_NEWNET,
        CLONE_NEWIPC,
        CLONE_NEWUTS,
        CLONE_NEWCGROUP,
    ];
    for name in ["clone", "unshare"] {
        rules.extend(namespaces.map(|flag| when(Errno(EPERM), name, &[masked(0, flag, flag)])));
    }
    // A newer listener would be asked first, and could let a call continue unjudged.
    let listener = SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int;
    rules.push(when(Errno(EPERM), "seccomp", &[masked(1, listener, listener)]));
    // Typing into a terminal, and loading line disciplines.
    for request in [TIOCSTI, TIOCLINUX, TIOCSETD] {
        rules.push(when(Errno(EPERM), "ioctl", &[equal(1, request as c_int)]));
    }
    // File systems' own requests set attributes and take snapshots through a descriptor that is
    // open only for reading. Those that only fetch something stay.
    const DIRECTION_AND_TYPE: c_int = 0xc000_ff00_u32 as c_int;
    for kind in [b'f', b'v', b'r', b'X', 0x94, 0xbc, 0xf5] {
        for direction in [0, 1, 3] {
            let request = direction << 30 | c_int::from(kind) << 8;
            rules.push(when(Errno(ENOTTY), "ioctl", &[masked(1, DIRECTION_AND_TYPE, request)]));
        }
    }
    // A datagram can be addressed to a path with no `connect`, which not every kernel can confine.
    for name in ["socket", "socketpair"] {
        rules.push(when(Notify, name, &[equal(0, AF_UNIX), masked(1, SOCKET_TYPE, SOCK_DGRAM)]));
    }
    rules.push(when(Notify, "write", &[equal(0, STAND_IN_FD)]));
    // Another process's limits, which may be the broker's.
    let given = |argument| ScmpArgCompare::new(argument, ScmpCompareOp::NotEqual, 0);
    rules.push(when(Notify, "prlimit64", &[given(0), given(2)]));
    // `ls -l` asks for sizes only. An attribute's value is part of what a file holds.
    for name in ["getxattr", "lgetxattr"] {
        rules.push(when(Notify, name, &[given(3)]));
    }
    rules
}

pub fn by_number() -> Vec<Rule> {
    const GROUPS: &[(ScmpAction, &str)] = &[
        // Reaching or changing a file by its path: the broker does these itself.
        (Notify, "open openat creat truncate mkdir mkdirat mknod mknodat rmdir unlink unlinkat"),
        (Notify, "rename renameat renameat2 link linkat symlink symlinkat"),
        // Metadata, which Landlock does not cover, and which a read-only descriptor can change.
        (
            Notify,
            "chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat",
        ),
        (Notify, "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"),
        // Programs and destinations, to be judged and recorded.
        (Notify, "execve execveat connect bind"),
        // Using descriptors that are open already.
        (Allow, "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek"),
        (Allow, "close close_range dup dup2 dup3 fcntl flock ioctl pipe pipe2 sendfile splice tee"),
        (Allow, "vmsplice copy_file_range ftruncate fallocate fadvise64 readahead fsync fdatasync"),
        (Allow, "sync syncfs sync_file_range fgetxattr io_setup io_destroy io_submit io_cancel"),
        (Allow, "io_getevents io_pgetevents"),
        // Names and metadata, which may show.
        (Allow, "stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2"),
        (
            Allow,
            "readlink readlinkat getdents getdents64 getcwd chdir fchdir umask getxattr lgetxattr",
        ),
        (Allow, "listxattr llistxattr flistxattr inotify_init inotify_init1 inotify_add_watch"),
        (Allow, "inotify_rm_watch"),
        // Waiting, and time.
        (Allow, "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait"),
        (Allow, "epoll_pwait epoll_pwait2 eventfd eventfd2 futex futex_waitv pause nanosleep"),
        (
            Allow,
            "clock_nanosleep clock_gettime clock_getres gettimeofday time times alarm getitimer",
        ),
        (Allow, "setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete"),
        (Allow, "timerfd_create timerfd_settime timerfd_gettime restart_syscall"),
        // The process's own memory.
        (
            Allow,
            "brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall",
        ),
        (Allow, "munlockall membarrier memfd_create pkey_alloc pkey_free pkey_mprotect mbind"),
        (Allow, "get_mempolicy set_mempolicy"),
        // Processes and signals, which the PID namespace contains. Landlock keeps tracers off PID 1.
        (Allow, "clone fork vfork unshare exit exit_group wait4 waitid set_tid_address rseq"),
        (
            Allow,
            "set_robust_list get_robust_list arch_prctl prctl seccomp personality getpid getppid",
        ),
        (Allow, "gettid getpgid getpgrp setpgid getsid setsid kill tkill tgkill rt_sigaction"),
        (
            Allow,
            "rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack",
        ),
        (
            Allow,
            "rt_sigqueueinfo rt_tgsigqueueinfo signalfd signalfd4 pidfd_open pidfd_send_signal",
        ),
        (Allow, "pidfd_getfd ptrace kcmp"),
        // Scheduling and limits, which only a capability can raise.
        (Allow, "sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam"),
        (Allow, "sched_getscheduler sched_setscheduler sched_getattr sched_setattr getcpu"),
        (Allow, "sched_get_priority_max sched_get_priority_min sched_rr_get_interval getpriority"),
        (Allow, "setpriority ioprio_get ioprio_set getrlimit setrlimit prlimit64 getrusage"),
        // Identity, which cannot change without a capability either. The broker only corrects an error.
        (Allow, "getuid geteuid getresuid getgid getegid getresgid getgroups capget capset"),
        (Allow, "setfsuid setfsgid setgroups"),
        (Notify, "setuid setreuid setresuid setgid setregid setresgid"),
        (Allow, "uname sysinfo getrandom"),
        // Sockets and IPC, which the network and IPC namespaces contain.
        (Allow, "listen accept accept4 shutdown getsockname getpeername getsockopt setsockopt"),
        (
            Allow,
            "sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg shmget shmat shmdt shmctl semget",
        ),
        (Allow, "semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_unlink mq_timedsend"),
        (Allow, "mq_open mq_timedreceive mq_notify mq_getsetattr"),
        (Errno(EAFNOSUPPORT), "socket socketpair"),
        // Changing what paths mean, or reaching a file without one.
        (
            Errno(EPERM),
            "mount umount2 pivot_root chroot setns open_tree move_mount fsopen fsconfig",
        ),
        (Errno(EPERM), "fsmount fspick mount_setattr open_by_handle_at fanotify_init"),
        // io_uring makes calls that no filter sees. userfaultfd could stall the broker's reads.
        (Errno(EPERM), "io_uring_setup io_uring_enter io_uring_register userfaultfd"),
        // State that no namespace divides, and the administration of the machine.
        (
            Errno(EPERM),
            "keyctl add_key request_key bpf perf_event_open syslog acct quotactl reboot",
        ),
        (Errno(EPERM), "init_module finit_module delete_module kexec_load kexec_file_load swapon"),
        (Errno(EPERM), "swapoff iopl ioperm settimeofday clock_settime sethostname setdomainname"),
        // Left to answer ENOSYS: `clone3` and `openat2`, which keep their flags where a filter cannot
        // look, and Landlock's calls, whose rules would not bind the opens that the broker makes.
        // Also `process_vm_readv` and `process_vm_writev`, which could reach into a process between its
        // exec and the broker's verdict on that. Debuggers fall back on `ptrace`.
    ];
    let group = |&(action, names): &(ScmpAction, &'static str)| {
        names.split(' ').map(move |name| when(action, name, &[]))
    };
    GROUPS.iter().flat_map(group).collect()
}
