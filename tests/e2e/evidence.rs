//! `log verify`, `export` and `prune`: what was changed is named, and a crash is not tampering.

use std::process::Stdio;
use std::time::Duration;

use crate::support::{Lab, Ran, eventually, isolated, scale};

const STATE: &str = "~/.local/state/agent-run";

/// Three runs. The second has events 1 to 6 at `seq` 2 to 7.
fn recorded() -> (Lab, String) {
    let lab = Lab::new();
    lab.cli(&["--", "true"]).exits(0);
    lab.works(": >a; : >b; : >c; : >d; true <.env 2>/dev/null || :");
    let id = lab.events()[0]["run"].as_str().unwrap().into();
    lab.cli(&["--", "true"]).exits(0);
    lab.host(&format!("cp -R {STATE} ~/whole"));
    verify(&lab).exits(0).says(&["ok: 3 runs and 8 events"]);
    (lab, id)
}

fn verify(lab: &Lab) -> Ran {
    lab.cli(&["log", "verify"])
}

fn tamper(lab: &Lab, sql: &str) -> Ran {
    lab.host(&format!("rm -r {STATE}; cp -R ~/whole {STATE}"));
    lab.database().execute_batch(sql).unwrap();
    verify(lab).exits(1)
}

#[test]
fn an_edit_to_any_field_is_named() {
    let (lab, id) = recorded();
    let edits = [
        "time = time + 1",
        "pid = 9",
        "program = 'x'",
        "action = 'exec'",
        "target = '/x'",
        "verdict = 'allow'",
        "enforced = 0",
        "rule = 'x'",
        "reason = 'x'",
        "fix = NULL",
        "count = 2",
        "detail = '{\"by\":\"x\"}'",
        "hash = zeroblob(32)",
        "signature = zeroblob(64)",
        "verdict = 'maybe'",
        "time = 'noon'",
    ];
    for edit in edits {
        tamper(&lab, &format!("UPDATE events SET {edit} WHERE seq = 7"))
            .says(&[&id, " 6 w", "at seq 7"]);
    }
    for edit in [
        "name = 'x'",
        "uid = uid + 1",
        "command = '[]'",
        "started = 0",
        "decider = 'x'",
        "level = 'all'",
        "enforcers = '[]'",
    ] {
        tamper(&lab, &format!("UPDATE runs SET {edit} WHERE number = 2"))
            .says(&[&id, "its description was edited"]);
    }
    for edit in ["status = 1", "ended = 0", "lost = 1", "outcome = 'killed'", "seal = NULL"] {
        tamper(&lab, &format!("UPDATE runs SET {edit} WHERE number = 2"))
            .says(&[&id, "its end was edited"]);
    }
    tamper(&lab, "UPDATE policies SET layers = replace(layers, '.env', '.x')")
        .says(&["its policy"]);
}

#[test]
fn what_was_removed_inserted_or_reordered_is_named() {
    let (lab, id) = recorded();
    let copy = "INSERT INTO events SELECT 9, time, run, pid, program, action, target, verdict, enforced, rule, reason, fix, count, detail";
    let unseal = "UPDATE runs SET ended = NULL, status = NULL, outcome = NULL, events = NULL, seal = NULL WHERE number = 2";
    let cases = [
        ("DELETE FROM events WHERE seq = 4", "event 3 was removed (at seq 5)"),
        ("DELETE FROM events WHERE seq IN (2, 3)", "events 1 to 2 were removed"),
        (
            &format!("{copy}, position, hash, signature FROM events WHERE seq = 4"),
            "an event was inserted after event 6 (at seq 9)",
        ),
        (
            &format!("{copy}, 7, hash, signature FROM events WHERE seq = 7"),
            "event 7 was edited, inserted or reordered",
        ),
        (
            "UPDATE events SET seq = -seq WHERE seq IN (3, 4); UPDATE events SET seq = 7 + seq WHERE seq < 0",
            "event 2 was reordered",
        ),
        ("DELETE FROM events WHERE seq IN (6, 7)", "its tail was cut: events 5 to 6 were removed"),
        (&format!("DELETE FROM events WHERE seq = 7; {unseal}"), "its tail was cut"),
        ("DELETE FROM runs WHERE number = 2", "it has events, but was removed"),
    ];
    for (sql, named) in cases {
        tamper(&lab, sql).says(&[&format!("run {id}: {named}")]);
    }
    for number in [1, 2, 3] {
        let sql = format!(
            "DELETE FROM events WHERE run = (SELECT id FROM runs WHERE number = {number}); DELETE FROM runs WHERE number = {number}"
        );
        tamper(&lab, &sql).says(&[&format!("run number {number} was removed")]);
    }
    // A later run does not cover it up, and nor does a new database.
    lab.works("true");
    verify(&lab).exits(1).says(&["run number 3 was removed"]);
    lab.host(&format!("rm {STATE}/record.db*"));
    lab.works("true");
    verify(&lab).exits(1).says(&["runs number 1 to 4 were removed"]);
}

