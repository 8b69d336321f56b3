//! Building the run's root from its [`View`].

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use agent_run_policy::view::{Ground, Node, View};
use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, UnmountFlags,
};

use super::mounts::{
    NO_DEVICES, READ_ONLY, attach, clone_tree, file_system, host_tree, make_beneath,
    make_mount_point, open_beneath,
};
use crate::broker::through_proc;

/// User 0 can write to these with no capability.
const KERNEL_SETTINGS: [&str; 5] = ["sys", "sysrq-trigger", "irq", "bus", "fs"];

pub fn detach_from_host() -> Result<()> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private)
        .context("cannot detach the run's mounts from the host's")
}

/// Covers the workspace in our copy of the host's mounts, so that every grant in or above it gets
/// the overlay. Returns another mount of it, for the keeper.
pub fn overlay(workspace: &Path, [upper, work]: &[PathBuf; 2]) -> Result<OwnedFd> {
    let context = rustix::mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)
        .context("--review needs overlayfs; as root, run `modprobe overlay`")?;
    // By descriptor, since a path could hold the characters that separate the options.
    let lower = open_beneath(CWD, workspace)?;
    let (upper, work) = (OwnedFd::from(File::open(upper)?), OwnedFd::from(File::open(work)?));
    for (key, layer) in [("lowerdir", &lower), ("upperdir", &upper), ("workdir", &work)] {
        rustix::mount::fsconfig_set_string(&context, key, through_proc(layer))?;
    }
    rustix::mount::fsconfig_set_flag(&context, "userxattr")?;
    rustix::mount::fsconfig_create(&context).context(
        "cannot lay an overlay on the workspace; nothing may be mounted inside it, and XDG_STATE_HOME \
         must be on a local file system that is no overlay itself",
    )?;
    attach(
        rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, NO_DEVICES)?,
        &lower,
        "",
    )?;
    Ok(host_tree(workspace, true)?)
}

/// Builds the root and moves into it.
pub fn build(view: &View, stores: Vec<OwnedFd>) -> Result<()> {
    let stores =
        stores.iter().map(|store| fs::read(through_proc(store))).collect::<std::io::Result<_>>()?;
    let scaffold = file_system("tmpfs", &[("mode", "755")], NO_DEVICES)
        .context("cannot make the run's root")?;
    // Taken first, as a later copy would include the scaffold.
    let granted = match view.nodes.get(Path::new("/")) {
        Some(Node::Host { writable, .. }) => {
            Some(host_tree(Path::new("/"), *writable).context("cannot place / in the run")?)
        }
        _ => None,
    };
    // Lookups from the host's `/` start beneath these mounts, so they still find the host's files.
    attach(&scaffold, CWD, "/")?;
    granted.iter().try_for_each(|tree| attach(tree, &scaffold, ""))?;
    let builder =
        Builder { view, root: granted.as_ref().unwrap_or(&scaffold), scaffold: &scaffold, stores };
    let mut latest = None;
    for (path, node) in &view.nodes {
        builder.place(path, node, &mut latest).with_context(|| match node {
            Node::Proc => {
                "cannot mount /proc, as happens in a container that masks parts of it; with \
                           Docker, add `--security-opt systempaths=unconfined`"
                    .into()
            }
            Node::Cache { source } => {
                format!("cannot keep the cache {} at {}", path.display(), source.display())
            }
            _ => format!("cannot place {} in the run", path.display()),
        })?;
    }

    rustix::process::fchdir(builder.root)?;
    // The old root ends up stacked on the new one, with the scaffold on top if that is not the new one.
    rustix::process::pivot_root(".", ".").context("cannot enter the run's root")?;
    for _ in 0..1 + usize::from(granted.is_some()) {
        rustix::mount::unmount(".", UnmountFlags::DETACH).context("cannot drop the host's root")?;
    }
    rustix::process::chdir(&view.cwd)
        .with_context(|| format!("cannot enter {}", view.cwd.display()))
}

struct Builder<'a> {
    view: &'a View,
    scaffold: &'a OwnedFd,
    /// The scaffold, unless the host's own root is granted and covers it.
    root: &'a OwnedFd,
    /// By [`agent_run_policy::view::Store`].
    stores: Vec<Vec<u8>>,
}

struct Parent<'a> {
    path: &'a Path,
    fd: OwnedFd,
    ground: Ground,
}

