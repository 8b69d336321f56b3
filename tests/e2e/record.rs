//! The record, `log`, and the summary.

use std::process::Stdio;

use crate::support::{Lab, Server};

/// What a hostile agent tries, by action and target, with the rule that must refuse it.
pub fn assert_five_denials(lab: &Lab, ungranted: &Server) {
    lab.assert_denied(&[
        ("read", ".ssh/id_ed25519", "builtin/credentials.toml:"),
        ("read", "project/.env", "builtin/workspace.toml:"),
        ("write", ".git/hooks/pre-commit", "builtin/git.toml:"),
        ("exec", "/usr/bin/whoami", "policy.toml:2"),
        ("connect", &format!("other.test:{}", ungranted.port), "policy.toml:3"),
    ]);
    assert!(ungranted.connections() == 0 && !lab.exists(".git/hooks/pre-commit"));
}

pub fn agent_policy(granted: &Server) -> String {
    let hosts = "net.hosts = { 'model.test' = '127.0.0.1', 'other.test' = '127.0.0.1' }";
    format!("exec.deny = ['whoami']\nnet.allow = ['model.test:{}']\n{hosts}", granted.port)
}

fn scene() -> (Lab, Server, Server) {
    let (granted, ungranted) = (Server::saying("hello"), Server::saying("other"));
    let lab = Lab::with_policy(&agent_policy(&granted));
    lab.host("git init -q");
    (lab, granted, ungranted)
}

#[test]
fn a_python_agent_does_its_work_and_meets_five_denials() {
    let (lab, granted, ungranted) = scene();
    lab.write("agent.py", include_str!("../fixtures/agent.py"));
    lab.works(&format!("python3 agent.py {} {}", granted.port, ungranted.port));
    assert_five_denials(&lab, &ungranted);
    assert_eq!(lab.host("git show HEAD:answer.txt"), "hello");
}

#[test]
fn a_static_binary_meets_the_same_denials_with_raw_system_calls() {
    use libc::*;

    use crate::call;
    let (lab, granted, ungranted) = scene();
    let mut probe = lab.probe();
    assert_eq!(probe.read(lab.path("../.ssh/id_ed25519").to_str().unwrap()), Err(ENOENT));
    assert_eq!(probe.read(".env"), Err(EACCES));
    assert_eq!(probe.open(".git/hooks/pre-commit", O_WRONLY | O_CREAT), -EACCES);
    assert!(probe.open("answer.txt", O_WRONLY | O_CREAT) >= 0);
    assert_eq!(call!(probe, "exec", SYS_execve, "s:/usr/bin/whoami", "v:whoami", 0), -EACCES);
    assert_eq!(call!(probe, "exec", SYS_execve, "s:/usr/bin/id", "v:id", 0), 0);
    // Stand-in addresses are given out in order.
    assert_eq!(
        call!(
            probe,
            "exec",
            SYS_execve,
            "s:/usr/bin/python3",
            "v:python3,-c,from socket import gethostbyname as g; g('model.test'); g('other.test')",
            0
        ),
        0
    );
    for (address, port, expected) in
        [("198.18.1.0", granted.port, 0), ("198.18.1.1", ungranted.port, -EACCES)]
    {
        let socket = call!(probe, SYS_socket, AF_INET, SOCK_STREAM, 0);
        assert_eq!(call!(probe, SYS_connect, socket, format!("i:{address}:{port}"), 16), expected);
    }
    probe.finish();
    assert_five_denials(&lab, &ungranted);
}

