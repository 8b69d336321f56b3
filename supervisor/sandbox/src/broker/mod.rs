//! The broker: it receives the calls that the seccomp filter traps, judges them, and makes them.
//!
//! The agent's other threads can rewrite a call's arguments, and move files, at any moment. So the
//! broker copies the arguments once, resolves them to descriptors, judges what those descriptors
//! are, and acts on the same descriptors. A call is let through to the kernel only where the walls
//! make every possible rewriting harmless. [`regular`] has a shorter way for the commonest open.

mod actor;
mod arguments;
mod caller;
mod decode;
mod elf;
mod entry;
mod exec;
mod git;
mod handles;
mod lookup;
mod metadata;
mod open;
mod overlay;
mod pool;
mod question;
mod regular;
mod report;
mod socket;
mod wait;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, RwLock};

use agent_run_policy::Policy;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::init::Lines;
use crate::mirror::Request;
use crate::reaper::Reaper;
use crate::sys::seccomp::{Listener, Notification};
use crate::walls::landlock;
use crate::{Plan, lock};

pub use git::install;
pub use lookup::through_proc;
pub use socket::internet_address;

/// A file's device and inode.
type Identity = (u64, u64);

pub struct Broker<'a> {
    /// A call is judged from start to end by the one that it found here.
    policy: Mutex<Arc<Policy>>,
    listener: Listener,
    lines: &'a Lines,
    reaper: &'a Reaper,
    pool: pool::Pool,
    /// The run's `/proc`, and the broker's own `/proc/self/fd`.
    proc: OwnedFd,
    own_fds: OwnedFd,
    /// Whether the kernel itself keeps the agent from the host's Unix sockets.
    unix_is_walled: bool,
    uses_ebpf: bool,
    /// Whether the kernel can open a file only if it is a regular one.
    opens_regular: bool,
    /// The workspace, if an overlay covers it.
    overlaid: Option<&'a Path>,
    /// Held alone by whatever gives an existing file a new name, since that must know what it moves,
    /// and shared by every other change.
    names: RwLock<()>,
    /// Held from a request to the keeper until its answer.
    keeper_turn: Mutex<()>,
    /// The sockets that the run has bound, each held open so that its inode number is not reused.
    bound: Mutex<HashMap<Identity, OwnedFd>>,
    /// Git's control files that are open and not yet written, by their stand-in.
    stand_ins: Mutex<Vec<(Identity, lookup::Place)>>,
    /// The latest of those that did not exist before.
    control_files_made: Mutex<Vec<(Identity, PathBuf)>>,
    reported_missing: Mutex<HashSet<PathBuf>>,
    actors: actor::Actors,
}

/// How a trapped call ends.
enum Reply {
    Value(i64),
    /// The call returns a copy of this descriptor.
    File {
        fd: OwnedFd,
        number: Option<i32>,
        close_on_exec: bool,
    },
    /// The kernel makes the call.
    Proceed,
    /// The call has been answered already.
    Sent,
}

const DONE: Reply = Reply::Value(0);

impl<'a> Broker<'a> {
    pub fn new(
        plan: &Plan<'a>,
        listener: OwnedFd,
        overlay: Option<OwnedFd>,
        lines: &'a Lines,
        reaper: &'a Reaper,
    ) -> Result<Broker<'a>> {
        let directory = |path| {
            rustix::fs::open(
                path,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let broker = Broker {
            policy: Mutex::new(plan.policy.clone()),
            listener: Listener(listener),
            lines,
            reaper,
            pool: pool::Pool::default(),
            proc: directory("/proc")?,
            own_fds: directory("/proc/self/fd")?,
            unix_is_walled: plan.uses_ebpf || landlock::confines_unix_sockets(),
            uses_ebpf: plan.uses_ebpf,
            opens_regular: regular::is_supported(),
            overlaid: overlay.as_ref().map(|_| &*plan.policy.context.workspace),
            names: RwLock::default(),
            keeper_turn: Mutex::default(),
            bound: Mutex::default(),
            stand_ins: Mutex::default(),
            control_files_made: Mutex::default(),
            reported_missing: Mutex::default(),
            actors: actor::Actors::default(),
        };
        // Only a matter of speed, on the kernels that have it.
        _ = broker.listener.prefer_same_cpu();
        wait::prepare()?;
        if lines.keeper.is_some() {
            broker.ask_keeper(&Request::Begin, overlay.as_ref())?;
        }
        Ok(broker)
    }

    /// `file` holds a policy that was compiled for the same walls.
    pub fn reload(&self, file: OwnedFd) -> anyhow::Result<()> {
        let mut bytes = vec![0; rustix::fs::fstat(&file)?.st_size as usize];
        File::from(file).read_exact_at(&mut bytes, 0)?;
        let next: Policy = postcard::from_bytes(&bytes)?;
        let mut policy = lock(&self.policy);
        policy.progress().into_iter().for_each(|progress| next.follow(progress));
        *policy = Arc::new(Policy { view: policy.view.clone(), ..next });
        Ok(())
    }

    fn serve(&self, notification: &Notification, worker: &pool::Worker) {
        let (id, asking) = (notification.id, question::Asking::default());
        // A question is put with no lock held, and the call is then judged afresh.
        let reply = loop {
            self.reaper.await_resumption();
            let policy = lock(&self.policy).clone();
            let caller = caller::Caller::new(self, &policy, notification, worker, &asking);
            match decode::dispatch(&caller) {
                Err(_) if caller.is_approved_now() => {}
                reply => break reply,
            }
        };
        // An answer fails only if the caller has died.
        _ = match reply {
            Ok(Reply::Value(value)) => self.listener.answer(id, Ok(value)),
            Ok(Reply::File { fd, number, close_on_exec }) => {
                match self.listener.give(id, fd.as_fd(), number, close_on_exec, true) {
                    Ok(_) => Ok(()),
                    Err(errno) => self.listener.answer(id, Err(errno)),
                }
            }
            Ok(Reply::Proceed) => self.listener.proceed(id),
            Ok(Reply::Sent) => Ok(()),
            Err(errno) => self.listener.answer(id, Err(errno)),
        };
    }

    fn ask_keeper(&self, request: &Request, file: Option<&OwnedFd>) -> Result<()> {
        let keeper = self.lines.keeper.as_ref().ok_or(Errno::IO)?;
        let _turn = lock(&self.keeper_turn);
        let answer =
            keeper.send(request, file.map(AsFd::as_fd).as_slice()).and_then(|()| keeper.receive());
        match answer {
            Ok(Some((0, _))) => Ok(()),
            Ok(Some((errno, _))) => Err(Errno::from_raw_os_error(errno)),
            _ => Err(Errno::IO),
        }
    }
}

fn from_io(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
