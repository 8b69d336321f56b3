//! The end-to-end suite on real kernels, where eBPF LSM programs can be loaded.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::shell::{Checked, command};
use crate::{bundle, initramfs};

const DIRECTORY: &str = "target/vm";
const VERDICT: &str = "agent-run-vm: exit ";
const MINUTES: u32 = 30;

#[derive(clap::Args)]
pub struct Options {
    /// Debian kernel series to boot
    #[arg(long, default_values = ["6.1", "6.12"])]
    kernel: Vec<String>,
    #[arg(long, default_values = ["ebpf", "broker"])]
    decider: Vec<String>,
    /// Run this shell command in place of the suite; the bundle is on its PATH
    #[arg(long)]
    shell: Option<String>,
    /// Passed to the test harness
    arguments: Vec<String>,
}

pub fn test(options: &Options) -> Result<()> {
    let directory = Path::new(DIRECTORY);
    let overlay = directory.join("overlay");
    bundle::pack(&overlay.join("bundle"))?;
    fs::copy("tests/vm/init", overlay.join("init"))?;
    fs::set_permissions(overlay.join("init"), Permissions::from_mode(0o755))?;
    // The host runs these under the broker too, and nothing in them depends on the kernel.
    let repeats = "$([ $AGENT_RUN_TEST_DECIDER = ebpf ] || printf ' --skip %s::' content limits policy requests secrets)";
    let suite = format!(
        "exec e2e --include-ignored --test-threads 2 --skip installed:: {repeats} {}",
        options.arguments.join(" ")
    );
    fs::write(overlay.join("job"), options.shell.as_ref().unwrap_or(&suite))?;
    let archive = directory.join("initramfs.cpio");
    initramfs::build(&overlay, &archive)?;

    let kernels = options.kernel.iter().map(|series| kernel(series)).collect::<Result<Vec<_>>>()?;
    let under_each_decider = |kernel: &Path| {
        let mut failed = Vec::new();
        for decider in &options.decider {
            let (setting, log) =
                (format!("{} under {decider}", kernel.display()), boot(kernel, &archive, decider)?);
            println!("end-to-end tests, on {setting}\n{log}");
            let verdicts: Vec<_> =
                log.lines().filter_map(|line| line.trim().strip_prefix(VERDICT)).collect();
            let ran_nothing = options.shell.is_none() && log.contains(" 0 passed");
            failed.extend((verdicts != ["0"] || ran_nothing).then_some(setting));
        }
        Ok(failed)
    };
    let failed = std::thread::scope(|scope| {
        let guests: Vec<_> =
            kernels.iter().map(|kernel| scope.spawn(|| under_each_decider(kernel))).collect();
        guests
            .into_iter()
            .map(|guest| guest.join().ok().context("a guest's thread panicked")?)
            .collect::<Result<Vec<_>>>()
    })?;
    ensure!(failed.concat().is_empty(), "failed on {}", failed.concat().join(", "));
    Ok(())
}

/// Returns what the guest printed.
fn boot(kernel: &Path, archive: &Path, decider: &str) -> Result<String> {
    // A real file system: tmpfs lacks extended attributes on older kernels.
    let disk = tempfile::NamedTempFile::new_in(DIRECTORY)?;
    disk.as_file().set_len(2 << 30)?;
    command("/sbin/mkfs.ext4 -q -O ^has_journal").arg(disk.path()).run()?;
    let log = kernel.with_file_name(format!(
        "{}-{decider}.log",
        kernel.file_name().unwrap_or_default().display()
    ));
    // Emulated, since nested virtualisation is rarely dependable. One CPU, since with more QEMU can
    // run stale code while the kernel patches a hook, and the guest then panics.
    command(&format!("timeout --foreground {MINUTES}m qemu-system-x86_64 -accel tcg -cpu max -m 3G -nic none -nographic -no-reboot"))
        .args(["-device", "nvme,drive=disk,serial=0", "-drive"])
        .arg(format!("id=disk,if=none,format=raw,cache=unsafe,file={}", disk.path().display()))
        .args(["-kernel".as_ref(), kernel, "-initrd".as_ref(), archive])
        .args(["-append", &format!("console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off AGENT_RUN_TEST_DECIDER={decider}")])
        .stdin(Stdio::null())
        .stdout(File::create(&log)?)
        .status()
        .context("cannot start QEMU")?;
    let printed = String::from_utf8_lossy(&fs::read(log)?).replace('\r', "");
    // What comes before is the firmware's, with escape sequences that would clear our screen.
    Ok(printed
        .split_once("agent-run-vm: start\n")
        .map_or(printed.escape_debug().to_string(), |(_, ours)| ours.into()))
}

/// The newest of Debian's cloud kernels in `series`, downloaded once.
fn kernel(series: &str) -> Result<PathBuf> {
    let image = Path::new(DIRECTORY).join(format!("vmlinuz-{series}"));
    if image.exists() {
        return Ok(image);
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
        format!(
            "apt knows no Linux {series} cloud kernel; Debian 12 has both series, or put one at {}",
            image.display()
        )
    })?;

    let scratch = tempfile::tempdir_in(DIRECTORY)?;
    let unpack = "apt-get -q download \"$0\" && dpkg-deb --fsys-tarfile ./*.deb | tar x ./boot && mv boot/vmlinuz-* vmlinuz";
    command("sh -c").args([unpack, package]).current_dir(&scratch).run()?;
    fs::rename(scratch.path().join("vmlinuz"), &image)?;
    Ok(image)
}
