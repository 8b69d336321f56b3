//! Where this kernel keeps the fields that the programs read.

use agent_run_matcher::event::Offsets;
use anyhow::{Context, Result};
use btf_rs::{Btf, Type};

pub fn read(raw: &[u8]) -> Result<Offsets> {
    let btf = Btf::from_bytes(raw).context("cannot parse the kernel's BTF")?;
    let of = |path: &str| {
        offset(&btf, path)
            .with_context(|| format!("this kernel has no {path}; use `--decider broker`"))
    };
    Ok(Offsets {
        file_path: of("file.f_path")?,
        file_inode: of("file.f_inode")?,
        file_mode: of("file.f_mode")?,
        file_flags: of("file.f_flags")?,
        inode_mode: of("inode.i_mode")?,
        mount_flags: of("vfsmount.mnt_flags")?,
        dentry_parent: of("dentry.d_parent")?,
        dentry_hashed: of("dentry.d_hash.pprev")?,
        binprm_filename: of("linux_binprm.filename")?,
        socket_type: of("socket.type")?,
        socket_sock: of("socket.sk")?,
        sock_net: of("sock.__sk_common.skc_net")?,
    })
}

/// `path` is a structure's name, then the members to go through.
fn offset(btf: &Btf, path: &str) -> Option<u32> {
    let mut names = path.split('.');
    let structure = btf
        .resolve_types_by_name(names.next()?)
        .ok()?
        .into_iter()
        .find(|it| matches!(it, Type::Struct(_)))?;
    let step = |(bits, within): (u32, Type), name| {
        member(btf, &within, name).map(|(more, found)| (bits + more, found))
    };
    names.try_fold((0, structure), step).map(|(bits, _)| bits / 8)
}

/// Looks inside anonymous structures and unions too, as C does.
fn member(btf: &Btf, within: &Type, name: &str) -> Option<(u32, Type)> {
    let (Type::Struct(fields) | Type::Union(fields)) = within else { return None };
    fields.members.iter().find_map(|field| {
        let kind = btf.resolve_chained_type(field).ok()?;
        match btf.resolve_name(field).unwrap_or_default() {
            found if found == name => Some((field.bit_offset(), kind)),
            found if found.is_empty() => {
                member(btf, &kind, name).map(|(bits, kind)| (field.bit_offset() + bits, kind))
            }
            _ => None,
        }
    })
}
