//! `ps`, `top`, `pause`, `resume`, `kill`, and the limit on time.

use std::process::{Child, Stdio};
use std::time::Duration;

use crate::support::{Lab, Ran, Session, eventually};

/// A run whose grandchild counts in the file `name`.
pub fn counting(lab: &Lab, name: &str) -> Child {
    let script =
        format!("exec 3>{name}; setsid sh -c 'while :; do echo >&3; sleep 0.01; done' & wait");
    let run = lab
        .agent_run(&["--name", name, "--", "sh", "-c", &script])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("it counts", || lab.exists(name) && is_counting(lab, name));
    run
}

pub fn is_counting(lab: &Lab, name: &str) -> bool {
    let before = lab.read(name);
    std::thread::sleep(Duration::from_millis(if crate::support::is_emulated() {
        1500
    } else {
        200
    }));
    lab.read(name) != before
}

pub fn states(lab: &Lab) -> Vec<String> {
    lab.cli(&["ps", "--json"])
        .exits(0)
        .json()
        .iter()
        .map(|it| format!("{} {}", it["name"], it["state"]).replace('"', ""))
        .collect()
}

#[test]
fn a_run_is_listed_paused_resumed_and_killed_with_all_its_processes() {
    let lab = Lab::new();
    assert_eq!(lab.cli(&["ps"]).ok().lines().count(), 1);
    let runs = ["a", "b"].map(|name| counting(&lab, name));
    assert!(lab.cli(&["ps", "--json"]).json()[0]["usage"]["processes"].as_u64().unwrap() >= 2);
    let paused = lab.cli(&["pause", "a"]).ok();
    let has_cgroup =
        lab.cli(&["log", "--runs", "--json"]).json()[0]["enforcers"].to_string().contains("cgroup");
    assert_eq!(paused.contains("has no cgroup"), !has_cgroup);
    assert_eq!(states(&lab), ["a paused", "b running"]);
    assert!(!is_counting(&lab, "a"));
    eventually("the other goes on", || is_counting(&lab, "b"));
    lab.cli(&["resume", "a"]).exits(0);
    eventually("it goes on", || is_counting(&lab, "a"));

    lab.cli(&["pause", "--all"]).exits(0);
    assert_eq!(lab.cli(&["kill", "--all"]).ok().matches("killed").count(), 2);
    for run in runs {
        Ran::from(run.wait_with_output().unwrap()).exits(137).says(&["killed the run"]);
    }
    assert_eq!(states(&lab), [""; 0]);
    let by = lab.host("id -un");
    let orders = lab
        .logged(&["a"], &["action", "detail/by"])
        .into_iter()
        .filter(|it| it.ends_with(by.trim()));
    assert_eq!(
        Vec::from_iter(orders.map(|it| it.replace(by.trim(), ""))),
        ["pause ", "resume ", "pause ", "kill "]
    );
    lab.cli(&["kill", "a"]).exits(125).says(&["is not running"]);
}

#[test]
fn a_run_that_a_violation_has_paused_is_resumed_or_killed_by_name() {
    let lab = Lab::with_policy("on_violation = 'pause'");
    for (order, status, goes_on) in [("kill", 137, false), ("resume", 0, true)] {
        let script = "true <.env; : >after";
        let mut run = lab
            .agent_run(&["--name", "it", "--", "sh", "-c", script])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("it stops", || states(&lab) == ["it stopped"]);
        lab.cli(&[order, "it"]);
        assert_eq!((run.wait().unwrap().code(), lab.exists("after")), (Some(status), goes_on));
    }
}

#[test]
fn all_means_those_of_the_name_and_user_that_are_given() {
    let lab = Lab::new();
    let [one, two] = ["one", "two"].map(|name| lab.named_probe(name));
    assert_eq!(lab.cli(&["kill", "--all", "--user", "4242"]).ok(), "");
    lab.cli(&["kill", "--all", "--name", "one"]).exits(0);
    assert_eq!((one.finish(), two.finish()), (Some(137), Some(0)));
    lab.cli(&["log", "export", "--name", "one"]).says(&["\"name\":\"one\""]);
}

#[test]
fn no_run_can_reach_a_control_socket() {
    let lab = Lab::with_policy("files.write = ['~']");
    let _other = lab.named_probe("other");
    let socket = lab.host("ls ~/.local/state/agent-run/live/*");
    let connect = format!(
        "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{}')\"",
        socket.trim()
    );
    lab.host(&connect);
    lab.works(&format!("no {connect}; no agent-run kill other"));
    assert_eq!(states(&lab), ["other running"]);
    lab.cli(&["--net", &format!("unix:{}", socket.trim()), "--", "true"])
        .exits(125)
        .says(&["control socket"]);
}

#[test]
fn time_ends_the_run_and_is_named() {
    let lab = Lab::with_policy("limits.time = '1s'");
    lab.sh("trap '' TERM; sleep 600")
        .exits(124)
        .says(&["limits.time \"1s\" is reached", "policy.toml:2"]);
    assert_eq!(lab.logged(&["--action", "limit"], &["verdict"]), ["deny"]);
    lab.policy("limits.time = '1h'");
    lab.works("sleep 1");
    for wrong in ["time = 5", "memory = '1KiB'", "cpus = 0", "processes = -1"] {
        lab.policy(&format!("limits.{wrong}"));
        lab.sh("true").exits(125).says(&["must be", "for example"]);
    }
}

#[test]
fn a_limit_that_cannot_be_enforced_stops_the_launch() {
    crate::support::isolated(|| {
        let lab = Lab::with_policy("limits.memory = '1GiB'");
        lab.host("mount -t tmpfs none /sys/fs/cgroup");
        lab.sh("touch started").exits(125).says(&[
            "policy.toml:2",
            "limits.memory",
            "install the daemon",
        ]);
        assert!(!lab.exists("started"));
    });
}

#[test]
fn top_shows_runs_events_and_questions_and_takes_answers() {
    let lab = Lab::with_policy("files.ask = ['asked']");
    let mut probe = lab.named_probe("w\u{1b}[2J");
    let mut session = Session::start(&lab);
    session.resize(40, 200);
    session.shows("agent-run top\r", "w\\u{1b}[2J");
    assert_eq!(probe.read(".env"), Err(libc::EACCES));
    session.shows("", "deny  read");
    probe.tell(&format!("{}\ts:asked\t0755", libc::SYS_mkdir));
    session.shows("", "probe asks to mkdir");
    session.shows("y", "Enter to approve once");
    session.shows("\r", "done: approve");
    assert_eq!(probe.answer(), "0");
    session.shows("k", "Enter to kill");
    session.shows("\r", "done: kill");
    assert_eq!(probe.finish(), Some(137));
    session.press("q", "prompt> ");
}

#[test]
fn the_built_in_policies_come_in_grades() {
    let lab = Lab::new();
    lab.write("../notes/plan", "");
    let can =
        |policy: &str, script: &str| lab.cli(&["-p", policy, "--", "sh", "-c", script]).status == 0;
    for policy in ["readonly", "supervised", "permissive"] {
        lab.cli(&["check", policy]).exits(0).says(&["0 warnings"]);
        let tried = [": >/tmp/a; ls", ": >a", "cat ~/notes/plan", "cat .env"]
            .map(|script| can(policy, script));
        assert_eq!(tried, [true, policy != "readonly", policy == "permissive", false], "{policy}");
    }
}
