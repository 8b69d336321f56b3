//! The eBPF object is committed, so that building agent-run takes only stable Rust. Beside it is a
//! digest of the object and of what it was built from.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::shell::{Checked, command};

const OBJECT: &str = "ebpf/agent-run.bpf.o";
const DIGEST: &str = "ebpf/agent-run.bpf.sha256";
const SOURCES: [&str; 2] = ["ebpf/matcher/src", "ebpf/programs/src"];
const MANIFESTS: [&str; 3] =
    ["ebpf/matcher/Cargo.toml", "ebpf/programs/Cargo.toml", "ebpf/programs/Cargo.lock"];

pub fn build() -> Result<()> {
    let sysroot = command("rustc --print sysroot").read()?;
    // The object's line information must not name the machine that built it.
    let renamed = [(sysroot, "rust"), (std::env::current_dir()?.display().to_string(), ".")];
    let mut flags = vec!["-Clink-arg=--btf".to_owned(), "-Ctarget-cpu=v3".to_owned()];
    flags.extend(renamed.map(|(from, to)| format!("--remap-path-prefix={from}={to}")));
    for registry in fs::read_dir(Path::new(&std::env::var("CARGO_HOME")?).join("registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=crates", registry?.path().display()));
    }
    command("cargo build --release --target bpfel-unknown-none -Z build-std=core")
        .current_dir("ebpf/programs")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\u{1f}"))
        .env_remove("CARGO_TARGET_DIR")
        .run()?;
    command("llvm-strip-22 --strip-debug ebpf/programs/target/bpfel-unknown-none/release/agent-run-programs -o").arg(OBJECT).run()?;
    Ok(fs::write(DIGEST, digest()?)?)
}

pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(DIGEST)? == digest()?,
        "{OBJECT} is stale; run `scripts/ebpf-tools`, then `cargo xtask ebpf`"
    );
    Ok(())
}

fn digest() -> Result<String> {
    let mut files: Vec<_> =
        MANIFESTS.into_iter().chain([OBJECT]).map(std::path::PathBuf::from).collect();
    for directory in SOURCES {
        for entry in fs::read_dir(directory)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    files
        .iter()
        .map(|file| {
            let digest = hex::encode(Sha256::digest(fs::read(file)?));
            Ok(format!("{digest}  {}\n", file.display()))
        })
        .collect()
}
