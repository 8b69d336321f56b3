//! What takes root: loading the eBPF programs, and enrolling a run with them.

mod btf;
mod events;
mod footprint;
mod offsets;
#[allow(unsafe_code)]
mod table;

use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use agent_run_matcher::event::Run;
use agent_run_matcher::{Cell, LANES, Matches};
use anyhow::{Context, Result, bail, ensure};
use aya::maps::Map;
use aya::programs::links::FdLink;
use aya::programs::{FExit, Lsm};
use aya::{Btf, Ebpf, EbpfLoader};

pub use events::Events;

use footprint::Footprint;

const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/agent-run.bpf.o");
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
        "loading eBPF programs takes root; run `sudo agent-run --user \"$USER\" ...`"
    );
    Ok(())
}

/// The programs, attached, with one run's tables and an empty cgroup for it.
pub struct Enforcer {
    run: Map,
    footprint: Footprint,
}

impl Enforcer {
    pub fn load(cells: &[Cell], matches: &[Matches]) -> Result<(Enforcer, Events)> {
        require_root()?;
        let raw = fs::read(KERNEL_BTF).with_context(|| {
            format!("cannot read {KERNEL_BTF}; use a kernel built with CONFIG_DEBUG_INFO_BTF")
        })?;
        let btf = Btf::parse(&raw, aya::Endianness::default())?;
        let offsets = offsets::read(&raw)?;
        let mut ebpf = EbpfLoader::new()
            .btf(Some(&btf))
            .override_global("OFFSETS", bytemuck::bytes_of(&offsets), true)
            .map_max_entries("CELLS", cells.len() as u32)
            .map_max_entries("MATCHES", matches.len() as u32)
            .load(OBJECT)
            .context("cannot create the eBPF maps")?;
        table::fill(ebpf.map("CELLS"), bytemuck::cast_slice(cells))?;
        table::fill(ebpf.map("MATCHES"), bytemuck::cast_slice(matches))?;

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
        let mut footprint = Footprint::create()?;
        links.into_iter().try_for_each(|(name, link)| footprint.pin(name, link))?;
        let run = ebpf.take_map("RUN").context("no map RUN")?;
        Ok((Enforcer { run, footprint }, Events::take(&mut ebpf)?))
    }

    pub fn cgroup(&self) -> BorrowedFd<'_> {
        self.footprint.cgroup()
    }

    /// Starts confining the cgroup, all but its process `broker`.
    pub fn enrol(
        &self,
        broker: u32,
        start: [u32; LANES],
        audit: bool,
        judges_names: bool,
    ) -> Result<()> {
        let namespace = fs::metadata(format!("/proc/{broker}/ns/pid"))?;
        let run = Run {
            cgroup: self.footprint.cgroup_id()?,
            pid_namespace_device: namespace.dev(),
            pid_namespace_inode: namespace.ino(),
            broker,
            audit: audit.into(),
            start,
            judges_names: judges_names.into(),
        };
        table::fill(Some(&self.run), bytemuck::bytes_of(&run)).context("cannot enrol the run")
    }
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
