//! The .deb and the tarball. Both hold one tree: the first beneath `/usr`, the second for `/usr/local`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::shell::{Checked, cargo_builds, command};

const DIRECTORY: &str = "target/dist";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What is copied as it is, and where to.
const FILES: [(&str, &str); 4] = [
    (
        "scripts/packaging/agent-run.service scripts/packaging/agent-run.socket",
        "lib/systemd/system",
    ),
    ("scripts/packaging/agent-run.conf", "lib/sysusers.d"),
    ("scripts/packaging/apparmor policies", "share/agent-run"),
    ("README.md CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs", "share/doc/agent-run"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/agent-run"),
    ("zsh", "share/zsh/vendor-completions/_agent-run"),
    ("fish", "share/fish/vendor_completions.d/agent-run.fish"),
];

/// Returns the .deb and the tarball.
pub fn build() -> Result<[PathBuf; 2]> {
    let program = cargo_builds("cargo build --release", "agent-run")?;
    fs::create_dir_all(DIRECTORY)?;
    let scratch = tempfile::tempdir_in(DIRECTORY)?;
    let root = scratch.path().join("root");
    lay_out(&program, &root.join("usr"))?;

    let tarball = Path::new(DIRECTORY).join(format!("agent-run-{VERSION}-x86_64-linux.tar.gz"));
    let mut tar = command(&format!(
        "tar --owner=0 --group=0 --sort=name --transform s/^usr/agent-run-{VERSION}/ -czf"
    ));
    tar.arg(&tarball).arg("-C").arg(&root).arg("usr").run()?;

    // It reads the name of the package from here.
    fs::create_dir_all(scratch.path().join("debian"))?;
    fs::write(scratch.path().join("debian/control"), "")?;
    let depends =
        command("dpkg-shlibdeps -O root/usr/bin/agent-run").current_dir(&scratch).read()?;
    let size = command("du -sk").arg(&root).read()?;
    let control = fs::read_to_string("scripts/packaging/control")?
        .replace("@VERSION@", VERSION)
        .replace("@SIZE@", size.split_whitespace().next().context("du gave no size")?)
        .replace("@DEPENDS@", depends.trim_start_matches("shlibs:Depends="));
    copy("scripts/packaging/postinst scripts/packaging/prerm", &root.join("DEBIAN"))?;
    fs::write(root.join("DEBIAN/control"), control)?;
    command("chmod -R u=rwX,go=rX").arg(&root).run()?;
    let deb = Path::new(DIRECTORY).join(format!("agent-run_{VERSION}_amd64.deb"));
    command("dpkg-deb --root-owner-group -Zgzip --build").args([&root, &deb]).read()?;
    Ok([deb, tarball])
}

fn lay_out(program: &Path, prefix: &Path) -> Result<()> {
    command("install -Ds").arg(program).arg(prefix.join("bin/agent-run")).run()?;
    FILES.iter().try_for_each(|(files, place)| copy(files, &prefix.join(place)))?;
    let ours = || std::process::Command::new(program);
    for (shell, place) in COMPLETIONS {
        fs::create_dir_all(prefix.join(place).with_file_name(""))?;
        fs::write(prefix.join(place), ours().args(["completions", shell]).read()? + "\n")?;
    }
    let pages = prefix.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    ours().arg("man-pages").arg(&pages).run()?;
    command("gzip -9nr").arg(pages).run()?;
    command("chmod -R u=rwX,go=rX").arg(prefix).run()
}

fn copy(files: &str, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    command(&format!("cp -R {files}")).arg(directory).run()
}
