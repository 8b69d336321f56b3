//! What the eBPF programs and their loader tell each other.

use bytemuck::{Pod, Zeroable};

use crate::{Entry, LANES};

/// The kernel's limit on a path, with its closing zero byte. Longer paths are denied.
pub const PATH_MAX: usize = 4096;

/// What the kernel appends to the path of a file that has been unlinked.
pub const DELETED: &[u8] = b" (deleted)";

/// Byte offsets of kernel fields, read from the running kernel's BTF.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Offsets {
    pub file_path: u32,
    pub file_inode: u32,
    pub file_mode: u32,
    pub file_flags: u32,
    pub inode_mode: u32,
    pub mount_flags: u32,
    /// Of the `vfsmount` within a `mount`.
    pub mount_inner: u32,
    pub mount_namespace: u32,
    pub dentry_parent: u32,
    pub dentry_hashed: u32,
    pub binprm_filename: u32,
    pub socket_type: u32,
    pub socket_sock: u32,
    pub sock_net: u32,
}

/// A run that the programs confine.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    pub cgroup: u64,
    /// How many reports it has given rise to, delivered or not.
    pub reports: u64,
    /// The run's PID namespace, so that events carry the ids that the run sees.
    pub pid_namespace_device: u64,
    pub pid_namespace_inode: u64,
    /// The run's PID 1, as the host numbers it. It is the broker, and judges its own calls.
    pub broker: u32,
    /// Whose share of the tables it uses.
    pub owner: u32,
    /// How often it has been reloaded. A reload fills the half of `rules` that is not in force, and
    /// then changes this one word.
    pub generation: u32,
    pub rules: [Rules; 2],
    pub unused: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
    pub audit: u32,
    /// Whether a name that a program is called by is enough to deny it. Not if some entry lifts a
    /// denial by path: that takes the whole chain of links, which only the broker follows.
    pub judges_names: u32,
    pub start: [u32; LANES],
    /// For the loader, which can thus take over from one that has died.
    pub extents: [Extent; LANES],
}

/// Where in the tables a lane is: each pair is a first index and the one after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    pub digest: [u8; 32],
    pub cells: [u32; 2],
    pub matches: [u32; 2],
}

/// What a [`Denial`] is about.
pub mod hook {
    pub const READ: u16 = 0;
    pub const WRITE: u16 = 1;
    pub const EXEC: u16 = 2;
    /// The target is the `sockaddr` that was given.
    pub const CONNECT: u16 = 3;
    /// A Unix socket that belongs to another network namespace. There is no target.
    pub const UNIX: u16 = 4;
    /// An open that found nothing, at a path where the walls may be hiding a file of the host's.
    pub const MISSING: u16 = 5;
}

/// The head of a ring buffer record. The rest of the record is the target.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Denial {
    pub cgroup: u64,
    /// Of the rules that `entry` is one of.
    pub generation: u32,
    pub hook: u16,
    pub firm: u16,
    pub entry: Entry,
    pub pid: u32,
    pub program: [u8; 16],
}
