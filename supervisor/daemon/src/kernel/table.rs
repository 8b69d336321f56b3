//! Writing to part of an array map with no system call for each element.

use std::os::fd::AsFd;

use anyhow::Result;
use aya::maps::MapData;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

const PAGE: usize = 4096;

/// Maps the `words` from byte `offset`. The map is mappable, and its values are a multiple of 8 long.
fn mapped<T>(
    map: &MapData,
    offset: usize,
    words: usize,
    work: impl FnOnce(*mut u32) -> T,
) -> Result<T> {
    let (skipped, access) = (offset % PAGE, ProtFlags::READ | ProtFlags::WRITE);
    let (len, first) = (skipped + 4 * words, (offset - skipped) as u64);
    // SAFETY: the mapping is new, holds the range, and is not used after it is unmapped.
    unsafe {
        let memory =
            mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, map.fd().as_fd(), first)?;
        let result = work(memory.byte_add(skipped).cast());
        munmap(memory, len)?;
        Ok(result)
    }
}

/// A program that runs meanwhile sees each word either as it was or as it will be.
pub fn write(map: &MapData, offset: usize, content: &[u32]) -> Result<()> {
    mapped(map, offset, content.len(), |words| {
        for (index, word) in content.iter().enumerate() {
            // SAFETY: `mapped` gives as many aligned words as `content` has.
            unsafe { words.add(index).write_volatile(*word) }
        }
    })
}

pub fn read(map: &MapData, offset: usize, content: &mut [u32]) -> Result<()> {
    mapped(map, offset, content.len(), |words| {
        for (index, word) in content.iter_mut().enumerate() {
            // SAFETY: as above.
            *word = unsafe { words.add(index).read_volatile() }
        }
    })
}
