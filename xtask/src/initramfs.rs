//! The guests' root: this machine's own copies of the programs that the tests use.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::shell::{Checked, command};

const PROGRAMS: &str = "sh bash busybox cat chmod cp curl cut echo env find git git-receive-pack git-upload-pack grep gzip head id ln \
    ls mkdir mkfifo mktemp mount mv ps python3 readlink rm rmdir sed setpriv setsid sleep sort stat strace stty tail tar touch \
    tr true false umount uname whoami unshare wc basename dirname expr tee tty ssh-add ssh-agent ssh-keygen";

const TREES: [&str; 2] = ["/usr/share/git-core/templates", "/usr/lib/git-core"];

/// Writes an archive of those programs, their libraries and all that is in `overlay`.
pub fn build(overlay: &Path, archive: &Path) -> Result<()> {
    let stdlib = command("/usr/bin/python3 -c")
        .arg("import os; print(os.path.dirname(os.__file__))")
        .read()?;
    let pruned = "( -name test -o -name config-* -o -name lib2to3 -o -name git-*imap* -o -name scalar ) -prune -o -print";
    let trees = command("find").args(TREES).arg(stdlib).args(pruned.split(' ')).read()?;
    let programs = PROGRAMS.split_whitespace().map(|name| Path::new("/usr/bin").join(name));
    let wanted: Vec<_> = programs.chain(trees.lines().map(PathBuf::from)).collect();

    let is_code = |path: &PathBuf| {
        path.extension().is_some_and(|it| it == "so")
            || path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o100 != 0)
    };
    let ours = fs::read_dir(overlay.join("bundle"))?.flatten().map(|entry| entry.path());
    // `ldd` fails on scripts and static programs, and still lists the rest.
    let linked =
        command("ldd").args(wanted.iter().cloned().chain(ours).filter(is_code)).output()?.stdout;
    let linked = String::from_utf8_lossy(&linked);
    let libraries = linked
        .lines()
        .filter(|line| line.starts_with('\t'))
        .flat_map(str::split_whitespace)
        .filter(|word| word.starts_with('/'));

    let mut files = BTreeSet::new();
    for path in wanted
        .into_iter()
        .chain(libraries.map(PathBuf::from))
        .chain(["/bin".into(), "/etc/ld.so.cache".into()])
    {
        add(&path, &mut files).with_context(|| format!("the guests need {}", path.display()))?;
    }
    let archive = File::create(archive)?;
    pack(
        Path::new("/"),
        &files.iter().map(|path| format!(".{}\n", path.display())).collect::<String>(),
        &archive,
    )?;
    pack(overlay, &command("find .").current_dir(overlay).read()?, &archive)
}

/// Adds `path`, and every directory and symlink on the way to it.
fn add(path: &Path, files: &mut BTreeSet<PathBuf>) -> Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    add(parent, files)?;
    let real = parent.canonicalize()?.join(name);
    if files.insert(real.clone()) && real.symlink_metadata()?.is_symlink() && real.exists() {
        add(&real.with_file_name(fs::read_link(&real)?), files)?;
    }
    Ok(())
}

fn pack(root: &Path, list: &str, archive: &File) -> Result<()> {
    let mut cpio = command("cpio --quiet -o -H newc -R 0:0")
        .current_dir(root)
        .stdin(Stdio::piped())
        .stdout(archive.try_clone()?)
        .spawn()?;
    cpio.stdin.take().context("cpio has no input")?.write_all(list.as_bytes())?;
    ensure!(cpio.wait()?.success(), "cpio failed");
    Ok(())
}
