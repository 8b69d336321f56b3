//! `reload`

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use libc::*;

use crate::call;
use crate::requests::site;
use crate::support::{Lab, Ran};

fn reload(lab: &Lab, policy: &str) -> Ran {
    lab.policy(policy);
    lab.cli(&["reload", "it"])
}

#[test]
fn rules_on_files_and_programs_narrow_and_widen() {
    let lab = Lab::with_policy("files.deny = ['a']\nfiles.read = ['~/notes']");
    ["a", "b", "../notes/plan"].iter().for_each(|name| lab.write(name, "text"));
    let (mut probe, plan) = (lab.named_probe("it"), lab.path("../notes/plan"));
    let mut state = || {
        let reads = ["a", "b", plan.to_str().unwrap()].map(|name| probe.read(name).is_ok());
        (reads, call!(probe, "exec", SYS_execve, "s:/usr/bin/true", "v:true", 0) == 0)
    };
    assert_eq!(state(), ([false, true, true], true));
    for _ in 0..2 {
        reload(&lab, "\nfiles.deny = ['b']\nexec.deny = ['true']").exits(0);
        assert_eq!(state(), ([true, false, false], false));
        lab.cli(&["pause", "it"]).exits(0);
        reload(&lab, "files.deny = ['a']\nfiles.read = ['~/notes']").exits(0);
        lab.cli(&["resume", "it"]).exits(0);
        assert_eq!(state(), ([false, true, true], true));
    }
    probe.finish();
    lab.assert_denied(&[("read", "/a", "policy.toml:2"), ("read", "/b", "policy.toml:3")]);
    assert_eq!(lab.logged(&["--action", "reload"], &["target"]).len(), 4);
    lab.write("run.jsonl", lab.cli(&["log", "export"]).says(&["exec.deny = ['true']"]).ok());
    lab.cli(&["log", "verify", "run.jsonl"]).exits(0);
}

#[test]
fn what_both_policies_say_holds_throughout() {
    let lab = Lab::with_policy("files.deny = ['secret']");
    ["secret", "public"].iter().for_each(|name| lab.write(name, ""));
    let script = "exec 2>/dev/null; : >started; until [ -e stop ]; do true <public; if true <secret; then exit 9; fi; done";
    let mut run =
        lab.agent_run(&["-q", "--name", "it", "--", "sh", "-ec", script]).spawn().unwrap();
    crate::support::eventually("it has started", || lab.exists("started"));
    for round in 0..crate::support::scale(30) {
        let padding: String = (0..round % 5 * 7).map(|at| format!("'**/x{round}{at}', ")).collect();
        reload(&lab, &format!("files.deny = [{padding}'sec{}']", ["ret", "*"][round % 2])).exits(0);
    }
    lab.write("stop", "");
    assert!(run.wait().unwrap().success());
}

#[test]
fn a_change_that_cannot_be_made_says_why_and_changes_nothing() {
    let lab = Lab::with_policy("files.read = ['~/notes']");
    ["a", "../notes/plan", "../other/plan"].iter().for_each(|name| lab.write(name, "text"));
    let mut probe = lab.named_probe("it");
    for (change, why) in [
        ("files.read = ['~/other']", "needs wider walls"),
        ("files.write = ['~/notes']", "is read-only in the run"),
        ("net.allow = ['GET api.test/**']", "no authority"),
        ("record.level = 'all'", "needs new traps"),
        ("env.set = { A = 'b' }", "environment"),
        ("net.publish = [3000]", "published ports"),
        ("files.raed = []", "did you mean `read`"),
    ] {
        reload(&lab, &format!("files.deny = ['a']\n{change}"))
            .exits(1)
            .says(&["was not reloaded", why]);
        assert!(probe.read("a").is_ok());
    }
    lab.write("agent-run.toml", "version = 1\nfiles.deny = ['a']");
    reload(&lab, "").exits(1).says(&["not trusted"]);
    lab.cli(&["trust"]).exits(0);
    reload(&lab, "").exits(0);
    assert_eq!(probe.read("a"), Err(EACCES));
}

#[test]
fn secrets_are_read_again_and_open_connections_are_judged_again() {
    let secret = "[secrets.TOKEN]\nhosts = ['api.test']\nfrom = 'file:~/token'";
    let (lab, site) = site(&format!("net.allow = ['*.test:PORT']\n{secret}"));
    lab.write("../token", "first-dummy-value");
    let agent = "
import http.client, os, sys
kept = {name: http.client.HTTPSConnection(os.environ[name]) for name in ['API', 'OTHER']}
for line in sys.stdin:
    name, path = line.split()
    try:
        kept[name].request('GET', path, headers={'Authorization': os.environ['TOKEN']})
        answer = kept[name].getresponse()
        print(answer.status, answer.read().decode().strip()[:27], flush=True)
    except OSError:
        print('cut', flush=True)
";
    let mut run = lab
        .agent_run(&["--name", "it", "--", "python3", "-c", agent])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut output) =
        (run.stdin.take().unwrap(), BufReader::new(run.stdout.take().unwrap()).lines());
    let mut get =
        |line: &str| writeln!(input, "{line}").and_then(|()| output.next().unwrap()).unwrap();
    assert_eq!(
        [get("API /echo"), get("API /a"), get("OTHER /")],
        ["200 agent-run-TOKEN-placeholder", "200 ok", "200 ok"]
    );
    assert!(site.seen()[0].contains("first-dummy-value"));

    lab.write("../token", "second-dummy-value");
    lab.cli(&["reload", "it"]).exits(0);
    assert_eq!([get("API /echo"), get("OTHER /")], ["200 agent-run-TOKEN-placeholder", "200 ok"]);
    assert!(site.seen()[0].contains("second-dummy-value"));

    site.policy(
        &lab,
        &format!("net.allow = ['api.test:PORT']\nnet.deny = ['GET api.test/a']\n{secret}"),
    );
    lab.cli(&["reload", "it"]).exits(0);
    assert_eq!([&get("API /a")[..3], &get("API /b"), &get("OTHER /")], ["403", "200 ok", "cut"]);
    assert_eq!(site.first_lines(), ["GET /b HTTP/1.1"]);
    drop(input);
    assert!(run.wait().unwrap().success());
    assert_eq!(lab.logged(&["--action", "connect"], &["target"]).len(), 2);
}
