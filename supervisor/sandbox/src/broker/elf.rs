//! The one thing that the broker needs from an executable: the loader that the kernel will map.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libc::{Elf64_Ehdr as Header, Elf64_Phdr as Segment};

use super::caller::PATH_MAX;

pub fn read_at(file: &OwnedFd, offset: u64, len: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; len];
    let read = rustix::io::pread(file, &mut bytes[..], offset).ok()?;
    bytes.truncate(read);
    Some(bytes)
}

/// `head` is the beginning of `file`.
pub fn loader(file: &OwnedFd, head: &[u8]) -> Option<PathBuf> {
    macro_rules! field {
        ($bytes:expr, $of:ty, $name:ident, $kind:ty) => {
            <$kind>::from_le_bytes(*$bytes.get(std::mem::offset_of!($of, $name)..)?.first_chunk()?)
        };
    }
    head.strip_prefix(b"\x7fELF")?;
    let len = usize::from(field!(head, Header, e_phnum, u16)) * size_of::<Segment>();
    let segments = read_at(file, field!(head, Header, e_phoff, u64), len)?;
    let segment = segments
        .chunks(size_of::<Segment>())
        .find(|it| it.starts_with(&libc::PT_INTERP.to_le_bytes()))?;
    let len = PATH_MAX.min(field!(segment, Segment, p_filesz, u64) as usize);
    let name = read_at(file, field!(segment, Segment, p_offset, u64), len)?;
    Some(OsStr::from_bytes(name.split(|byte| *byte == 0).next()?).into())
}
