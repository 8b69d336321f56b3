//! The end-to-end suite on real kernels, where eBPF LSM programs can be loaded.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::shell::{Checked, command};
use crate::{bundle, initramfs, systemd};

const DIRECTORY: &str = "target/vm";
const VERDICT: &str = "agent-run-vm: exit ";
const DECIDERS: [&str; 3] = ["ebpf", "daemon", "broker"];
const MINUTES: u32 = 30;
/// Above all, QEMU translates a program again at each new address, which makes a launch three times as slow.
const QUICK: &str = "norandmaps mitigations=off init_on_alloc=0 randomize_kstack_offset=off";

#[derive(clap::Args)]
pub struct Options {
    /// Debian kernel series to boot
    #[arg(long, default_values = ["6.12", "6.1"])]
    kernel: Vec<String>,
    /// `daemon` boots systemd on the first kernel, and tests the host install
    #[arg(long, default_values = DECIDERS, value_parser = DECIDERS)]
    decider: Vec<String>,
    /// Run this shell command in place of the suite; the bundle is on its PATH
    #[arg(long)]
    shell: Option<String>,
    /// Have the guest's clock count instructions, a nanosecond each
    #[arg(long)]
    count_instructions: bool,
    /// Passed to the test harness, in place of the guest's own choice of tests
    arguments: Vec<String>,
}

/// These depend on the kernel, and every guest runs them.
const ON_EVERY_KERNEL: &str =
    "differential:: ebpf:: exec:: files:: races:: review::no sockets:: walls::";

/// These depend on the decider, and the host has only the broker. The first kernel runs them under eBPF.
const UNDER_EVERY_DECIDER: &str =
    "after::a_read approvals::once log::reads modes:: record:: reload::";

struct Guest<'a> {
    series: &'a str,
    decider: &'a str,
    is_first_kernel: bool,
}

/// Runs `script` as root on Linux 6.12: by the clock, then by instructions.
pub fn bench(script: &str) -> Result<()> {
    for count_instructions in [false, true] {
        println!(
            "{}",
            if count_instructions { "Instructions, in thousands:" } else { "Microseconds:" }
        );
        test(&Options {
            kernel: vec!["6.12".into()],
            decider: vec!["ebpf".into()],
            shell: Some(format!("cat >/tmp/bench <<'SCRIPT'\n{script}SCRIPT\nbash /tmp/bench")),
            count_instructions,
            arguments: Vec::new(),
        })?;
    }
    Ok(())
}

pub fn test(options: &Options) -> Result<()> {
    let overlay = Path::new(DIRECTORY).join("overlay");
    bundle::pack(&overlay.join("bundle"))?;
    fs::copy("tests/vm/init", overlay.join("init"))?;
    fs::set_permissions(overlay.join("init"), Permissions::from_mode(0o755))?;

    let mut waiting = Vec::new();
    for decider in &options.decider {
        for (number, series) in
            options.kernel.iter().enumerate().filter(|(at, _)| *at == 0 || decider != "daemon")
        {
            let guest = Guest { series, decider, is_first_kernel: number == 0 };
            waiting.push((guest.prepare(options, &overlay)?, guest));
        }
    }
    let (waiting, failed) = (Mutex::new(waiting.into_iter()), Mutex::new(Vec::new()));
    let next = || waiting.lock().ok()?.next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(((mut qemu, _files), guest)) = next() {
                    let (setting, started) =
                        (format!("Linux {} under {}", guest.series, guest.decider), Instant::now());
                    let log = guest.boot(&mut qemu).unwrap_or_else(|error| format!("{error:#}"));
                    println!(
                        "end-to-end tests, on {setting}, in {} s\n{log}",
                        started.elapsed().as_secs()
                    );
                    let verdicts: Vec<_> =
                        log.lines().filter_map(|line| line.trim().strip_prefix(VERDICT)).collect();
                    if verdicts != ["0"] || (options.shell.is_none() && log.contains(" 0 passed")) {
                        _ = failed.lock().map(|mut failed| failed.push(setting));
                    }
                }
            });
        }
    });
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "failed on {}", failed.join(", "));
    Ok(())
}

