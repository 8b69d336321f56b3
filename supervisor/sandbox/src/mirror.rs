//! Keeping single-file grants in step with the host.
//!
//! A mount of one file goes stale when the host replaces the file, and cannot be renamed over or
//! removed from inside. The keeper makes those changes on the host for the broker, watches for the
//! host's own, and mounts the entry afresh. It is a process outside the run's PID namespace, and
//! exists only if the policy has such a grant.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use agent_run_policy::view::{RETIRED, View};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, CWD, FileType, Mode, RenameFlags, Stat, statat};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::walls::identity;
use crate::walls::mounts::{attach, host_tree, make_beneath, make_mount_point, open_beneath};
use crate::{Channel, Plan, broker, sys};

/// From the broker, which has judged it. Modes are final. The answer is 0 or an errno.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The run's root is built. With this comes the overlay on the workspace, if there is one.
    Begin,
    Create {
        path: OsString,
        mode: u32,
        directory: bool,
    },
    Remove {
        path: OsString,
        directory: bool,
    },
    Rename {
        from: OsString,
        to: OsString,
        flags: u32,
    },
    /// Replace the entry with a copy of the file that comes with this.
    Replace {
        path: OsString,
    },
}

pub fn start(plan: &Plan, init: Pid, requests: Channel<i32, Request>) -> io::Result<()> {
    let namespace = |name| File::open(format!("/proc/{init}/ns/{name}"));
    let (user, run) = (namespace("user")?, namespace("mnt")?);
    sys::process::fork(|| {
        let serve = || -> anyhow::Result<()> {
            setns(&user, CloneFlags::CLONE_NEWUSER)?;
            unshare(CloneFlags::CLONE_NEWNS)?;
            let host = File::open("/proc/self/ns/mnt")?;
            // Standard streams too: whoever reads them waits for every holder to close.
            sys::process::close_all(0, &[requests.as_fd(), run.as_fd(), host.as_fd()])?;
            identity::assume(plan.user)?;
            rustix::process::setsid()?;
            rustix::process::umask(Mode::empty());
            Keeper { view: &plan.policy.view, host: &host, run: &run }
                .serve(&plan.policy.context.workspace, &requests)
        };
        i32::from(serve().is_err())
    })?;
    Ok(())
}

struct Keeper<'a> {
    view: &'a View,
    /// A mount namespace with the host's view, in which the keeper rests.
    host: &'a File,
    run: &'a File,
}

