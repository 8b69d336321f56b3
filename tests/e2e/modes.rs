//! `mode` and `on_violation`.

use libc::*;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Lab, Server, eventually, isolated};

#[test]
fn audit_mode_lets_through_and_records_what_the_rules_would_deny() {
    let server = Server::saying("hello");
    let rules = "files.deny = ['hidden']\nfiles.readonly = ['fixed']\nexec.deny = ['uname']\nnet.hosts = { 'api.test' = '127.0.0.1' }";
    let lab = Lab::with_policy(&format!("mode = 'audit'\n{rules}"));
    lab.write("hidden", "");
    let ran = lab.sh(&format!("cat hidden; touch fixed; uname; curl -sS api.test:{}", server.port));
    ran.exits(0).says(&["Linux", "hello", "These walls remain", "(let through)"]);
    lab.assert_denied(&[
        ("read", "hidden", ":3"),
        ("write", "fixed", ":4"),
        ("exec", "uname", ":5"),
        ("connect", "api.test", "default.toml"),
    ]);
    assert!(lab.denials().iter().all(|denial| denial["enforced"] == false));
    lab.works("no touch /usr/new");
    assert_eq!(lab.denials()[0]["enforced"], true);
}

#[test]
fn audit_mode_keeps_credentials_the_record_and_the_policy() {
    let lab = Lab::with_policy("mode = 'audit'\nfiles.write = ['~/..']\nfiles.deny = ['/**/id_*']");
    lab.write("../notes", "");
    lab.works("cat ~/notes; no cat ~/.ssh/id_ed25519; no cat ~/.local/state/agent-run/record.db; no touch ~/../policy.toml");
}

#[test]
fn a_violation_can_kill_the_run_before_its_call_returns() {
    isolated(|| {
        let lab = Lab::with_policy("on_violation = 'kill'\nexec.deny = ['uname']");
        lab.host("touch ~/.profile ~/.npmrc");
        lab.works("touch fine; no cat ~/.profile ~/.npmrc");
        for violation in
            ["true < .env", "true > .envrc", "uname", "cat ~/.ssh/id_ed25519", "curl -s api.test"]
        {
            let ran = lab
                .sh(&format!("{violation} || true; echo went on"))
                .exits(137)
                .says(&["killed the run"]);
            assert_eq!((ran.stdout.as_str(), lab.denials().len()), ("", 1), "{violation}");
        }
    });
}

#[test]
fn a_violation_can_pause_the_run_until_it_is_continued() {
    let lab = Lab::with_policy("on_violation = 'pause'");
    let mut probe = lab.probe();
    probe.tell(&format!("{SYS_open}\ts:.env\t0\n{SYS_mkdir}\ts:after\t0755"));
    let stat = format!("/proc/{}/stat", probe.child.id());
    eventually("the supervisor stops", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    assert_eq!((lab.denials().len(), lab.exists("after")), (1, false));
    kill_process(Pid::from_child(&probe.child), Signal::CONT).unwrap();
    assert_eq!([probe.answer(), probe.answer()], [format!("-{EACCES}"), "0".into()]);
    assert_eq!(probe.finish(), Some(0));
}
