//! Git rewrites its index whenever it looks at a work tree, as a shell's prompt does. Only what is
//! staged there counts as a change.

use std::path::Path;

use sha2::{Digest, Sha256};

use crate::Kind;
use crate::tree::Tree;

pub const PATH: &str = ".git/index";

const MAX_BYTES: u64 = 256 << 20;

/// A digest of each entry's mode, object, flags and name. `None` for any index but a whole one of
/// version 2 or 3 with SHA-1 names, and it then counts as any file does.
pub fn staged(tree: &Tree) -> Option<String> {
    const EXTENDED: u8 = 0x40;
    let index = tree.read(Path::new(PATH), Kind::File, MAX_BYTES).ok()?;
    let (b"DIRC\0\0\0\x02" | b"DIRC\0\0\0\x03", rest) = index.split_first_chunk()? else {
        return None;
    };
    let (count, mut rest) = rest.split_first_chunk()?;
    let mut digest = Sha256::new();
    for _ in 0..u32::from_be_bytes(*count) {
        let name = if rest.get(60)? & EXTENDED == 0 { 62 } else { 64 };
        let end = name + rest.get(name..)?.iter().position(|byte| *byte == 0)?;
        digest.update(&rest[24..28]);
        digest.update(&rest[40..=end]);
        rest = rest.get((end + 1).next_multiple_of(8)..)?;
    }
    // An extension whose name starts with a capital is only a cache.
    while let Some((&[b'A'..=b'Z', _, _, _, a, b, c, d], after)) =
        rest.split_first_chunk().filter(|_| rest.len() > 20)
    {
        rest = after.get(u32::from_be_bytes([a, b, c, d]) as usize..)?;
    }
    (rest.len() == 20).then(|| hex::encode(digest.finalize()))
}
