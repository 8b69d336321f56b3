//! The host install, in the guest that boots real systemd. These tests take turns, as root.

mod daemon;
mod limits;
mod package;
mod services;

use std::process::Command;

use crate::support::{Lab, Ran, eventually};

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const CAROL: u32 = 1003;
const AUDITOR: u32 = 1004;
const ADMIN: u32 = 1005;

/// Runs a script as root that must succeed.
#[track_caller]
fn root(script: &str) -> String {
    assert!(std::path::Path::new("/agent-run.deb").exists(), "this is not the systemd guest");
    let no = r#"no() { if "$@"; then echo "was not refused: $*" >&2; exit 99; fi; }"#;
    let ran =
        Ran::of(Command::new("sh").args(["-ec", &format!("{no}\n{script}")]).env("HOME", "/root"));
    if ran.status != 0 {
        println!("{}", Ran::of(Command::new("journalctl").args(["-n", "12", "-o", "cat"])).stdout);
    }
    ran.ok()
}

/// Leaves the package installed, and its daemon running with these options.
fn install(options: &str) {
    root(&format!(
        "[ -e /usr/bin/agent-run ] || dpkg -i /agent-run.deb
        if ! id alice; then
            for it in alice:{ALICE} bob:{BOB} carol:{CAROL} auditor:{AUDITOR} admin:{ADMIN}; do useradd -mu ${{it#*:}} ${{it%:*}}; done
            usermod -aG agent-run-audit auditor; usermod -aG agent-run-admin admin
        fi
        if [ \"$(cat /etc/default/agent-run || :)\" != 'DAEMON_OPTIONS={options}' ]; then
            echo 'DAEMON_OPTIONS={options}' >/etc/default/agent-run; systemctl restart agent-run.service
        fi
        systemctl start agent-run.service"
    ));
}

/// The names of the runs that this user can see.
fn names(lab: &Lab) -> Vec<String> {
    lab.cli(&["log", "--runs", "--json"])
        .exits(0)
        .json()
        .iter()
        .filter_map(|it| it["name"].as_str().map(Into::into))
        .collect()
}

fn assert_nothing_is_left() {
    eventually("no cgroup, pin or mount of a run is left", || {
        let left = "find /sys/fs/cgroup/agent-run -mindepth 1 -type d; find /sys/fs/bpf -name 'holds-*'; grep /tmp/.tmp /proc/1/mounts || true";
        root(&format!("{{ {left}; }} 2>/dev/null || true")).is_empty()
    });
}