#[test]
fn hashes_that_are_made_anew_as_the_manual_says_do_not_help() {
    let (lab, id) = recorded();
    lab.write("rehash.py", include_str!("../fixtures/rehash.py"));
    let rehash = format!("python3 rehash.py {STATE}/record.db 7");
    lab.host(&rehash);
    verify(&lab).exits(0);
    lab.database().execute_batch("UPDATE events SET verdict = 'allow' WHERE seq = 7").unwrap();
    lab.host(&rehash);
    verify(&lab).exits(1).says(&[&id, "6 w", "rewritten, hashes and all"]);
}

#[test]
fn the_index_cannot_be_made_to_hide_events() {
    let lab = Lab::new();
    lab.works("for i in $(busybox seq 300); do : >f$i; done");
    lab.host(&format!("cp -R {STATE} ~/whole"));
    verify(&lab).exits(0);
    for sql in [
        "DELETE FROM blocks WHERE number = 1",
        "UPDATE blocks SET terms = zeroblob(64)",
        "UPDATE blocks SET latest = 0",
    ] {
        tamper(&lab, sql).says(&["the index does not match"]);
    }
}

#[test]
fn a_crash_is_told_from_a_cut_tail() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    assert_eq!(probe.read(".env"), Err(libc::EACCES));
    eventually("the denial is written", || lab.denials().len() == 1);
    verify(&lab).exits(0).says(&["is still running"]);
    probe.child.kill().unwrap();
    probe.finish();
    verify(&lab).exits(0).says(&["crashed", "whole up to event 2"]);
    lab.cli(&["log"]).says(&["crashed", "may be missing"]);
    lab.host(&format!("cp -R {STATE} ~/whole"));
    tamper(&lab, "DELETE FROM events WHERE position = 2")
        .says(&["its tail was cut: event 2 was removed"]);
    lab.host(&format!("rm {STATE}/anchors/run-*"));
    verify(&lab).exits(1).says(&["its tail was cut"]);
}

#[test]
fn the_record_verifies_after_a_kill_at_any_moment() {
    let (lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(5));
    for _ in 0..scale(20) {
        let runs = [(); 3].map(|()| {
            lab.shell("while :; do : >f$$; rm f$$; done").stderr(Stdio::null()).spawn().unwrap()
        });
        for mut run in runs {
            std::thread::sleep(Duration::from_micros(random.u64(..70_000)));
            run.kill().and_then(|()| run.wait()).unwrap();
        }
        lab.works("true");
        verify(&lab).exits(0);
    }
    assert!(verify(&lab).ok().matches("crashed").count() > 2);
}

#[test]
fn sixty_four_runs_write_at_once() {
    let lab = Lab::new();
    let script = "read go; for i in $(busybox seq 50); do : >$$-$go-$i; done";
    let mut runs: Vec<_> =
        (0..64).map(|_| lab.shell(script).stdin(Stdio::piped()).spawn().unwrap()).collect();
    eventually("all are running", || {
        lab.cli(&["log", "--runs"]).stdout.matches("  running  ").count() == 64
    });
    for (number, run) in runs.iter_mut().enumerate() {
        std::io::Write::write_all(run.stdin.as_mut().unwrap(), format!("{number}\n").as_bytes())
            .unwrap();
    }
    assert!(runs.into_iter().all(|mut run| run.wait().unwrap().success()));
    assert_eq!(lab.logged(&["--all", "--action", "write"], &["target"]).len(), 64 * 50);
    verify(&lab).exits(0).says(&["ok: 64 runs"]);
}

#[test]
fn a_stalled_writer_holds_the_agent_back_and_loses_nothing() {
    const FILES: usize = 9000;
    let (lab, script) = (
        Lab::new(),
        format!("mkdir d; read go; for i in $(busybox seq {FILES}); do : >d/$i; done"),
    );
    let mut run = lab.shell(&script).stdin(Stdio::piped()).spawn().unwrap();
    eventually("it has started", || lab.exists("d"));
    let db = lab.database();
    db.execute_batch("BEGIN IMMEDIATE").unwrap();
    std::io::Write::write_all(run.stdin.as_mut().unwrap(), b"\n").unwrap();
    let (made, mut before) = (|| lab.path("d").read_dir().unwrap().count(), 0);
    eventually("it is held back", || {
        std::thread::sleep(Duration::from_millis(300));
        std::mem::replace(&mut before, made()) == before && before > 0
    });
    assert!(before < FILES);
    drop(db);
    assert!(run.wait().unwrap().success());
    assert_eq!(lab.logged(&["--action", "write"], &["seq"]).len(), FILES + 1);
}

#[test]
fn a_full_disk_ends_the_run_and_the_record_says_so() {
    isolated(|| {
        let lab = Lab::new();
        lab.host("mkdir -p ~/.local/state; mount -t tmpfs -o size=1200k disk ~/.local/state");
        lab.works(": >fits");
        lab.sh("i=0; while :; do i=$((i + 1)); : >f$i; done")
            .exits(125)
            .says(&["can no longer be recorded"]);
        lab.host("mount --options-mode ignore -o remount,size=20m ~/.local/state");
        verify(&lab).exits(0).says(&["could no longer be recorded", "ok: 2 runs"]);
        lab.host("umount ~/.local/state");
    });
}

