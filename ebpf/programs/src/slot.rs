//! Scratch memory for one decision, since a path does not fit on the eBPF stack.
//!
//! A hook stays on its CPU but can be preempted, so one buffer per CPU could be overwritten
//! between reading a path and judging it. Each CPU has several, and a hook claims one.

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering, atomic_xchg};
use core::ptr::write_volatile;

use agent_run_matcher::event::{DELETED, Denial, PATH_MAX};
use agent_run_matcher::{Ruling, Walk};
use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;

use crate::kernel::{self, File};
use crate::maps::{self, Confined, MapTables};

const SLOTS_PER_CPU: u32 = 32;

#[map]
static SLOTS: PerCpuArray<Slot> = PerCpuArray::with_max_entries(SLOTS_PER_CPU, 0);

#[repr(C)]
pub struct Slot {
    claimed: u64,
    len: u64,
    walk: Walk,
    /// `denial` and `target` are adjacent, and leave as one record.
    denial: Denial,
    target: [u8; PATH_MAX],
}

impl Slot {
    #[inline(always)]
    pub fn with<T>(work: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        // SAFETY: a claimed slot is this hook's alone until it is released below.
        let slot = unsafe { &mut *claim()? };
        let result = work(slot);
        // SAFETY: as above. Only this CPU reads the flag, so a plain store releases it.
        unsafe { write_volatile(&raw mut slot.claimed, 0) };
        Some(result)
    }

    /// Takes the length from a helper that returns it with the zero byte, or an error.
    #[inline(always)]
    fn set_len(&mut self, returned: i64) -> bool {
        self.len = (returned - 1).max(0) as u64;
        returned > 0
    }

    #[inline(always)]
    pub fn read_file_path(&mut self, file: File) -> bool {
        let buffer = self.target.as_mut_ptr().cast();
        // SAFETY: the buffer has the stated size.
        let returned = unsafe { helpers::bpf_d_path(file.path() as _, buffer, PATH_MAX as u32) };
        let found = self.set_len(returned);
        // The dentry can be unlinked at any moment, so the text must agree with it.
        if file.is_unlinked() && self.ends_with_deleted() {
            self.len -= DELETED.len() as u64;
        }
        found
    }

    #[inline(always)]
    fn ends_with_deleted(&self) -> bool {
        let start = (self.len as usize).wrapping_sub(DELETED.len());
        (0..DELETED.len()).all(|at| self.target[start.wrapping_add(at) % PATH_MAX] == DELETED[at])
    }

    /// The called name may be relative. Behind `//` it matches rules on names, and none on paths.
    #[inline(always)]
    pub fn read_called_name(&mut self, binprm: u64) {
        self.set_target(b"//");
        let buffer = self.target[2..].as_mut_ptr().cast();
        let name = kernel::called_name(binprm).cast();
        // SAFETY: the buffer has the stated size, and the helper checks the source.
        let returned =
            unsafe { helpers::bpf_probe_read_kernel_str(buffer, PATH_MAX as u32 - 2, name) };
        self.set_len(returned + 2);
    }

    #[inline(always)]
    pub fn read_absolute_user_path(&mut self, path: u64) -> bool {
        let buffer = self.target.as_mut_ptr().cast();
        // SAFETY: the buffer has the stated size, and the helper checks the source.
        let returned =
            unsafe { helpers::bpf_probe_read_user_str(buffer, PATH_MAX as u32, path as _) };
        self.set_len(returned) && self.target[0] == b'/'
    }

    #[inline(always)]
    pub fn set_target<const N: usize>(&mut self, target: &[u8; N]) {
        self.target[..N].copy_from_slice(target);
        self.len = N as u64;
    }

    #[inline(always)]
    pub fn walk(&mut self, run: &Confined) -> &Walk {
        self.walk = Walk::new(run.rules.start);
        let mut context: *mut Slot = self;
        // SAFETY: `step` gets the address of `context`, which outlives the loop.
        unsafe { helpers::bpf_loop(self.len as u32, step as _, (&raw mut context).cast(), 0) };
        self.walk.finish(&MapTables);
        &self.walk
    }

    #[inline(always)]
    pub fn report(&mut self, run: &Confined, hook: u16, ruling: Ruling) {
        let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
        let (device, inode) = (run.run.pid_namespace_device, run.run.pid_namespace_inode);
        let program = self.denial.program.as_mut_ptr().cast();
        // SAFETY: both buffers have the stated sizes.
        unsafe {
            helpers::bpf_get_ns_current_pid_tgid(device, inode, &mut ids, size_of_val(&ids) as u32);
            helpers::bpf_get_current_comm(program, size_of_val(&self.denial.program) as u32);
        }
        self.denial.cgroup = run.run.cgroup;
        self.denial.generation = run.generation;
        self.denial.hook = hook;
        self.denial.entry = ruling.entry;
        self.denial.firm = ruling.firm.into();
        self.denial.pid = ids.tgid;

        let len = size_of::<Denial>() + self.len as usize % PATH_MAX;
        // SAFETY: the range lies within `denial` and `target`, which are adjacent and initialised.
        let record = unsafe { core::slice::from_raw_parts((&raw const self.denial).cast(), len) };
        run.count_report();
        _ = maps::DENIALS.output::<[u8]>(record, 0);
    }
}

/// A free slot of this CPU, now claimed.
#[inline(always)]
fn claim() -> Option<*mut Slot> {
    let mut index = SLOTS_PER_CPU;
    // SAFETY: `try_claim` gets the address of `index`, which outlives the loop.
    unsafe { helpers::bpf_loop(SLOTS_PER_CPU, try_claim as _, (&raw mut index).cast(), 0) };
    SLOTS.get_ptr_mut(index)
}

extern "C" fn try_claim(index: u32, claimed: *mut c_void) -> i64 {
    let Some(slot) = SLOTS.get_ptr_mut(index) else { return 1 };
    // SAFETY: `slot` is an aligned map value, and `claimed` is what `claim` passed.
    unsafe {
        if atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(&raw mut (*slot).claimed, 1) != 0 {
            return 0;
        }
        *claimed.cast() = index;
    }
    1
}

extern "C" fn step(index: u32, context: *mut c_void) -> i64 {
    // SAFETY: `context` is what `Slot::walk` passed.
    let slot = unsafe { &mut **context.cast::<*mut Slot>() };
    slot.walk.step(&MapTables, slot.target[index as usize % PATH_MAX]);
    0
}
