//! Writing, checking, explaining and trusting policies.

use crate::support::{Lab, Ran};

#[test]
fn a_mistake_is_shown_in_place_with_a_suggestion_and_nothing_starts() {
    let lab = Lab::new();
    let mistakes = [
        ("[files]\ndney = ['x']", ":3", "did you mean `deny`?"),
        ("[file]", ":2", "did you mean `files`?"),
        ("read = ['x']", ":2", "belongs under [files]"),
        ("files.deny = 'x'", ":2", r#"files.deny = ["x"]"#),
        ("files.deny = [x]", ":2", "strings go in quotes"),
        ("files.deny = ['[a']", ":2", "never closed"),
        ("files.read = ['$NOWHERE/x']", ":2", "NOWHERE is not set"),
        ("mode = 'adit'", ":2", r#"mode = "audit""#),
        ("net.allow = ['https://api.test/v1']", ":2", r#"write "api.test""#),
        ("net.allow = ['api.test:70000']", ":2", "1 to 65535"),
        ("net.allow = [\"a\\u001b[2Jb.test\"]", ":2", "not a host name"),
        ("extends = ['defualt']", ":2", "did you mean `default`?"),
        ("expect.deny = ['open x']", ":2", "expected read, write"),
    ];
    for (text, line, suggestion) in mistakes {
        lab.policy(text);
        let quoted = text.lines().last().unwrap();
        let ran = lab.sh("touch started").exits(125).says(&[
            &format!("policy.toml{line}"),
            quoted,
            "^",
            suggestion,
        ]);
        assert!(!ran.stderr.contains('\u{1b}') && !lab.exists("started"));
    }
    lab.cli(&["-p", "missing.toml", "--", "true"]).exits(125);
    std::fs::remove_file(lab.policy_path()).unwrap();
    lab.cli(&["-p", "missing.toml", "--", "true"])
        .exits(125)
        .says(&["missing.toml", "No such file"]);
    lab.cli(&["--net", "a b", "--", "true"]).exits(125).says(&["command-line:2", "a b"]);
}

#[test]
fn an_empty_allow_list_allows_nothing() {
    let lab = Lab::with_policy(
        "extends = []\nfiles.read = ['/usr', '/bin', '/lib', '/lib64']\nexec.allow = []",
    );
    lab.cli(&["--", "/usr/bin/true"]).exits(126).says(&["policy.toml:4"]);
    lab.policy("extends = []\nfiles.read = ['/usr', '/bin', '/lib', '/lib64']\nfiles.write = []\nexec.allow = ['*']");
    assert_eq!(
        lab.works(
            "no touch x; no touch /tmp/x; no cat /etc/passwd; echo > /dev/null; ls -A; echo $LANG"
        ),
        "\n"
    );
}

#[test]
fn layers_join_in_order_and_the_last_match_wins() {
    let lab = Lab::with_policy(
        "extends = ['home/parent.toml', 'home/./parent.toml']\nfiles.deny = ['!logs/public']",
    );
    lab.write(
        "../parent.toml",
        "\u{feff}version = 1\r\n[files]\r\ndeny = [' logs ']\r\n[net]\r\nallow = ['API.Test.']\r\n",
    );
    let why = |args: &[&str]| lab.cli(&[&["--json", "why"], args].concat()).json().remove(0);
    assert!(why(&["read", "logs/private"])["rule"].as_str().unwrap().ends_with("parent.toml:3"));
    assert_eq!(why(&["read", "logs/public"])["verdict"], "allow");
    assert_eq!(why(&["read", "logs/public", "--deny", "**/public"])["rule"], "command-line:2");
    assert_eq!(why(&["connect", "api.test:443"])["verdict"], "allow");
    assert_eq!(why(&["connect", "api.test:22"])["fix"], r#"net.allow = ["api.test:22"]"#);
}

#[test]
fn why_answers_with_its_exit_status_and_names_the_rule() {
    let lab = Lab::with_policy("exec.deny = ['git push --force*']");
    lab.cli(&["why", "write", "src/main.rs", "/tmp/agent-run-new-name", "/dev/null"])
        .exits(0)
        .says(&["builtin/workspace.toml:"]);
    lab.cli(&["why", "read", "README", ".env"]).exits(1).says(&[
        "allow read README",
        "deny read .env",
        r#"files.deny = ["!.env"]"#,
    ]);
    lab.cli(&["why", "read", "~/.ssh/id_ed25519"]).exits(1).says(&["builtin/credentials.toml:"]);
    lab.cli(&["why", "write", "~/.bashrc"]).exits(1).says(&[r#"files.write = ["~/.bashrc"]"#]);
    lab.cli(&["why", "write", "/usr/bin/x"]).exits(1);
    lab.cli(&["why", "exec", "git", "push"]).exits(0);
    lab.cli(&["why", "exec", "git", "push", "--force"]).exits(1).says(&["policy.toml:2"]);
    lab.cli(&["why", "exec", "git push --force"]).exits(1);
}

#[test]
fn check_runs_the_policys_own_tests_and_names_each_rules_enforcer() {
    let lab = Lab::with_policy(
        "files.deny = ['*.pem']\nnet.allow = ['api.test']\nexpect.deny = ['read a.pem', 'connect other.test:443']",
    );
    lab.cli(&["check"]).exits(0).says(&[
        "2 of 2 expectations met, 0 warnings",
        "broker]",
        "[network namespace, gateway]",
    ]);
    lab.policy("expect.allow = ['read .env']");
    lab.cli(&["check"])
        .exits(1)
        .says(&["policy.toml:2: expected allow, got deny", "builtin/workspace.toml:"]);
    assert_eq!(lab.cli(&["check", "--json"]).exits(1).json()[0]["expectations"][0]["ok"], false);
}

#[test]
fn check_warns_of_rules_that_do_nothing() {
    let lab = Lab::new();
    let idle = [
        ("files.read = ['~/no-such-directory']", "does not exist"),
        ("files.deny = ['/srv/ungranted']", "nothing grants"),
        ("files.write = ['.env.local']", "shadowed by files.deny"),
        ("files.deny = ['a/*.key', '!a']", "shadowed by files.deny \"!a\""),
        ("extends = []\nfiles.readonly = ['!a']", "no earlier entry"),
        ("net.deny = ['!a.test']", "no earlier entry"),
        ("exec.allow = ['git']", "begin the list with \"!*\""),
        ("net.allow = ['a.x.test']\nnet.deny = ['*.x.test']", "shadowed by net.deny"),
    ];
    for (text, warning) in idle {
        lab.policy(text);
        lab.cli(&["check"]).exits(0).says(&[warning, " 1 warning"]);
    }
}

#[test]
fn ten_thousand_rules_work() {
    let shapes = ["data/set-N/private", "**/secret-N.key", "services/N/*.pem", "vendor/N/**/token"];
    let rules: String = (0..10_000)
        .map(|n| format!("'{}',\n", shapes[n % 4].replace('N', &n.to_string())))
        .collect();
    let lab = Lab::with_policy(&format!("files.deny = [\n{rules}]"));
    for name in
        ["data/set-9996/private", "a/secret-5001.key", "vendor/3/a/b/token", "a/secret-5000.key"]
    {
        lab.write(name, "");
    }
    lab.works("cat a/secret-5000.key; no cat data/set-9996/private; no cat a/secret-5001.key; no cat vendor/3/a/b/token");
    lab.assert_denied(&[
        ("read", "set-9996", "policy.toml:9999"),
        ("read", "secret-5001", "policy.toml:5004"),
    ]);
}

#[test]
fn a_policy_past_the_limits_or_in_a_cycle_is_refused() {
    let lab = Lab::new();
    let excesses = [
        (format!("files.deny = [{}]", "'a',".repeat(20_001)), "20000 rules"),
        ("#".repeat(3 << 20), "2 MiB"),
        (format!("files.deny = ['{}']", "{a,b}".repeat(20)), "256 alternatives"),
        (format!("files.deny = ['*a{}']", "[ab]".repeat(30)), "too large a DFA"),
        (format!("files.deny = {}", "[".repeat(10_000)), "invalid TOML"),
        ("extends = ['home/other.toml']".into(), "forms a cycle"),
    ];
    lab.write("../other.toml", "version = 1\nextends = ['../policy.toml']");
    for (text, cause) in excesses {
        lab.policy(&text);
        assert!(lab.cli(&["check"]).exits(125).says(&[cause]).stderr.len() < 2000);
    }
}

#[test]
fn a_projects_policy_counts_only_as_it_was_trusted() {
    let lab = Lab::new();
    lab.write("agent-run.toml", "version = 1\nextends = ['team.toml']");
    lab.write("team.toml", "version = 1\nfiles.deny = ['!.env']");
    lab.sh("true").exits(125).says(&["not trusted", "agent-run trust"]);
    lab.cli(&["check"]).exits(0).says(&["not trusted"]);
    lab.cli(&["trust"]).exits(0).says(&["agent-run.toml", "team.toml"]);
    lab.sh("cat .env; for file in agent-run.toml team.toml; do no touch $file; no rm $file; no mv $file moved; done").ok();
    lab.host("echo >> team.toml");
    lab.sh("true").exits(125).says(&["has changed"]);
}

#[test]
fn a_run_cannot_plant_a_policy_for_the_next() {
    let lab = Lab::new();
    lab.host("git init -q; mkdir real; echo 'version = 1' > real/policy.toml; ln -s real link");
    let script = "! touch agent-run.toml && ! rm link && ! mv real moved; mkdir sub; echo 'version = 1' > sub/agent-run.toml; cd sub; agent-run trust";
    lab.cli(&["-p", "link/policy.toml", "--", "sh", "-c", script]).ok();
    assert!(lab.exists("link/policy.toml") && !lab.exists("agent-run.toml"));
    Ran::of(lab.shell("true").current_dir(lab.path("sub"))).exits(125).says(&["not trusted"]);
}

#[test]
fn init_writes_a_short_policy_that_fits_the_project_and_passes_its_check() {
    let lab = Lab::new();
    lab.host("touch Cargo.toml server.pem; mkdir -p .github/workflows");
    lab.cli(&["init"]).ok();
    let written = lab.read("agent-run.toml");
    assert!(written.contains("Rust project") && written.lines().count() < 40, "{written}");
    lab.cli(&["check"]).exits(0).says(&["5 of 5", "0 warnings"]);
    lab.works("no cat server.pem; no touch .github/workflows/ci.yml; touch Cargo.toml");
    lab.cli(&["init"]).exits(125).says(&["exists already"]);
    assert_eq!(lab.read("agent-run.toml"), written);
}

#[test]
fn home_is_not_taken_for_a_workspace_unless_it_is_named() {
    let lab = Lab::new();
    Ran::of(lab.shell("true").current_dir(&lab.home)).exits(125).says(&["--workspace"]);
    lab.cli(&["--workspace", "..", "--", "touch", "../made"]).ok();
    assert!(lab.exists("../made"));
}

#[test]
fn a_later_policys_parents_do_not_undo_an_earlier_policy() {
    let lab = Lab::with_policy("extends = []\nexec.allow = ['!*', 'git']");
    lab.write("plain.toml", "version = 1");
    lab.cli(&["-p", "plain.toml", "why", "exec", "id"]).exits(1).says(&["policy.toml:3"]);
    lab.cli(&["-p", "plain.toml", "why", "exec", "git"]).exits(0);
}

#[test]
fn a_flag_that_names_a_file_from_the_wrong_place_is_refused() {
    let lab = Lab::new();
    lab.host("git init -q; mkdir sub; touch sub/key");
    let deny = |path| {
        Ran::of(lab.agent_run(&["--deny", path, "--", "cat", "key"]).current_dir(lab.path("sub")))
    };
    deny("key").exits(125).says(&["did you mean", "sub/key"]);
    deny("sub/key").exits(1);
}

#[test]
fn the_lines_suggested_for_a_program_work() {
    let rules = "[exec]\nallow = ['!*', 'sh']\ndeny = ['tool']";
    let lab = Lab::with_policy(rules);
    lab.write_program("tool", "#!/bin/sh\n");
    let fix = lab.cli(&["--json", "why", "exec", "./tool"]).exits(1).json()[0]["fix"].clone();
    lab.write("fix.toml", format!("version = 1\n{}", fix.as_str().unwrap()));
    lab.cli(&["-p", "fix.toml", "--", "./tool"]).ok();
}

#[test]
fn damaged_tables_in_the_cache_are_compiled_afresh() {
    let lab = Lab::new();
    lab.write(".env", "");
    lab.works("true");
    // Their lengths stay, and most of each is zeros, as after a power cut.
    lab.host(
        "for file in ~/.local/state/agent-run/compiled/*; do
            size=$(stat -c %s $file); busybox truncate -s $((size / 20)) $file; busybox truncate -s $size $file
        done",
    );
    lab.works("no cat .env; echo >allowed");
}
