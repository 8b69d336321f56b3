//! The supervisor's side of starting a run.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use agent_run_policy::{Level, Policy};
use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::io::Errno;

use crate::walls::identity::{self, User};
use crate::{Channel, Command, Report, Status, init, mirror, sys};

const NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

pub struct Plan<'a> {
    pub policy: &'a Arc<Policy>,
    pub command: &'a [OsString],
    pub user: Option<&'a User>,
    /// Whether the eBPF programs judge reads. The broker judges changes to files in any case.
    pub uses_ebpf: bool,
    /// The upper and work directories of an overlay on the workspace, if it is to have one.
    pub review: Option<[std::path::PathBuf; 2]>,
    /// Which of standard input, output and error the run's own terminal replaces.
    pub terminal: [bool; 3],
    /// Whether the command starts as that terminal's foreground job.
    pub foreground: bool,
    /// Where in the run's network the gateway listens for granted UDP.
    pub datagrams: &'a [SocketAddr],
}

/// Which opens reach the broker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Traps {
    Changes,
    /// And those that read a file.
    Reads,
    /// And those that list a directory.
    All,
}

impl Traps {
    fn needed(policy: &Policy, uses_ebpf: bool) -> Traps {
        match policy.level {
            Level::All => Traps::All,
            _ if policy.holds_reads() || (policy.files.has_read_exceptions && !uses_ebpf) => {
                Traps::Reads
            }
            _ => Traps::Changes,
        }
    }
}

impl Plan<'_> {
    pub(crate) fn traps(&self) -> Traps {
        Traps::needed(self.policy, self.uses_ebpf)
    }
}

/// Commands a run's PID 1 from any thread.
pub struct Remote {
    control: Channel<Command, Status>,
    uses_ebpf: bool,
    traps: Traps,
}

impl Remote {
    pub fn send(&self, command: &Command, fds: &[BorrowedFd]) -> std::io::Result<()> {
        self.control.send(command, fds)
    }

    /// Whether the seccomp filter, which cannot change, would do for `policy`.
    pub fn check(&self, policy: &Policy) -> Result<()> {
        ensure!(
            Traps::needed(policy, self.uses_ebpf) <= self.traps,
            "this needs new traps: the broker would have to see reads, and the run was started \
             without; start it again to apply this"
        );
        Ok(())
    }

    pub fn encode(&self, policy: &Policy) -> Result<File> {
        Ok(in_memory(&postcard::to_vec(policy).context("a path in the policy is not UTF-8")?)?)
    }

    /// Every call that is served from now on is judged by the `encoded` policy.
    pub fn reload(&self, encoded: File, is_frozen: bool) -> Result<()> {
        self.command(&Command::Reload, Some(encoded.as_fd()), is_frozen)
    }

    /// Returns once PID 1 has obeyed. One that is frozen will, in order, when it thaws.
    pub fn command(
        &self,
        command: &Command,
        with: Option<BorrowedFd>,
        is_frozen: bool,
    ) -> Result<()> {
        let (ours, theirs) = Channel::<(), ()>::pair()?;
        self.send(command, &Vec::from_iter([theirs.as_fd()].into_iter().chain(with)))?;
        drop(theirs);
        ensure!(is_frozen || ours.receive()?.is_some(), "the run has ended");
        Ok(())
    }
}

