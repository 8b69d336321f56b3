//! Where this kernel keeps the fields that the programs read.

use agent_run_matcher::event::Offsets;
use anyhow::{Context, Result};

use super::btf::Btf;

pub fn read(raw: &[u8]) -> Result<Offsets> {
    let btf = Btf::parse(raw).context("cannot parse the kernel's BTF")?;
    let of = |path: &str| {
        btf.offset(path)
            .with_context(|| format!("this kernel has no {path}; use `--decider broker`"))
    };
    Ok(Offsets {
        file_path: of("file.f_path")?,
        file_inode: of("file.f_inode")?,
        file_mode: of("file.f_mode")?,
        file_flags: of("file.f_flags")?,
        inode_mode: of("inode.i_mode")?,
        mount_flags: of("vfsmount.mnt_flags")?,
        mount_inner: of("mount.mnt")?,
        mount_namespace: of("mount.mnt_ns")?,
        dentry_parent: of("dentry.d_parent")?,
        dentry_hashed: of("dentry.d_hash.pprev")?,
        binprm_filename: of("linux_binprm.filename")?,
        socket_type: of("socket.type")?,
        socket_sock: of("socket.sk")?,
        sock_net: of("sock.__sk_common.skc_net")?,
    })
}