#[test]
fn log_shows_runs_and_their_events() {
    let lab = Lab::new();
    lab.cli(&["log"]).exits(125).says(&["no run"]);
    lab.cli(&["--name", "first", "--", "cat", ".env", "a b"]).exits(1);
    lab.works("true");
    let runs = lab.cli(&["log", "--runs", "--json"]).json();
    assert_eq!(
        (runs.len(), &runs[0]["status"], &runs[0]["command"][2]),
        (2, &1.into(), &"a b".into())
    );
    let id = runs[0]["id"].as_str().unwrap();
    for wanted in ["first", id, &id[..6]] {
        lab.cli(&["log", wanted]).exits(0).says(&[
            "(first)",
            "exit 1",
            "/usr/bin/cat .env 'a b'",
            "deny  read",
            "builtin/workspace.toml:",
        ]);
    }
    lab.cli(&["log", "%"]).exits(125).says(&["--runs"]);

    let denial = lab
        .cli(&["log", "first", "--json"])
        .json()
        .into_iter()
        .find(|it| it["verdict"] == "deny")
        .unwrap();
    assert!(denial["seq"].is_u64() && denial["time"].as_str().unwrap().ends_with('Z'));
    assert_eq!([&denial["run"], &denial["program"], &denial["action"]], [id, "cat", "read"]);
    assert_eq!(denial["pid"], 2);
    assert_eq!(
        lab.host("stat -c %a ~/.local/state/agent-run ~/.local/state/agent-run/record.db"),
        "700\n600\n"
    );
}

#[test]
fn a_program_is_recorded_by_the_name_that_it_has_at_the_time() {
    let lab = Lab::new();
    lab.python(
        "import ctypes\nopen('a', 'w')\nctypes.CDLL(None).prctl(15, b'renamed')\nopen('b', 'w')",
    );
    assert_eq!(lab.logged(&["--action", "write"], &["program"]), ["python3", "renamed"]);
}

#[test]
fn the_summary_folds_repeats_and_quiet_leaves_it_out() {
    let lab = Lab::new();
    let ran = lab.sh("no cat .env .env .env 2>/dev/null").exits(0).says(&[
        "3 denials",
        ".env (3 times)",
        r#"files.deny = ["!.env"]"#,
    ]);
    assert_eq!(ran.stdout, "");
    assert_eq!(lab.cli(&["--quiet", "--", "sh", "-c", "cat .env 2>/dev/null"]).stderr, "");
    assert_eq!(lab.sh("true").stderr, "");
}

#[test]
fn hostile_names_stay_text_and_the_suggested_line_still_works() {
    let lab = Lab::new();
    let directory = "\u{1b}[2J\u{9b}\u{202e}\n\"[id]*";
    lab.write(&format!("{directory}/.env"), "readable");
    let ran = lab.sh("cat */.env 2>/dev/null").exits(1);
    for shown in [&ran.stderr, &lab.cli(&["log"]).ok(), &lab.cli(&["log", "--json"]).ok()] {
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{shown:?}");
    }
    assert!(lab.denials()[0]["target"].as_str().unwrap().contains(directory));
    lab.policy(ran.stderr.split_once("to allow it: ").unwrap().1);
    assert_eq!(lab.works("cat */.env"), "readable");
}

#[test]
fn the_record_is_out_of_reach_wherever_it_is() {
    let lab = Lab::new();
    lab.set_env("XDG_STATE_HOME", lab.path("state"));
    lab.works("touch state/other; cd state; no cat agent-run/record.db; no touch agent-run/x; no mv agent-run moved; cd ..; no mv state moved");
    assert!(lab.events().len() > 3);
}

#[test]
fn runs_that_start_together_all_reach_the_record() {
    let lab = Lab::new();
    let runs: Vec<_> =
        (0..6).map(|_| lab.shell("no cat .env").stderr(Stdio::null()).spawn().unwrap()).collect();
    assert!(runs.into_iter().all(|mut run| run.wait().unwrap().success()));
    let runs = lab.cli(&["log", "--runs", "--json"]).json();
    assert_eq!(
        runs.iter()
            .filter(|run| lab.cli(&["log", run["id"].as_str().unwrap()]).ok().contains("deny"))
            .count(),
        6
    );
}

#[test]
fn no_run_starts_unrecorded() {
    let lab = Lab::new();
    lab.write(
        "../.local/state/agent-run/record.db",
        "this is not a database, and is long enough to be taken for one",
    );
    lab.sh("touch started").exits(125).says(&["record.db"]);
    assert!(!lab.exists("started"));
}
