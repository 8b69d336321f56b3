//! Loading and attaching the programs.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use aya::programs::links::FdLink;
use aya::programs::{FExit, Lsm};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_log::EbpfLogger;

use super::pins::Pins;
use super::{Capacity, Diagnostics, OBJECT, offsets};

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
const ACTIVE_MODULES: &str = "/sys/kernel/security/lsm";

/// Each is also the name of its program.
const HOOKS: [&str; 6] = [
    "file_open",
    "mmap_file",
    "bprm_check_security",
    "socket_connect",
    "unix_stream_connect",
    "unix_may_send",
];

/// In the order of their pinning, after the programs: whoever finds the last has found everything.
pub const MAPS: [&str; 5] = ["PLACES", "RUNS", "CELLS", "MATCHES", "DENIALS"];

/// Why the programs are not worth trying here, judging by what is cheap to see.
pub fn check_host() -> Result<()> {
    require_root()?;
    let Ok(active) = fs::read_to_string(ACTIVE_MODULES) else {
        bail!(
            "{ACTIVE_MODULES} is missing, so the BPF LSM is not known to be active; mount securityfs there, or try `--decider ebpf`"
        );
    };
    let active = active.trim();
    ensure!(
        active.split(',').any(|it| it == "bpf"),
        "the BPF LSM is not active; boot with `lsm={active},bpf`"
    );
    Ok(())
}

fn require_root() -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "loading eBPF programs takes root; install the daemon, or run `sudo agent-run --user \"$USER\" ...`"
    );
    Ok(())
}

/// Leaves the programs attached, and them and their maps pinned under `name`.
pub fn load(name: &str, capacity: Capacity) -> Result<(Pins, Diagnostics)> {
    require_root()?;
    let raw = fs::read(KERNEL_BTF).with_context(|| {
        format!("cannot read {KERNEL_BTF}; use a kernel built with CONFIG_DEBUG_INFO_BTF")
    })?;
    let btf = Btf::parse(&raw, aya::Endianness::default())?;
    let offsets = offsets::read(&raw)?;
    let mut ebpf = EbpfLoader::new()
        .btf(&btf)
        .override_global("OFFSETS", bytemuck::bytes_of(&offsets), true)
        .map_max_entries("PLACES", capacity.runs)
        .map_max_entries("RUNS", capacity.runs)
        .map_max_entries("CELLS", capacity.cells)
        .map_max_entries("MATCHES", capacity.matches)
        .load(OBJECT)
        .context("cannot create the eBPF maps")?;

    let mut links = Vec::new();
    for hook in HOOKS {
        let link = attach(&mut ebpf, hook, &btf).with_context(|| {
            format!("the kernel refuses the eBPF program for {hook}; it needs CONFIG_BPF_LSM, and `bpf` in its `lsm=` list")
        })?;
        links.push((hook, link));
    }
    // This one only explains denials, so a kernel that has no such function does without.
    match watch_failed_opens(&mut ebpf, &btf) {
        Ok(link) => links.push(("open_failed", link)),
        Err(error) => log::warn!("opens of hidden files will not be recorded: {error:#}"),
    }
    // Only now, so that a kernel which refuses the programs is left as it was.
    super::sweep();
    let pins = Pins::claim(name)?;
    for (name, link) in links {
        link.pin(pins.directory.join(name)).context("cannot pin the eBPF programs")?;
    }
    for name in MAPS {
        let map = ebpf.map(name).with_context(|| format!("no map {name}"))?;
        map.pin(pins.directory.join(name)).context("cannot pin the eBPF maps")?;
    }
    Ok((pins, EbpfLogger::init(&mut ebpf)?))
}

fn attach(ebpf: &mut Ebpf, hook: &str, btf: &Btf) -> Result<FdLink> {
    let program: &mut Lsm = ebpf.program_mut(hook).context("no such program")?.try_into()?;
    program.load(hook, btf)?;
    let link = program.attach()?;
    Ok(program.take_link(link)?.into())
}

fn watch_failed_opens(ebpf: &mut Ebpf, btf: &Btf) -> Result<FdLink> {
    let program: &mut FExit =
        ebpf.program_mut("open_failed").context("no such program")?.try_into()?;
    program.load("do_sys_openat2", btf)?;
    let link = program.attach()?;
    Ok(program.take_link(link)?.into())
}
