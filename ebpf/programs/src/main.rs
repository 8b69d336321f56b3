//! The eBPF decider. Each hook returns at once for a process outside the runs' cgroups.

#![no_std]
#![no_main]
#![allow(internal_features)]
#![feature(core_intrinsics)]

mod kernel;
mod maps;
mod slot;

use agent_run_matcher::event::hook;
use agent_run_matcher::{Access, Entry, Ruling};
use aya_ebpf::macros::{fexit, lsm};
use aya_ebpf::programs::{FExitContext, LsmContext};
use aya_log_ebpf::warn;

use kernel::{Address, File};
use maps::Confined;
use slot::Slot;

const ALLOW: i32 = 0;
const EACCES: i32 = -13;
const ENOENT: i64 = -2;
const PROT_EXEC: u64 = 4;

/// The denial of something that no rule can allow.
const REFUSED: Ruling = Ruling::deny(Entry::NONE, true);

#[lsm(hook = "file_open")]
pub fn file_open(ctx: LsmContext) -> i32 {
    confine(&ctx, 1, |run| {
        let file = File::new(ctx.arg(0));
        let hook = match (file.opened_to_execute(), file.opened_to_write()) {
            (true, _) => hook::EXEC,
            (false, true) => hook::WRITE,
            (false, false) => hook::READ,
        };
        judge_file(&ctx, run, file, hook)
    })
}

/// Code can be mapped from a descriptor that `file_open` never saw, such as an inherited one.
#[lsm(hook = "mmap_file")]
pub fn mmap_file(ctx: LsmContext) -> i32 {
    confine(&ctx, 4, |run| {
        let file = File::new(ctx.arg(0));
        if ctx.arg::<u64>(2) & PROT_EXEC == 0 || file.is_null() {
            return ALLOW;
        }
        judge_file(&ctx, run, file, hook::EXEC)
    })
}

/// `file_open` has judged the file itself. This judges the name it was called by, which is all
/// that tells the programs of a multi-call binary apart.
#[lsm(hook = "bprm_check_security")]
pub fn bprm_check_security(ctx: LsmContext) -> i32 {
    confine(&ctx, 1, |run| {
        if run.rules.judges_names == 0 {
            return ALLOW;
        }
        Slot::with(|slot| {
            slot.read_called_name(ctx.arg(0));
            match slot.walk(run).program_denial() {
                Some(denial) => deny(run, slot, hook::EXEC, denial),
                None => ALLOW,
            }
        })
        .unwrap_or(EACCES)
    })
}

/// The broker makes every connection that leaves the run, so the run's own stay on its loopback.
#[lsm(hook = "socket_connect")]
pub fn socket_connect(ctx: LsmContext) -> i32 {
    confine(&ctx, 3, |run| {
        let address = Address::read(ctx.arg(1));
        if !kernel::is_stream(ctx.arg(0)) || !address.leaves_loopback() {
            return ALLOW;
        }
        refuse(run, hook::CONNECT, address.bytes())
    })
}

#[lsm(hook = "unix_stream_connect")]
pub fn unix_stream_connect(ctx: LsmContext) -> i32 {
    confine(&ctx, 3, |run| judge_unix(run, ctx.arg(0), ctx.arg(1)))
}

#[lsm(hook = "unix_may_send")]
pub fn unix_may_send(ctx: LsmContext) -> i32 {
    confine(&ctx, 2, |run| judge_unix(run, kernel::sock(ctx.arg(0)), kernel::sock(ctx.arg(1))))
}

/// No LSM hook sees an open that finds nothing, yet that is how a hidden file fails. This program
/// only reports: the supervisor looks whether the host has a file there.
#[fexit(function = "do_sys_openat2")]
pub fn open_failed(ctx: FExitContext) -> i32 {
    if ctx.ret::<i32>().map(i64::from) == Ok(ENOENT)
        && let Some(run) = &Confined::current()
    {
        Slot::with(|slot| {
            if slot.read_absolute_user_path(ctx.arg(1)) {
                let walk = slot.walk(run);
                let ruling = walk.ruling(Access::Read, false);
                if walk.in_scratch() || !ruling.allowed {
                    slot.report(run, hook::MISSING, ruling);
                }
            }
        });
    }
    0
}

/// Runs `judge` for the run's processes. The argument after a hook's own is the verdict of the
/// programs before this one, which must stand.
#[inline(always)]
fn confine(ctx: &LsmContext, arguments: usize, judge: impl FnOnce(&Confined) -> i32) -> i32 {
    if ctx.arg::<i32>(arguments) != ALLOW {
        return EACCES;
    }
    Confined::current().as_ref().map_or(ALLOW, judge)
}

#[inline(always)]
fn judge_file(ctx: &LsmContext, run: &Confined, file: File, hook: u16) -> i32 {
    if file.is_directory() || file.has_no_path() {
        return ALLOW;
    }
    let verdict = Slot::with(|slot| {
        if !slot.read_file_path(file) {
            return if file.is_in_a_layer() { ALLOW } else { deny(run, slot, hook, REFUSED) };
        }
        let access = if hook == hook::WRITE { Access::Write } else { Access::Read };
        let ruling = slot.walk(run).ruling(access, file.is_program());
        // Where a policy asks, the broker sees every open, and has had the answer by now.
        if ruling.is_possible() || file.is_in_a_layer() {
            ALLOW
        } else {
            deny(run, slot, hook, ruling)
        }
    });
    // As a call, this would pass a register that was never set, which the verifier refuses.
    let Some(verdict) = verdict else {
        warn!(ctx, "no scratch slot is free on this CPU: an open is denied unjudged");
        run.count_report();
        return EACCES;
    };
    verdict
}

/// A socket that the run made lives in the run's network namespace, wherever its file is.
#[inline(always)]
fn judge_unix(run: &Confined, ours: u64, theirs: u64) -> i32 {
    if kernel::network_of(ours) == kernel::network_of(theirs) {
        ALLOW
    } else {
        refuse(run, hook::UNIX, &[])
    }
}

#[inline(always)]
fn refuse<const N: usize>(run: &Confined, hook: u16, target: &[u8; N]) -> i32 {
    Slot::with(|slot| {
        slot.set_target(target);
        slot.report(run, hook, REFUSED);
    })
    .unwrap_or_else(|| run.count_report());
    EACCES
}

#[inline(always)]
fn deny(run: &Confined, slot: &mut Slot, hook: u16, ruling: Ruling) -> i32 {
    slot.report(run, hook, ruling);
    if ruling.blocks(run.rules.audit != 0) { EACCES } else { ALLOW }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program in which this is reachable.
    loop {}
}

/// The kernel lets only programs under a GPL-compatible licence attach to LSM hooks.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