impl Keeper<'_> {
    fn serve(&self, workspace: &Path, requests: &Channel<i32, Request>) -> anyhow::Result<()> {
        let Some((Request::Begin, mut overlay)) = requests.receive()? else { return Ok(()) };
        if let Some(overlay) = overlay.pop() {
            attach(overlay, open_beneath(CWD, workspace)?, "")?;
        }
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        let events = AddWatchFlags::IN_CREATE
            | AddWatchFlags::IN_DELETE
            | AddWatchFlags::IN_MOVE
            | AddWatchFlags::IN_ONLYDIR;
        // A directory that the host does not have yet cannot be watched, and is mirrored one way.
        let watch = |directory: &Path| {
            Some((inotify.add_watch(directory, events).ok()?, directory.to_owned()))
        };
        let watched: HashMap<_, _> =
            self.view.mirrored_directories().into_keys().filter_map(watch).collect();
        // The host may have replaced one between its mounting and its watching.
        self.view.nodes.keys().for_each(|path| _ = self.sync(path));
        requests.send(&0, &[])?;

        loop {
            let mut ready =
                [PollFd::new(requests, PollFlags::IN), PollFd::new(&inotify, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
            for event in inotify.read_events().unwrap_or_default() {
                if let (Some(directory), Some(name)) = (watched.get(&event.wd), event.name) {
                    // The entry may be gone again already; its next event follows.
                    _ = self.sync(&directory.join(name));
                }
            }
            if !ready[0].revents().is_empty() {
                let Some((request, mut fds)) = requests.receive()? else { return Ok(()) };
                let outcome = self.carry_out(request, fds.pop());
                requests.send(&outcome.err().map_or(0, Errno::raw_os_error), &[])?;
            }
        }
    }

    fn carry_out(&self, request: Request, file: Option<OwnedFd>) -> rustix::io::Result<()> {
        let changed = match &request {
            Request::Begin => return Ok(()),
            Request::Create { path, mode, directory } => {
                let (parent, name) = self.writable(path)?;
                match directory {
                    true => rustix::fs::mkdirat(parent, name, Mode::from(*mode))?,
                    false => rustix::fs::mknodat(
                        parent,
                        name,
                        FileType::RegularFile,
                        Mode::from(*mode),
                        0,
                    )?,
                }
                path
            }
            Request::Remove { path, directory } => {
                let (parent, name) = self.writable(path)?;
                rustix::fs::unlinkat(
                    parent,
                    name,
                    if *directory { AtFlags::REMOVEDIR } else { AtFlags::empty() },
                )?;
                path
            }
            Request::Rename { from, to, flags } => {
                let ((from_parent, from_name), (to_parent, to_name)) =
                    (self.writable(from)?, self.writable(to)?);
                rustix::fs::renameat_with(
                    from_parent,
                    from_name,
                    to_parent,
                    to_name,
                    RenameFlags::from_bits_retain(*flags),
                )?;
                self.sync(Path::new(from))?;
                to
            }
            Request::Replace { path } => {
                let (parent, name) = self.writable(path)?;
                let mut source = File::from(file.ok_or(Errno::BADF)?);
                let mode = Mode::from(rustix::fs::fstat(&source)?.st_mode);
                broker::install(&parent, name, mode, &mut source)?;
                path
            }
        };
        self.sync(Path::new(changed))
    }

    /// The host's directory and the name of an entry that the run may change.
    fn writable<'p>(&self, path: &'p OsStr) -> rustix::io::Result<(OwnedFd, &'p OsStr)> {
        let path = Path::new(path);
        match (self.view.mirrored(path), path.parent(), path.file_name()) {
            (Some(true), Some(parent), Some(name)) => Ok((make_beneath(CWD, parent)?, name)),
            _ => Err(Errno::ROFS),
        }
    }

    /// Makes the run's entry at `path` the host's, if it is a mirrored one.
    fn sync(&self, path: &Path) -> rustix::io::Result<()> {
        let (Some(writable), Some(parent), Some(name)) =
            (self.view.mirrored(path), path.parent(), path.file_name())
        else {
            return Ok(());
        };
        // A symlink is refused here, and so is not mirrored.
        let tree = host_tree(path, writable).ok();
        let wanted = tree.as_ref().map(rustix::fs::fstat).transpose()?;
        let is_directory =
            |stat: &Stat| FileType::from_raw_mode(stat.st_mode) == FileType::Directory;

        setns(self.run, CloneFlags::CLONE_NEWNS).map_err(sys::from_nix)?;
        let replace = || {
            let parent = open_beneath(CWD, parent)?;
            let present = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW).ok();
            let identity = |stat: &Stat| (stat.st_dev, stat.st_ino);
            if present.as_ref().map(identity) == wanted.as_ref().map(identity) {
                return Ok(());
            }
            if let Some(present) = present {
                rustix::process::fchdir(&parent)?;
                // Either fails if the entry is no mount, and then it only has to be removed.
                _ = match is_directory(&present) && present.st_nlink > 0 {
                    true => make_beneath(CWD, Path::new(RETIRED))
                        .and_then(|retired| attach(open_beneath(CWD, path)?, retired, "")),
                    false => {
                        rustix::mount::unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
                    }
                };
                if wanted.as_ref().map(is_directory) != Some(is_directory(&present)) {
                    rustix::fs::unlinkat(
                        &parent,
                        name,
                        if is_directory(&present) { AtFlags::REMOVEDIR } else { AtFlags::empty() },
                    )?;
                }
            }
            let Some((tree, stat)) = tree.zip(wanted) else { return Ok(()) };
            make_mount_point(&parent, name, is_directory(&stat))?;
            attach(tree, &parent, name)
        };
        let outcome = replace();
        if setns(self.host, CloneFlags::CLONE_NEWNS).is_err() {
            // Every later path would be read in the wrong view.
            sys::process::exit(1);
        }
        outcome
    }
}