impl Guest<'_> {
    fn job(&self, options: &Options) -> String {
        let (threads, tests) = match self.decider {
            // They share the one daemon.
            "daemon" => (1, "systemd::".into()),
            "ebpf" if self.is_first_kernel => {
                (2, format!("--skip systemd:: {ON_EVERY_KERNEL} {UNDER_EVERY_DECIDER}"))
            }
            _ => (2, format!("--skip systemd:: {ON_EVERY_KERNEL}")),
        };
        let tests = if options.arguments.is_empty() { tests } else { options.arguments.join(" ") };
        let suite = format!(
            "exec e2e --include-ignored --test-threads {threads} --skip installed:: {tests}"
        );
        options.shell.clone().unwrap_or(suite)
    }

    /// Returns the command that boots it, and the directory that holds its disk.
    fn prepare(
        &self,
        options: &Options,
        overlay: &Path,
    ) -> Result<(std::process::Command, tempfile::TempDir)> {
        let files = tempfile::tempdir_in(DIRECTORY)?;
        let (disk, archive) = (files.path().join("disk"), files.path().join("initramfs.cpio"));
        let [image, module] = kernel(self.series)?;
        fs::copy(module, overlay.join("overlay.ko"))?;
        fs::write(overlay.join("job"), self.job(options))?;
        // Emulated, since nested virtualisation is rarely dependable. One CPU, since with more QEMU can
        // run stale code while the kernel patches a hook, and the guest then panics.
        let mut qemu = command(&format!(
            "timeout --foreground {MINUTES}m qemu-system-x86_64 -accel tcg -cpu max -m 3G -nic none -nographic -no-reboot"
        ));
        qemu.args(
            options.count_instructions.then_some(["-icount", "shift=0,sleep=off"]).iter().flatten(),
        );
        let start = if self.decider == "daemon" {
            systemd::build(Path::new(DIRECTORY), overlay, &disk)?;
            "root=/dev/nvme0n1 rw rootwait systemd.unit=job.service systemd.mask=getty.target systemd.show_status=0".into()
        } else {
            // A real file system: tmpfs lacks extended attributes on older kernels.
            command("/sbin/mkfs.ext4 -q -O ^has_journal").arg(&disk).arg("2G").read()?;
            initramfs::build(overlay, &archive)?;
            qemu.arg("-initrd").arg(archive);
            format!("AGENT_RUN_TEST_DECIDER={}", self.decider)
        };
        qemu.args(["-device", "nvme,drive=disk,serial=0", "-drive"])
            .arg(format!("id=disk,if=none,format=raw,cache=unsafe,file={}", disk.display()))
            .arg("-kernel")
            .arg(image)
            .args(["-append", &format!("console=ttyS0 quiet loglevel=3 panic=-1 {QUICK} {start}")]);
        Ok((qemu, files))
    }

    /// Returns what the guest printed.
    fn boot(&self, qemu: &mut std::process::Command) -> Result<String> {
        let log =
            Path::new(DIRECTORY).join(format!("vmlinuz-{}-{}.log", self.series, self.decider));
        qemu.stdin(Stdio::null())
            .stdout(File::create(&log)?)
            .status()
            .context("cannot start QEMU")?;
        let printed = String::from_utf8_lossy(&fs::read(log)?).replace('\r', "");
        // What comes before is the firmware's, with escape sequences that would clear our screen.
        Ok(printed
            .split_once("agent-run-vm: start\n")
            .map_or(printed.escape_debug().to_string(), |(_, ours)| ours.into()))
    }
}

/// The newest of Debian's cloud kernels in `series`, and its overlayfs module, downloaded once.
fn kernel(series: &str) -> Result<[PathBuf; 2]> {
    let [image, module] =
        ["vmlinuz", "overlayfs"].map(|it| Path::new(DIRECTORY).join(format!("{it}-{series}")));
    if image.exists() && module.exists() {
        return Ok([image, module]);
    }
    let pattern = format!("^linux-image-{}\\.[0-9].*-cloud-amd64$", series.replace('.', "\\."));
    let found = command("apt-cache search --names-only").arg(pattern).read()?;
    let numbers = |name: &&str| {
        name.split(|c: char| !c.is_ascii_digit())
            .filter_map(|it| it.parse().ok())
            .collect::<Vec<u32>>()
    };
    let package = found.lines().filter_map(|line| line.split(' ').next()).max_by_key(numbers);
    let package = package.with_context(|| {
        format!("apt knows no Linux {series} cloud kernel; Debian 12 has both series")
    })?;

    let scratch = tempfile::tempdir_in(DIRECTORY)?;
    let unpack = "apt-get -q download \"$0\" && dpkg-deb --fsys-tarfile ./*.deb | tar x --wildcards ./boot '*/overlay.ko*' \
        && mv boot/vmlinuz-* vmlinuz && xz -dcf $(find . -name 'overlay.ko*') >overlayfs";
    command("sh -c").args([unpack, package]).current_dir(&scratch).run()?;
    fs::rename(scratch.path().join("vmlinuz"), &image)?;
    fs::rename(scratch.path().join("overlayfs"), &module)?;
    Ok([image, module])
}
