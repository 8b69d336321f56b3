//! Filling an array map with one copy.

use std::os::fd::AsFd;

use anyhow::{Result, bail};
use aya::maps::Map;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// `map` is mappable, and its values, which are a multiple of 8 bytes long, add up to `content`.
pub fn fill(map: Option<&Map>, content: &[u8]) -> Result<()> {
    let Some(Map::Array(map)) = map else { bail!("the eBPF object lacks an array") };
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, is as long as `content`, and is not used after it is unmapped.
    unsafe {
        let memory = mmap(
            std::ptr::null_mut(),
            content.len(),
            access,
            MapFlags::SHARED,
            map.fd().as_fd(),
            0,
        )?;
        std::ptr::copy_nonoverlapping(content.as_ptr(), memory.cast(), content.len());
        Ok(munmap(memory, content.len())?)
    }
}
