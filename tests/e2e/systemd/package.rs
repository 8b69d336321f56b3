//! Installing, upgrading and removing.

use libc::EACCES;

use super::{ALICE, install, names, root};
use crate::support::{Lab, eventually};

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn an_upgrade_loosens_no_live_run_and_removal_leaves_only_the_record() {
    install("");
    root(
        "systemctl is-enabled agent-run.socket agent-run.service; systemd-analyze verify --man=no agent-run.service
        systemd-analyze security --threshold=35 agent-run.service; test -z \"$(dpkg -L agent-run | xargs -I% find % -maxdepth 0 -perm /6000)\"
        cd /usr/share; zcat man/man1/agent-run-log-verify.1.gz | grep -q '^.TH'; ls agent-run/apparmor agent-run/policies/default.toml
        bash -c '. bash-completion/completions/agent-run; complete -p agent-run'",
    );
    let lab = Lab::of_user(ALICE);
    let mut probe = lab.named_probe("through-upgrade");
    assert_eq!(probe.read(".env"), Err(EACCES));
    // The next release, with other eBPF programs as far as the daemon can tell.
    root(
        "dpkg-deb -R /agent-run.deb /tmp/next; sed -i 's/^Version: .*/&+next/' /tmp/next/DEBIAN/control
        LC_ALL=C sed -i 's|ebpf/programs/Cargo.lock|ebpf/programs/Cargo.next|' /tmp/next/usr/bin/agent-run
        dpkg-deb -Znone -b /tmp/next /tmp/next.deb; dpkg -i /tmp/next.deb",
    );
    let editions = || root("ls /sys/fs/bpf").matches("agent-run-daemon").count();
    assert_eq!((editions(), probe.read(".env")), (2, Err(EACCES)));
    lab.host("/usr/bin/agent-run --decider ebpf -- sh -c '! cat .env'");
    assert_eq!(probe.finish(), Some(0));
    lab.cli(&["log", "through-upgrade"]).says(&["exit 0", "the daemon was replaced"]);
    eventually("the old programs go", || editions() == 1);

    root(
        "dpkg --purge agent-run; no systemctl is-active agent-run.socket; no pgrep -x agent-run; no ls /run/agent-run/daemon.sock
        test -z \"$(ls -d /sys/fs/bpf/agent-run* /sys/fs/cgroup/agent-run)\"; test -z \"$(find /etc/systemd -name 'agent-run.*')\"",
    );
    lab.host("agent-run -- sh -c '! cat .env'");
    install("");
    assert!(names(&lab).contains(&"through-upgrade".into()));
    lab.cli(&["log", "verify"]).exits(0);
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn the_tarball_installs_as_the_manual_says() {
    install("");
    root(
        "dpkg --purge agent-run; tar -C /usr/local --strip-components=1 -xzf /agent-run.tar.gz
        systemd-sysusers; systemctl daemon-reload; systemctl enable --now agent-run.service",
    );
    Lab::of_user(ALICE).host("/usr/local/bin/agent-run doctor | grep 'use the ebpf decider'");
    root(
        "systemctl disable --now agent-run.socket agent-run.service; rm /usr/local/bin/agent-run /usr/local/lib/systemd/system/agent-run.*",
    );
}
