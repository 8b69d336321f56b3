//! What only the eBPF decider does. Under the broker, these show that the same attempts come out
//! differently, so that a pass cannot be the broker's doing.

use std::fs::File;

use libc::*;

use crate::support::{Lab, Ran, decider, eventually, scale};
use crate::{call, races};

#[test]
#[ignore = "needs a kernel that loads LSM programs: cargo xtask vm"]
fn the_kernel_itself_refuses_to_map_a_denied_program() {
    let lab = Lab::with_policy("exec.deny = ['uname']");
    for (program, refused) in [("/usr/bin/uname", decider() == "ebpf"), ("/usr/bin/true", false)] {
        let map = "import mmap; mmap.mmap(0, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)";
        let ran = Ran::of(
            lab.agent_run(&["--", "python3", "-c", map]).stdin(File::open(program).unwrap()),
        );
        assert_eq!(ran.stderr.contains("PermissionError"), refused, "{ran:?}");
    }
    assert_eq!(lab.cli(&["log", "--runs", "--json"]).json()[0]["decider"], decider());
}

#[test]
#[ignore = "needs a kernel that loads LSM programs: cargo xtask vm"]
fn auto_takes_ebpf_exactly_where_it_works() {
    let lab = Lab::new();
    lab.host("agent-run -- true");
    assert_eq!(lab.cli(&["log", "--runs", "--json"]).json()[0]["decider"], decider());
    assert_eq!(lab.cli(&["doctor", "--json"]).exits(0).json()[0]["decider"], decider());
    if decider() == "broker" {
        Ran::of(lab.command("agent-run").args(["--decider", "ebpf", "--", "true"]))
            .exits(125)
            .says(&["takes root"]);
    }
}

#[test]
#[ignore = "needs a kernel that loads LSM programs: cargo xtask vm"]
fn programs_hold_only_their_run_and_leave_with_it() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    assert_eq!(probe.read(".env"), Err(EACCES));
    lab.host("cat .env");
    let cgroup = std::path::PathBuf::from(format!("/sys/fs/cgroup/agent-run-{}", probe.child.id()));
    let pins = format!("agent-run-{}-", probe.child.id());
    let is_pinned = || lab.host("ls /sys/fs/bpf").contains(&pins);
    assert_eq!([cgroup.exists(), is_pinned()], [decider() == "ebpf"; 2]);
    probe.child.kill().unwrap();
    probe.finish();
    eventually("the next run sweeps up", || {
        lab.sh("true").status == 0 && !cgroup.exists() && !is_pinned()
    });
}

#[test]
#[ignore = "needs a kernel that loads LSM programs: cargo xtask vm"]
fn denials_that_outrun_the_reader_are_enforced_and_counted() {
    let lab = Lab::new();
    let deep = format!("{}.env", format!("{}/", "d".repeat(200)).repeat(15));
    lab.write(&deep, "");
    let mut probe = lab.probe();
    let supervisor = rustix::process::Pid::from_child(&probe.child);
    // The broker would hold the agent back instead, which `walls` shows.
    if decider() == "ebpf" {
        rustix::process::kill_process(supervisor, rustix::process::Signal::STOP).unwrap();
    }
    for _ in 0..500 {
        assert_eq!(call!(probe, SYS_open, format!("s:{deep}"), O_RDONLY), -EACCES);
    }
    rustix::process::kill_process(supervisor, rustix::process::Signal::CONT).unwrap();
    probe.finish();
    let lost = lab.cli(&["log", "--runs", "--json"]).json()[0]["lost"].as_u64().unwrap() as usize;
    assert_eq!((lost > 0, lost + lab.denials().len()), (decider() == "ebpf", 500));
}

#[test]
#[ignore = "needs a kernel that loads LSM programs: cargo xtask vm"]
fn a_denied_program_is_never_run_under_a_debugger() {
    let lab = races::programs("exec.deny = ['secret']");
    if decider() == "ebpf" {
        races::race(&lab, "traced-name-exec", scale(1000));
    }
    lab.works("strace -o /dev/null ./public; strace ./secret 2>&1 | grep EACCES");
}
