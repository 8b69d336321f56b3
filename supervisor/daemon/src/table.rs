//! Filling an array map with one copy.

use std::os::fd::AsFd;

use aya::maps::MapData;
use rustix::io::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// `map` is mappable, and its values, which are a multiple of 8 bytes long, add up to `content`.
pub fn fill(map: &MapData, content: &[u8]) -> Result<()> {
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
        munmap(memory, content.len())
    }
}
