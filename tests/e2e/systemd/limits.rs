//! `limits.memory`, `cpus` and `processes`.

use super::{ALICE, BOB, install, root};
use crate::support::{Lab, Ran, eventually};

/// Hits each limit beside a neighbour that goes on working.
fn hit_limits(lab: &Lab, neighbour: &Lab) {
    let run = |lab: &Lab, script: &str| {
        Ran::of(lab.command("agent-run").args([
            "-p",
            "../../policy.toml",
            "--",
            "sh",
            "-c",
            script,
        ]))
    };
    let mut working = crate::support::Probe::start({
        let mut command = neighbour.command("agent-run");
        command.args(["--read", "/bundle", "--", "probe"]);
        command
    });
    lab.policy("[limits]\nmemory = '48MiB'\nprocesses = 20\ncpus = 0.5");
    run(lab, "for i in 1 2 3 4 5 6 7 8; do sleep 1 & done; head -c 10M /dev/zero >/tmp/fits; wait")
        .exits(0);
    run(lab, "bomb() { bomb | bomb & }; bomb; sleep 600")
        .exits(124)
        .says(&["limits.processes \"20\" is reached", "policy.toml:4"]);
    run(lab, "tail /dev/zero; sleep 600").exits(124).says(&["limits.memory \"48MiB\" is reached"]);
    assert!(working.open("still-here", libc::O_CREAT) >= 0);

    let mut busy = lab
        .command("agent-run")
        .args(["-p", "../../policy.toml", "--", "sh", "-c", "while :; do :; done"])
        .spawn()
        .unwrap();
    let throttled = "for it in $(grep -rlx '50000 100000' --include cpu.max /sys/fs/cgroup); do grep -h '^nr_throttled [1-9]' ${it%max}stat || true; done";
    eventually("it is throttled", || !root(throttled).is_empty());
    busy.kill().and_then(|()| busy.wait()).unwrap();
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn the_daemon_enforces_them() {
    install("");
    hit_limits(&Lab::of_user(ALICE), &Lab::of_user(BOB));
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn a_systemd_user_session_enforces_them_and_without_one_no_run_starts() {
    install("");
    root("systemctl stop agent-run.socket agent-run.service");
    let lab = Lab::of_user(ALICE);
    lab.policy("limits.processes = 20");
    lab.host("no agent-run -p ../../policy.toml -- true 2>said; grep 'cannot be enforced.*install the daemon' said");

    root(&format!("systemctl start user@{ALICE}.service"));
    lab.set_env("XDG_RUNTIME_DIR", format!("/run/user/{ALICE}"));
    // As a terminal would have been started there.
    let ours = root("cut -d: -f3 /proc/self/cgroup");
    let join = |cgroup: &str| {
        root(&format!(
            "mkdir -p /sys/fs/cgroup{cgroup}; echo {} >/sys/fs/cgroup{cgroup}/cgroup.procs",
            std::process::id()
        ))
    };
    join(&format!("/user.slice/user-{ALICE}.slice/user@{ALICE}.service/terminal"));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        hit_limits(&lab, &Lab::of_user(BOB))
    }));
    join(ours.trim());
    root(&format!("systemctl stop user@{ALICE}.service"));
    outcome.unwrap();
}
