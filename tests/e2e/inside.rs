//! `agent-run why` and `check` from inside a run.

use serde_json::Value;

use crate::support::{Lab, SECRET, Server};

const OWN: &str = "/dev/.agent-run/agent-run";

#[test]
fn a_run_may_ask_what_it_may_do_and_why_it_failed() {
    let lab =
        Lab::with_policy("exec.deny = ['git push', 'perl']\nnet.allow = ['GET api.test/docs/**']");
    lab.write_program("tool", "#!/usr/bin/perl\n");
    lab.host("ln -s .env link");
    // The run finds the program without the test's own copy on its PATH.
    lab.set_env("PATH", "/usr/bin:/bin");
    let told = lab.works(
        "agent-run why | grep -q 'nothing has been denied'
        agent-run why write new ~/scratch; agent-run why exec git log; agent-run why request GET api.test/docs/a
        no agent-run why read link; no agent-run why exec git push; no agent-run why exec ./tool
        no agent-run why request POST api.test/docs/a; no agent-run why connect other.test:443
        agent-run why connect '*' 2>&1 | grep -q 'not one destination'
        agent-run check | grep -q 'policy.toml:2: exec.deny \"git push\"'
        no cat .env; no git push; no cat ~/.ssh/id_ed25519; echo =; agent-run why",
    );
    let (asked, failed) = told.split_once("=\n").unwrap();
    assert!(
        asked.contains("exec.deny \"perl\"") && asked.contains("files.deny \"/**/.env\""),
        "{asked}"
    );
    for part in ["files.deny = [\"!.env\"]", "exec.deny \"git push\"", "builtin/credentials.toml"] {
        assert!(failed.contains(part), "{failed}");
    }
    assert!(!failed.contains("other.test"), "a question is no attempt: {failed}");
    lab.cli(&["why"]).exits(125).says(&["needs a question"]);
}

#[test]
fn no_answer_shows_what_the_host_has() {
    let (lab, server) = (Lab::new(), Server::saying("host"));
    let outside = lab.root.path().join("outside");
    lab.set_env("HIDDEN", "/hidden-value");
    let script = format!(
        "for path in ~/notes ~/link ~/tool ~/.aws/config ~/vault/config {}/file; do
            cat $path 2>/dev/null || :
            for action in read write exec; do {OWN} why $action $path || :; done
            {OWN} why connect unix:$path || :
        done
        no {OWN} why read '$HIDDEN' 2>&1; no curl -s localhost:{}; {OWN} why; {OWN} check",
        outside.display(),
        server.port
    );
    let before = lab.works(&script);
    lab.host("cd ~; mkdir vault ../outside; touch notes vault/config ../outside/file; ln -s project/.env link; cp /bin/true tool");
    assert_eq!(lab.works(&script), before);
    lab.assert_denied(&[("read", "/notes", ""), ("connect", "127.0.0.1", "")]);
    assert!(before.contains(".aws/config") && !before.contains("hidden-value"), "{before}");
    assert!(!before.contains("connect 127.0.0.1"), "{before}");

    let linked = format!("no {OWN} why read ~/vault/config");
    let before = lab.works(&linked);
    lab.host("ln -s vault ~/.aws");
    assert_eq!(lab.works(&linked), before);
}

#[test]
fn the_view_holds_no_secret_and_follows_a_reload() {
    let secret = SECRET.trim();
    let rules = format!(
        "exec.deny = ['login {secret}']\ncontent.deny = ['codename-\\d']\nfiles.deny = ['a']
        [secrets.KEY]\nfrom = 'command:echo {secret}'\nhosts = ['api.test']"
    );
    let lab = Lab::with_policy(&rules);
    let script = format!(
        "no {OWN} why read a; touch asked; until [ -e reloaded ]; do sleep 0.05; done
        {OWN} why read a; no {OWN} why read b; {OWN} check"
    );
    std::thread::scope(|scope| {
        let mut command = lab.shell(&script);
        let run = scope.spawn(move || crate::support::Ran::of(&mut command).ok());
        crate::support::eventually("the run has asked", || lab.exists("asked"));
        lab.policy(&rules.replace("['a']", "['b']"));
        let reloaded = lab.cli(&["reload", "--all"]);
        lab.write("reloaded", "");
        reloaded.exits(0);
        let shown = run.join().unwrap();
        assert!(shown.contains("files.deny \"b\"") && shown.contains("secrets.KEY"), "{shown}");
        assert!(shown.contains("exec.deny \"login "), "{shown}");
        assert!(!shown.contains(secret) && !shown.contains("codename"), "{shown}");
    });
}

#[test]
fn a_hook_is_told_of_each_denial_once_and_bad_input_harms_nothing() {
    let lab = Lab::new();
    lab.write(
        "noise.py",
        "import socket\nfor line in b'\"Kill\"\\n', b'\\xff\\n':\n    s = socket.socket(socket.AF_UNIX)\n    \
         s.connect('\\0agent-run'); s.send(line); assert b'malformed' in s.recv(99)\n",
    );
    let told = lab.works(&format!(
        "hook() {{ echo '{{\"hook_event_name\": \"PostToolUse\"}}' | {OWN} why --hook; }}
        python3 noise.py; no {OWN} why --hook </dev/null; no sh -c ': >>{OWN}'; no rm {OWN}; hook >/dev/null
        no cat .env; no touch \"$(printf '.env.\\033[2J')\"; hook; hook"
    ));
    let told: Value = serde_json::from_str(&told).unwrap();
    assert_eq!(told["hookSpecificOutput"]["hookEventName"], "PostToolUse");
    let context = told["hookSpecificOutput"]["additionalContext"].as_str().unwrap();
    assert!(
        context.contains("!.env") && context.contains("[2J") && !context.contains('\x1b'),
        "{context}"
    );
}
