//! The disk of the guest that boots real systemd: a small Debian, and the packages to try on it.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::dist;
use crate::shell::{Checked, command};

const PACKAGES: &str = "busybox,curl,dbus-user-session,libpam-systemd,passwd,procps,systemd-sysv";

/// `overlay` has the bundle and the job.
pub fn build(directory: &Path, overlay: &Path, disk: &Path) -> Result<()> {
    let debian = directory.join("debian.tar");
    if !debian.exists() {
        let unfinished = directory.join("unfinished.tar");
        command(&format!("mmdebstrap --quiet --variant=essential --include={PACKAGES} bookworm"))
            .arg(&unfinished)
            .run()?;
        fs::rename(unfinished, &debian)?;
    }
    let [deb, tarball] = dist::build()?;
    let root = tempfile::tempdir_in(directory)?;
    let script = r#"root=$0; tar -C "$root" -xf "$1"; cp -R "$2/bundle" "$2/job" "$root"; chmod 755 "$root"
        cp "$3" "$root/agent-run.deb"; cp "$4" "$root/agent-run.tar.gz"
        cp tests/vm/job.service "$root/etc/systemd/system"; : >"$root/etc/resolv.conf"
        /sbin/mkfs.ext4 -qF -O ^has_journal -d "$root" "$5" 3G"#;
    command("fakeroot sh -ec")
        .arg(script)
        .args([root.path(), &debian, overlay, &deb, &tarball, disk])
        .run()
}
