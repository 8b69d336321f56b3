//! The daemon: who may do what, hostile clients, and its own death.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use libc::*;

use super::{ADMIN, ALICE, AUDITOR, BOB, CAROL, assert_nothing_is_left, install, names, root};
use crate::control::{counting, is_counting, states};
use crate::support::{Lab, Ran, eventually};

const KILL_DAEMON: &str = "systemctl kill -s KILL agent-run.service";

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn a_user_gets_ebpf_and_a_record_that_is_roots_and_a_connection_starts_the_daemon() {
    install("");
    root("systemctl stop agent-run.service; systemctl is-active agent-run.socket");
    let lab = Lab::of_user(ALICE);
    lab.host("agent-run -- sh -ec ': >made; no() { ! \"$@\"; }; no cat .env; no ls /run/agent-run/daemon.sock'; cat .env");
    let run = lab.cli(&["log", "--runs", "--json"]).json().pop().unwrap();
    assert_eq!((&run["decider"], &run["uid"]), (&"ebpf".into(), &ALICE.into()));
    lab.assert_denied(&[("read", "project/.env", "builtin/workspace.toml")]);
    lab.host("no ls /var/lib/agent-run; no ls ~/.local/state/agent-run/record.db; agent-run log export >run.jsonl; agent-run log verify run.jsonl");
    let fed = || root("systemctl show -p WatchdogTimestampMonotonic agent-run.service");
    let before = fed();
    eventually("the watchdog is fed", || fed() != before);
    assert_nothing_is_left();
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn users_see_and_control_their_own_runs_and_the_groups_everyones() {
    install("");
    let [alice, bob, auditor, admin] = [ALICE, BOB, AUDITOR, ADMIN].map(Lab::of_user);
    alice.policy("files.ask = ['asked']");
    let mut probe = alice.named_probe("alices");
    probe.tell(&format!("{SYS_mkdir}\ts:asked\t0755"));
    let (question, id) = (alice.questions(1)[0]["id"].clone(), alice.events()[0]["run"].clone());
    let (question, id) = (question.as_str().unwrap(), id.as_str().unwrap());

    assert!(!names(&bob).contains(&"alices".into()) && states(&bob).is_empty());
    assert!(!bob.cli(&["log", "--all"]).ok().contains(id));
    for words in [
        &["log", id][..],
        &["log", "export", id],
        &["kill", id],
        &["approve", question],
        &["log", "--user", "alice"],
    ] {
        bob.cli(words).exits(125);
    }
    auditor.cli(&["log", "--user", "alice"]).exits(0).says(&["(alices)"]);
    auditor.cli(&["kill", id]).exits(1).says(&["may control it"]);
    auditor.cli(&["approve", question]).exits(125).says(&["may control it"]);
    auditor.cli(&["log", "prune", "--max-age", "0s"]).exits(125).says(&["admin group"]);
    admin.cli(&["approve", question]).exits(0);
    assert_eq!(probe.answer(), "0");

    admin.cli(&["pause", "alices"]).exits(0);
    alice.cli(&["resume", "alices"]).exits(1).says(&["an administrator has paused it"]);
    admin.cli(&["resume", "alices"]).exits(0);
    assert_eq!(probe.read(".env"), Err(EACCES));
    // Whatever the supervisor, which is the user's own process, does.
    root(&format!("kill -STOP {}", probe.child.id()));
    admin.cli(&["kill", "alices"]).exits(0);
    assert_eq!(probe.finish(), Some(137));
    let by_admin = alice
        .logged(&["alices"], &["action", "detail/by"])
        .into_iter()
        .filter(|it| it.ends_with(" admin"));
    assert_eq!(
        Vec::from_iter(by_admin),
        ["write admin", "pause admin", "resume admin", "kill admin"]
    );
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn a_reload_swaps_the_kernels_tables_for_that_run_alone() {
    install("");
    let lab = Lab::of_user(ALICE);
    lab.host("echo >a; echo >b");
    lab.policy("files.deny = ['a']");
    let mut probes = ["it", "other"].map(|name| lab.named_probe(name));
    lab.policy("files.deny = ['b']");
    lab.cli(&["reload", "it"]).exits(0);
    root(KILL_DAEMON);
    let reads = probes.each_mut().map(|probe| ["a", "b"].map(|name| probe.read(name).is_ok()));
    assert_eq!(reads, [[true, false], [false, true]]);
    assert_eq!(probes.map(|probe| probe.finish()), [Some(0); 2]);
    assert_eq!(lab.logged(&["it", "--verdict", "deny", "--action", "read"], &["target"]), ["b"]);
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn a_timer_cannot_undo_a_pause() {
    install("");
    let lab = Lab::of_user(ALICE);
    let mut run = counting(&lab, "counter");
    assert!(!lab.cli(&["pause", "counter"]).ok().contains("has no cgroup"));
    // As a timer of the agent's would.
    root(&format!("pkill -CONT -u {ALICE}"));
    assert!(!is_counting(&lab, "counter"));
    lab.cli(&["resume", "counter"]).exits(0);
    eventually("it goes on", || is_counting(&lab, "counter"));
    run.kill().and_then(|()| run.wait()).unwrap();
    assert_nothing_is_left();
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn what_a_client_sends_is_not_believed_and_what_it_takes_is_bounded() {
    install("--runs-per-user 2 --record-per-user 200KiB");
    let (alice, bob) = (Lab::of_user(ALICE), Lab::of_user(BOB));
    let mut probes = ["first", "second"].map(|name| alice.named_probe(name));
    alice.sh("true").exits(125).says(&["has 2 runs already"]);
    let id = alice.events()[0]["run"].clone();
    let init = root(&format!("pgrep -P {}", probes[0].child.id()));

    let stream = UnixStream::connect("/run/agent-run/daemon.sock").unwrap();
    let mut answers = BufReader::new(&stream).lines().map_while(Result::ok);
    let request = |json: &str| format!(r#"{{"version":1,"request":{json}}}"#);
    for (line, error) in [
        ("\u{0}{]".into(), "malformed"),
        ("[".repeat(10_000), "malformed"),
        (r#"{"version":2,"request":{"new":1}}"#.into(), "version 1"),
        (request(r#"{"enrol":{"run":"../../x","init":1}}"#), "no run's id"),
        (request(r#"{"enrol":{"run":"aaaaaaaaaaaa","init":1}}"#), "not the first of a run"),
        (
            request(&format!(r#"{{"enrol":{{"run":"aaaaaaaaaaaa","init":{}}}}}"#, init.trim())),
            "not the first of a run",
        ),
        (request(&format!(r#"{{"resume":{{"run":{id}}}}}"#)), "no such run"),
        (request(r#"{"append":[]}"#), "writes no run's record"),
    ] {
        writeln!(&stream, "{line}").unwrap();
        let answer = answers.next().unwrap();
        assert!(answer.starts_with("{\"error\"") && answer.contains(error), "{answer}");
    }
    // A policy is shown only through a run that had it.
    let runs = alice.cli(&["log", "--runs", "--json"]).json();
    let digest = runs.iter().find(|run| run["id"] == id).unwrap()["policy_digest"].to_string();
    for (digest, is_shown) in [(digest, true), (format!("\"{}\"", "0".repeat(64)), false)] {
        let query = format!(r#"{{"query":{{"policy":{{"run":{id},"digest":{digest}}}}}}}"#);
        writeln!(&stream, "{}", request(&query)).unwrap();
        let said: String = answers.by_ref().take_while(|answer| answer != "\"done\"").collect();
        assert_eq!(said.contains("builtin/default.toml"), is_shown, "{said}");
    }
    writeln!(&stream, "{}", request("\"hello\"")).unwrap();
    assert!(answers.next().unwrap().starts_with("{\"hello\""));
    _ = (&stream).write_all(&vec![b' '; 17 << 20]);
    assert!(answers.any(|answer| answer.contains("more than 16 MiB")));
    let idle: Vec<_> =
        (0..30).map(|_| UnixStream::connect("/run/agent-run/daemon.sock").unwrap()).collect();
    assert!(
        BufReader::new(&idle[29]).lines().next().unwrap().unwrap().contains("too many connections")
    );

    bob.sh("i=0; while :; do i=$((i + 1)); : >f$i; done")
        .exits(125)
        .says(&["share of the host's record"]);
    assert_eq!(probes[0].read(".env"), Err(EACCES));
    assert_eq!(probes.map(|probe| probe.finish()), [Some(0); 2]);
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn the_host_can_require_the_daemon() {
    install("");
    let lab = Lab::of_user(ALICE);
    root(
        "mkdir -p /etc/agent-run; printf 'version = 1\\nrequire_daemon = true\\nrecord.level = \"all\"' >/etc/agent-run/host.toml",
    );
    let with_daemon = (
        lab.sh("true").status,
        lab.logged(&["--action", "read", "--verdict", "allow"], &["target"]).len(),
    );
    root("systemctl stop agent-run.socket agent-run.service");
    let without = Ran::of(lab.command("agent-run").args(["--", "true"]));
    root("rm -r /etc/agent-run");
    std::assert_matches!(with_daemon, (0, 1..));
    without.exits(125).says(&["host.toml:2", "the daemon is required"]);
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn a_hundred_runs_of_three_users_outlive_ten_deaths_of_the_daemon() {
    install("--metrics 127.0.0.1:9464");
    let labs = [ALICE, BOB, CAROL].map(Lab::of_user);
    labs.iter().for_each(|lab| _ = lab.host("touch 0 1 2"));
    let metric = |name: &str| {
        root(&format!(
            "curl -sS --retry 9 --retry-all-errors 127.0.0.1:9464/metrics | grep '^agent_run_{name} '"
        ))
    };
    let start = |number: usize| {
        let (denied, name) = ((number / 3 % 3).to_string(), format!("soak{number}"));
        crate::support::Probe::start(
            labs[number % 3].agent_run(&["--deny", &denied, "--name", &name, "--", "probe"]),
        )
    };
    let mut probes: Vec<_> = (0..90).map(start).collect();
    for _ in 0..10 {
        root(KILL_DAEMON);
        probes.push(start(probes.len()));
        for (number, probe) in probes.iter_mut().enumerate() {
            let opens = ["0", "1", "2"].map(|name| probe.open(name, O_RDONLY) >= 0);
            assert_eq!(opens, [0, 1, 2].map(|it| it != number / 3 % 3), "run {number}");
        }
        labs[0].host("cat 0 1 2 .env");
        std::thread::sleep(Duration::from_millis(300));
    }
    assert_eq!(
        [metric("runs"), metric("ebpf_runs")],
        ["agent_run_runs 100\n", "agent_run_ebpf_runs 100\n"]
    );
    root("curl -fsS 127.0.0.1:9464/health");
    probes.iter_mut().for_each(|probe| drop(probe.child.stdin.take()));
    assert!(probes.into_iter().all(|probe| probe.finish() == Some(0)));

    // Each denial is in the record, or is counted there as lost.
    let as_root = Lab::new();
    let runs = as_root.cli(&["log", "--runs", "--json"]).json();
    let soaked =
        || runs.iter().filter(|run| run["name"].as_str().is_some_and(|it| it.starts_with("soak")));
    let events =
        as_root.cli(&["log", "--all", "--json", "--verdict", "deny", "--program", "probe"]).json();
    let recorded = events
        .iter()
        .filter(|it| soaked().any(|run| run["id"] == it["run"]))
        .map(|it| &it["count"]);
    let counted: u64 =
        recorded.chain(soaked().map(|run| &run["lost"])).filter_map(|it| it.as_u64()).sum();
    assert_eq!(
        (soaked().filter(|run| run["status"] == 0).count(), counted),
        (100, (91..=100).sum())
    );
    as_root.cli(&["log", "verify"]).exits(0);
    assert_nothing_is_left();
    assert_eq!(metric("ebpf_runs"), "agent_run_ebpf_runs 0\n");
    root("no agent-run daemon --metrics 0.0.0.0:9464");
}
