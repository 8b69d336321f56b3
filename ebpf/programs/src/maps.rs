//! State that is shared with the loader, which sizes the two tables.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use agent_run_matcher::event::Run;
use agent_run_matcher::{Cell, Matches, Tables};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};

/// `BPF_F_MMAPABLE`: the loader fills a table with one copy, not a system call per element.
const MAPPABLE: u32 = 1 << 10;

#[map]
static RUN: Array<Run> = Array::with_max_entries(1, MAPPABLE);
#[map]
static CELLS: Array<Cell> = Array::with_max_entries(1, MAPPABLE);
#[map]
static MATCHES: Array<Matches> = Array::with_max_entries(1, MAPPABLE);
#[map]
pub static DENIALS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);
/// How many denials could not be reported.
#[map]
static LOST: Array<u64> = Array::with_max_entries(1, 0);

/// The run, if the calling process is one that it confines.
#[inline(always)]
pub fn current_run() -> Option<&'static Run> {
    let run = RUN.get(0)?;
    // SAFETY: the helper takes no arguments.
    let inside = unsafe { bpf_get_current_cgroup_id() } == run.cgroup;
    (inside && (bpf_get_current_pid_tgid() >> 32) as u32 != run.broker).then_some(run)
}

#[inline(always)]
pub fn count_lost() {
    if let Some(lost) = LOST.get_ptr_mut(0) {
        // SAFETY: the pointer is to an aligned map value.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(lost, 1) };
    }
}

pub struct MapTables;

impl Tables for MapTables {
    #[inline(always)]
    fn cell(&self, index: u32) -> Cell {
        CELLS.get(index).copied().unwrap_or(Cell::VACANT)
    }

    #[inline(always)]
    fn matches(&self, index: u32) -> Option<&Matches> {
        MATCHES.get(index)
    }
}