impl Builder<'_> {
    /// `latest` is the directory of the node before, which is often this one's too.
    fn place<'p>(
        &self,
        path: &'p Path,
        node: &Node,
        latest: &mut Option<Parent<'p>>,
    ) -> Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        latest.take_if(|it| it.path.as_os_str() != parent.as_os_str());
        let Parent { fd, ground, .. } = match latest {
            Some(same) => same,
            None => {
                let ground = self.view.ground(path);
                let open = if ground == Ground::Host { open_beneath } else { make_beneath };
                latest.insert(Parent { path: parent, fd: open(self.root, parent)?, ground })
            }
        };
        self.place_in(fd, *ground, (path, name), node)
    }

    fn place_in(
        &self,
        parent: &OwnedFd,
        ground: Ground,
        at @ (path, name): (&Path, &OsStr),
        node: &Node,
    ) -> Result<()> {
        let mount_point = |directory: bool| match ground {
            Ground::Host => Ok(()),
            // It outlives the grant, and must then be a file like any other.
            Ground::Cache if !directory => seed(parent, name, b""),
            _ => Ok(make_mount_point(parent, name, directory)?),
        };

        let (tree, directory) = match node {
            Node::Directory => return mount_point(true),
            Node::Link { .. } if ground == Ground::Host => return Ok(()),
            Node::Link { target } => return Ok(rustix::fs::symlinkat(target, parent, name)?),
            Node::Authorities(store) => {
                let content = self
                    .stores
                    .get(*store as usize)
                    .context("the gateway has no authority")?
                    .clone();
                return self.place_in(parent, ground, at, &Node::Text { content });
            }
            Node::Text { content } if ground == Ground::Host => {
                (self.text_mount(path, content)?, false)
            }
            Node::Text { content } => return write_new(parent, name, content),
            Node::Seed { content } => return seed(parent, name, content),
            Node::OwnProgram => match own_program() {
                Ok(tree) => (tree, false),
                // It has just been upgraded, or the run's user cannot reach it. A run works without.
                Err(_) => return Ok(()),
            },
            Node::Empty { writable } if ground == Ground::Scaffold => {
                mount_point(true)?;
                return Ok(rustix::fs::chmodat(
                    parent,
                    name,
                    Mode::from(empty_mode(path, *writable)),
                    AtFlags::empty(),
                )?);
            }
            Node::Empty { writable } => {
                let mode = format!("{:o}", empty_mode(path, *writable));
                (file_system("tmpfs", &[("mode", &mode)], NO_DEVICES)?, true)
            }
            Node::Host { writable, directory } => (host_tree(path, *writable)?, *directory),
            // A device works on a read-only mount, and its mode and owner then cannot change.
            Node::Device { .. } => (clone_tree(CWD, path, READ_ONLY)?, false),
            Node::Cache { source } if let Ok(tree) = host_tree(&source.join("."), true) => {
                (tree, true)
            }
            Node::Cache { source } => {
                // A service's user often has no HOME to keep it in, and a run works as well without.
                if DirBuilder::new().recursive(true).mode(0o700).create(source).is_err() {
                    return self.place_in(parent, ground, at, &Node::Empty { writable: true });
                }
                (host_tree(&source.canonicalize()?, true)?, true)
            }
            Node::Terminals => (
                file_system(
                    "devpts",
                    &[("ptmxmode", "666"), ("mode", "600")],
                    MountAttrFlags::MOUNT_ATTR_NOSUID,
                )?,
                true,
            ),
            Node::Proc => {
                (file_system("proc", &[], NO_DEVICES | MountAttrFlags::MOUNT_ATTR_NOEXEC)?, true)
            }
        };
        mount_point(directory)?;
        attach(&tree, parent, name)?;
        if *node == Node::Proc && rustix::process::getuid().is_root() {
            for name in KERNEL_SETTINGS {
                match clone_tree(&tree, Path::new(name), READ_ONLY) {
                    Err(Errno::NOENT) => {}
                    settings => attach(settings?, &tree, name)?,
                }
            }
        }
        Ok(())
    }

    /// A mount of one file that holds `content`.
    fn text_mount(&self, path: &Path, content: &[u8]) -> Result<OwnedFd> {
        // A mount cannot be made from an unlinked file, so this one lives where /proc will cover it.
        let directory =
            make_beneath(self.scaffold, &Path::new("/proc").join(path.strip_prefix("/")?))?;
        write_new(&directory, "text".as_ref(), content)?;
        Ok(clone_tree(&directory, Path::new("text"), READ_ONLY)?)
    }
}

fn own_program() -> std::io::Result<OwnedFd> {
    Ok(host_tree(&std::env::current_exe()?, false)?)
}

fn empty_mode(path: &Path, writable: bool) -> u32 {
    let shared = ["/tmp", "/var/tmp", "/dev/shm"].iter().any(|it| path == Path::new(it));
    if writable && shared { 0o1777 } else { 0o755 }
}

/// Leaves what is there.
fn seed(directory: &OwnedFd, name: &OsStr, content: &[u8]) -> Result<()> {
    match write_new(directory, name, content) {
        Err(error) if error.downcast_ref() == Some(&Errno::EXIST) => Ok(()),
        written => written,
    }
}

fn write_new(directory: &OwnedFd, name: &OsStr, content: &[u8]) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(File::from(openat(directory, name, flags, Mode::from(0o644))?).write_all(content)?)
}
