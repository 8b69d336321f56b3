//! `cargo xtask`: the project's chores.

#![forbid(unsafe_code)]

mod bench;
mod bundle;
mod dist;
mod ebpf;
mod initramfs;
mod shell;
mod systemd;
mod vm;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Rebuild the committed eBPF object
    Ebpf {
        /// Only check that it was built from the present sources
        #[arg(long)]
        check: bool,
    },
    /// Run the end-to-end tests here, as root and as an unprivileged user
    Host {
        /// Passed to the test harness
        arguments: Vec<String>,
    },
    /// Run the end-to-end tests in QEMU, on each kernel under each decider
    Vm(vm::Options),
    /// Build the .deb and the tarball, in target/dist
    Dist,
    /// Time agent-run beside a bare process and other sandboxes
    Bench(bench::Options),
}

fn main() -> Result<()> {
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    match Task::parse() {
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Ebpf { check: false } => ebpf::build(),
        Task::Host { arguments } => bundle::test_on_host(&arguments),
        Task::Vm(options) => vm::test(&options),
        Task::Dist => {
            dist::build().map(|built| built.iter().for_each(|it| println!("{}", it.display())))
        }
        Task::Bench(options) => bench::run(&options),
    }
}