fn in_memory(content: &[u8]) -> std::io::Result<File> {
    let mut file =
        File::from(rustix::fs::memfd_create("agent-run", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(content).map(|()| file)
}

/// A run's PID 1. Dropping this ends the run.
pub struct Sandbox {
    pub pid: Pid,
    pub control: Channel<Command, Status>,
}

/// The supervisor's ends of what was made inside the run.
pub struct Built {
    /// The DNS stub's UDP and TCP sockets.
    pub dns: [OwnedFd; 2],
    /// Listens for what the run asks about its policy.
    pub inquiries: OwnedFd,
    /// In the order of [`Plan::datagrams`].
    pub datagrams: Vec<OwnedFd>,
    /// The master of the run's terminal.
    pub terminal: Option<OwnedFd>,
}

/// Starts PID 1, which waits for [`Sandbox::build`]. The caller has one thread.
pub fn launch(plan: &Plan, cgroup: Option<&File>) -> Result<(Sandbox, Channel<(), Report>)> {
    sys::process::keep_child_statuses()?;
    if !plan.policy.after.is_empty() {
        plan.policy.follow(sys::process::shared_progress()?);
    }
    let (control, init_control) = Channel::pair()?;
    let (reports, init_reports) = Channel::pair()?;
    let mirrors =
        (!plan.policy.view.mirrored_directories().is_empty()).then(Channel::pair).transpose()?;
    let (keeper, init_keeper) = mirrors.unzip();
    let lines = init::Lines { control: init_control, reports: init_reports, keeper: init_keeper };
    let pid = sys::process::spawn(NAMESPACES, cgroup.map(AsFd::as_fd), || init::run(plan, lines))
        .map_err(namespace_error)?;
    let sandbox = Sandbox { pid, control };

    identity::map_ids(pid).context("cannot map this user into the run's user namespace")?;
    if let Some(keeper) = keeper {
        mirror::start(plan, pid, keeper)
            .context("cannot start the keeper of single-file grants")?;
    }
    Ok((sandbox, reports))
}

impl Sandbox {
    /// `stores`: the PEM and Java stores of authorities, if the view has those.
    pub fn build(&self, variables: Vec<(OsString, OsString)>, stores: &[&[u8]]) -> Result<()> {
        let files = stores.iter().copied().map(in_memory).collect::<std::io::Result<Vec<_>>>()?;
        // If PID 1 has failed already, `built` gives its reason.
        match self
            .control
            .send(&Command::Build { variables }, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Waits until the walls are up. `None` if the eBPF programs turned out not to enforce.
    pub fn built(&self, plan: &Plan) -> Result<Option<Built>> {
        match self.control.receive()? {
            Some((Status::Built, mut fds)) => {
                let terminal = fds.pop_if(|_| plan.terminal.contains(&true));
                let datagrams = fds.split_off(3.min(fds.len()));
                let [udp, tcp, inquiries] =
                    fds.try_into().ok().context("the run's sockets did not arrive")?;
                Ok(Some(Built { dns: [udp, tcp], inquiries, datagrams, terminal }))
            }
            Some((Status::NotEnforced, _)) => Ok(None),
            Some((Status::Failed(why), _)) => Err(anyhow!(why)),
            _ => bail!("the run's first process ended while it built the walls"),
        }
    }

    pub fn remote(&self, plan: &Plan) -> Result<Remote> {
        let control = self.control.try_clone()?;
        Ok(Remote { control, uses_ebpf: plan.uses_ebpf, traps: plan.traps() })
    }

    pub fn send(&self, command: &Command) {
        // If PID 1 is gone the run is over, which the next receive reports.
        _ = self.control.send(command, &[]);
    }
}

impl AsFd for Sandbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}

impl Drop for Sandbox {
    /// Returns once every process of the run is gone.
    fn drop(&mut self) {
        _ = kill(self.pid, Signal::SIGKILL);
        while sys::process::wait(Some(self.pid), libc::WEXITED)
            .is_err_and(|errno| errno == Errno::INTR)
        {}
    }
}

fn namespace_error(errno: Errno) -> anyhow::Error {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default();
    let remedy = if setting("kernel/unprivileged_userns_clone").trim() == "0" {
        "user namespaces are switched off; as root, run `sysctl kernel.unprivileged_userns_clone=1`"
    } else if errno == Errno::NOSPC {
        "a limit on namespaces is reached; as root, raise it with `sysctl user.max_user_namespaces=10000`"
    } else {
        identity::apparmor_remedy().unwrap_or(
            "a container or another sandbox forbids user namespaces; with Docker, add \
             `--security-opt seccomp=unconfined --security-opt systempaths=unconfined`",
        )
    };
    anyhow!("cannot create the run's namespaces: {errno}: {remedy}")
}
