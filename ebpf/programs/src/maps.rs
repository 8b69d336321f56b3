//! State that is shared with the loader, which sizes the maps.

use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::ptr::read_volatile;

use agent_run_matcher::event::{Rules, Run};
use agent_run_matcher::{Cell, Matches, Tables};
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::helpers::generated::bpf_get_current_cgroup_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};

/// `BPF_F_MMAPABLE`: the loader fills a table with one copy, not a system call per element.
const MAPPABLE: u32 = 1 << 10;

/// From a cgroup to its place in `RUNS`.
#[map]
static PLACES: HashMap<u64, u32> = HashMap::with_max_entries(1, 0);
#[map]
static RUNS: Array<Run> = Array::with_max_entries(1, MAPPABLE);
#[map]
static CELLS: Array<Cell> = Array::with_max_entries(1, MAPPABLE);
#[map]
static MATCHES: Array<Matches> = Array::with_max_entries(1, MAPPABLE);
#[map]
pub static DENIALS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

/// The calling process's run, with the rules that are in force for this one decision.
pub struct Confined {
    pub run: &'static Run,
    pub rules: &'static Rules,
    pub generation: u32,
    reports: *mut u64,
}

impl Confined {
    #[inline(always)]
    pub fn current() -> Option<Confined> {
        // SAFETY: the helper takes no arguments. A cgroup's place is given up only once it is empty.
        let place = unsafe { *PLACES.get(&bpf_get_current_cgroup_id())? };
        let pointer = RUNS.get_ptr_mut(place)?;
        // SAFETY: the pointer is to a map value, which outlives the program.
        let (run, generation, reports) = unsafe {
            (
                &*pointer,
                read_volatile(&raw const (*pointer).generation),
                &raw mut (*pointer).reports,
            )
        };
        let rules = if generation & 1 == 0 { &run.rules[0] } else { &run.rules[1] };
        let is_broker = (bpf_get_current_pid_tgid() >> 32) as u32 == run.broker;
        (!is_broker).then_some(Confined { run, rules, generation, reports })
    }

    /// Whoever hears fewer reports than are counted here knows how many were lost.
    #[inline(always)]
    pub fn count_report(&self) {
        // SAFETY: the pointer is to an aligned map value.
        unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(self.reports, 1) };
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
