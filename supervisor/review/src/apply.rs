//! Preparing an apply: all that is new is first made in a staging directory in the workspace, so that
//! what follows is only renames.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};

use crate::change::is_directory;
use crate::steps::{Plan, Step, slot};
use crate::tree::Tree;
use crate::{Change, Entry, Kind, Review};

impl Review {
    /// Makes all of `changes`, which are in the order of [`Review::changes`], or none.
    pub fn apply(&self, changes: &[Change]) -> Result<()> {
        let ([host, upper], name) = (self.trees()?, self.staging());
        rustix::fs::mkdirat(&host.0, &name, Mode::RWXU).context("cannot write to the workspace")?;
        let prepare = || {
            let staging = host.subtree(&name)?;
            let plan = stage(changes, &upper, &staging)?;
            rustix::fs::syncfs(&staging.0)?;
            self.commit_to(&plan)?;
            anyhow::Ok((plan, staging))
        };
        let (plan, staging) =
            prepare().inspect_err(|_| _ = self.tidy()).context("nothing was applied")?;
        self.carry_out(&plan, &host, &staging)?.context("nothing was applied")
    }
}

fn stage(changes: &[Change], upper: &Tree, staging: &Tree) -> Result<Plan> {
    let (modes, replaced): (Vec<_>, Vec<_>) =
        changes.iter().partition(|it| is_directory(it.before) && is_directory(it.after));
    let take = |it: &Change| Some((it.path.clone().into(), Step::Take(it.before?)));
    let put = |it: &Change| Some((it.path.clone().into(), Step::Put(it.after?)));
    // A file that is replaced is missing only between two steps.
    let goes_first = |it: &Change| it.after.is_none() || is_directory(it.before);
    let mut plan: Plan =
        replaced.iter().rev().filter(|it| goes_first(it)).filter_map(|it| take(it)).collect();
    plan.extend(
        replaced.iter().flat_map(|it| [take(it).filter(|_| !goes_first(it)), put(it)]).flatten(),
    );

    let mut puts: Vec<_> =
        plan.iter_mut().enumerate().filter(|(_, it)| matches!(it.1, Step::Put(_))).collect();
    puts.sort_by_key(|(_, (_, step))| step.entry().modified);
    for (number, (path, step)) in puts {
        let (path, name) = (Path::new(path), slot(number));
        copy(upper, path, step.entry(), staging, &name)
            .with_context(|| format!("cannot copy {}", path.display()))?;
        *step = Step::Put(staging.entry(&name)?.context("the staging directory was changed")?);
    }
    let mode =
        |it: &&Change| Some((it.path.clone().into(), Step::Mode(it.before?, it.after?.mode)));
    plan.extend(modes.iter().filter_map(mode));
    Ok(plan)
}

fn copy(upper: &Tree, path: &Path, entry: Entry, staging: &Tree, name: &Path) -> Result<()> {
    let (to, private) = (&staging.0, Mode::RUSR | Mode::WUSR);
    match entry.kind {
        Kind::Directory => rustix::fs::mkdirat(to, name, Mode::RWXU)?,
        Kind::Symlink => rustix::fs::symlinkat(
            OsStr::from_bytes(&upper.read(path, Kind::Symlink, 0)?),
            to,
            name,
        )?,
        Kind::Fifo | Kind::Other => rustix::fs::mknodat(to, name, FileType::Fifo, private, 0)?,
        Kind::File => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut copy = File::from(rustix::fs::openat(to, name, flags, private)?);
            let mut original = upper.file(path)?;
            std::io::copy(&mut original, &mut copy)?;
            copy_attributes(&original, &copy);
        }
    }
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(entry.owner.0), Gid::from_raw(entry.owner.1));
        rustix::fs::chownat(to, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    if entry.kind != Kind::Symlink {
        rustix::fs::chmodat(to, name, Mode::from(entry.mode), AtFlags::empty())?;
    }
    // Newer than whatever the user has built meanwhile, and in the agent's order.
    let now = Timestamp::now();
    let time = Timespec { tv_sec: now.as_second(), tv_nsec: now.subsec_nanosecond().into() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(to, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Those that the workspace's file system takes.
fn copy_attributes(from: &File, to: &File) {
    const LARGEST: usize = 1 << 16;
    let len = rustix::fs::flistxattr(from, &mut [0_u8; 0]).unwrap_or(0);
    let mut names = vec![0; len];
    _ = rustix::fs::flistxattr(from, &mut names);
    let is_wanted = |name: &&[u8]| {
        name.starts_with(b"system.posix_acl")
            || (name.starts_with(b"user.") && !name.starts_with(b"user.overlay."))
    };
    for name in names.split(|byte| *byte == 0).filter(is_wanted) {
        let mut value = vec![0; LARGEST];
        _ = rustix::fs::fgetxattr(from, name, &mut value)
            .and_then(|len| rustix::fs::fsetxattr(to, name, &value[..len], XattrFlags::empty()));
    }
}