#[test]
fn an_export_verifies_elsewhere_with_the_public_key_alone() {
    let ((lab, id), auditor) = (recorded(), Lab::new());
    let (export, key) = (lab.cli(&["log", "export", &id]).ok(), lab.cli(&["log", "key"]).ok());
    auditor.write("key", &key);
    let verify = |text: &str, key: &str| {
        auditor.write("run.jsonl", text);
        auditor.cli(&["log", "verify", "run.jsonl", "--key", key])
    };
    verify(&export, key.trim()).exits(0).says(&["ok: 1 run and 6 events"]);
    verify(&format!("\u{feff}{}\r\n", export.replace('\n', " \r\n")), "key").exits(0);
    auditor.cli(&["log", "verify", "run.jsonl"]).exits(125).says(&["--key"]);
    assert!(!auditor.exists("../.local"));

    let lines: Vec<_> = export.lines().collect();
    let without = |at: usize| [&lines[..at], &lines[at + 1..]].concat().join("\n");
    verify(&export.replace("\"verdict\":\"deny\"", "\"verdict\":\"allow\""), "key")
        .exits(1)
        .says(&["event 6 was edited"]);
    verify(&without(1), "key").exits(1).says(&["its policy"]);
    verify(&without(3), "key").exits(1).says(&["event 2 was removed"]);
    verify(&without(7), "key").exits(1).says(&["its tail was cut"]);
    verify(&without(0), "key").exits(125).says(&["not an exported run"]);
    auditor.works("true");
    verify(&export, auditor.cli(&["log", "key"]).ok().trim()).exits(1).says(&["another key"]);
}

#[test]
fn pruning_is_asked_for_and_leaves_the_rest_verifiable() {
    let (lab, _) = recorded();
    let mut long_lived = lab.named_probe("service");
    assert_eq!(long_lived.read(".env"), Err(libc::EACCES));
    lab.cli(&["log", "prune", "--max-age", "1d"]).exits(0).says(&["removed 0 runs and 0 events"]);
    std::thread::sleep(Duration::from_millis(2100));
    lab.works(": >young");
    lab.cli(&["log", "prune", "--max-age", "2s"]).exits(0).says(&["removed 3 runs and 10 events"]);
    assert!(long_lived.open("later", libc::O_CREAT) >= 0);
    long_lived.finish();
    verify(&lab).exits(0).says(&["ok: 2 runs and 3 events"]);
    lab.cli(&["log", "service"]).says(&["later", "pruning has taken the first 2 events"]);
    lab.write("run.jsonl", lab.cli(&["log", "export", "service"]).ok());
    lab.cli(&["log", "verify", "run.jsonl"]).exits(0);

    lab.works("for i in $(busybox seq 4000); do : >f$i; done");
    lab.cli(&["log", "prune", "--max-size", "500KiB"]).exits(0);
    let pages: u32 = lab.database().query_one("PRAGMA page_count", [], |row| row.get(0)).unwrap();
    assert!(pages * 4 <= 500 && (500..4000).contains(&lab.events().len()), "{pages}");
    verify(&lab).exits(0);

    // It must not be a way to have tampering signed.
    lab.database().execute_batch("UPDATE events SET time = 0").unwrap();
    lab.cli(&["log", "prune", "--max-age", "1d"]).exits(125).says(&["tampered"]);
}

#[test]
fn a_record_in_format_1_opens_whole() {
    let lab = Lab::new();
    lab.write("../.local/state/agent-run/record.db", "");
    let format_1 = include_str!("../fixtures/record-1.sql");
    lab.database().execute_batch(format_1).unwrap();
    let runs = lab.cli(&["log", "--runs"]).ok();
    assert!(
        runs.contains("(nightly)")
            && runs.contains("exit 1  cat .env")
            && runs.contains("crashed  sleep 9"),
        "{runs}"
    );
    let fields = [
        "seq", "time", "pid", "program", "action", "target", "verdict", "enforced", "rule",
        "reason", "fix",
    ];
    assert_eq!(
        lab.logged(&["nightly"], &fields),
        [
            "1 2027-01-01T00:00:00.001Z 2 agent-run exec /usr/bin/cat .env allow true builtin/default.toml:38 exec.allow \"*\" null",
            "3 2027-01-01T00:00:00.003Z 2 cat read /w/.env deny true builtin/workspace.toml:9 files.deny \"/**/.env\" files.deny = [\"!.env\"]",
        ]
    );
    lab.works("true");
    verify(&lab).exits(0).says(&["ok: 3 runs and 4 events", "count 7 denials"]);

    // Going back to it is no way to have forged events signed.
    lab.host(&format!("rm {STATE}/record.db*"));
    lab.database().execute_batch(format_1).unwrap();
    verify(&lab).exits(125).says(&["put back to format 1"]);
}
