//! What is recorded, and how `log` finds it.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::requests::site;
use crate::support::{Lab, SECRET, Server};

#[test]
fn a_run_has_its_policy_its_enforcers_and_its_outcome() {
    let lab = Lab::with_policy("files.deny = ['hidden']");
    lab.sh("exit 3").exits(3);
    let run = &lab.cli(&["log", "--runs", "--json"]).json()[0];
    assert_eq!([&run["state"], &run["outcome"], &run["level"]], ["ended", "exited", "changes"]);
    assert!(
        run["enforcers"].to_string().contains("\"landlock-")
            && run["policy_digest"].as_str().unwrap().len() == 64
    );
    lab.cli(&["log", "export"]).says(&[
        "files.deny = ['hidden']",
        "builtin/credentials.toml",
        "command-line",
    ]);
}

#[test]
fn changes_to_the_hosts_files_are_recorded_and_those_in_private_directories_are_not() {
    let lab = Lab::new();
    lab.write("old", "");
    lab.works(": >/tmp/a; : >~/b; : >/dev/null; cat old; echo >>old; mkdir d; : >d/f; mv d/f g; ln g h; ln -s g i; chmod 600 g; rm h; rmdir d; no rm gone");
    assert_eq!(
        lab.logged(&["--action", "write"], &["detail/change", "target", "detail/from"]),
        [
            "modify old",
            "mkdir d",
            "create d/f",
            "rename g d/f",
            "link h g",
            "symlink i g",
            "metadata g",
            "delete h",
            "delete d",
        ]
    );
    assert_eq!(lab.logged(&["--action", "write"], &["rule"])[0], "builtin/workspace.toml:6");
    assert_eq!(lab.logged(&["--action", "read", "--verdict", "allow"], &["target"]), [""; 0]);
}

#[test]
fn reads_are_recorded_at_level_all_and_repeats_are_folded() {
    let lab = Lab::with_policy("record.level = 'all'");
    lab.write("d/notes", "");
    lab.works("ls d; for i in 1 2 3 4 5; do : <d/notes; sleep 0.03; done");
    let reads = lab.logged(&["--action", "read", "--path", "d"], &["target", "count"]);
    let times: u32 = reads[1..]
        .iter()
        .map(|it| it.strip_prefix("d/notes ").unwrap().parse::<u32>().unwrap())
        .sum();
    assert_eq!((&*reads[0], times), ("d 1", 5));
    lab.works("i=0; while [ $i -lt 300 ]; do : <d/notes; i=$((i + 1)); done");
    assert!(lab.logged(&["--path", "d/notes"], &["count"]).len() < 100);
}

#[test]
fn connections_have_their_sizes_and_secrets_their_names() {
    let echo = Server::raw(|stream| {
        std::io::copy(&mut std::io::Read::take(&stream, 1000), &mut &stream).map(drop)
    });
    let (lab, site) = site(&format!(
        "net.allow = ['*.test:PORT', 'localhost:{}']\n[secrets.TOKEN]\nhosts = ['api.test']\nfrom = 'env:REAL'",
        echo.port
    ));
    lab.set_env("REAL", SECRET.trim());
    lab.works(&format!(
        "curl -sH \"X-Key: $TOKEN\" https://$API/a?q=1; curl -s https://$OTHER/b; curl -s http://$OTHER/c; head -c 1000 /dev/zero | busybox nc 127.0.0.1 {} >/dev/null",
        echo.port
    ));
    let port = site.port;
    assert_eq!(
        lab.logged(&["--action", "request"], &["target"]),
        [format!("GET api.test:{port}/a"), format!("GET other.test:{port}/c")]
    );
    assert_eq!(
        lab.logged(&["--action", "secret"], &["target", "detail/to"]),
        [format!("TOKEN api.test:{port}")]
    );
    let mut opened =
        lab.logged(&["--action", "close", "--host", "Other.Test."], &["detail/opened"]);
    opened.sort();
    assert_eq!(opened, ["false", "true"]);
    assert_eq!(
        lab.logged(
            &["--action", "close", "--host", "127.0.0.1"],
            &["detail/sent", "detail/received"]
        ),
        ["1000 1000"]
    );
}

#[test]
fn a_large_download_arrives_whole_and_is_counted() {
    let content: Vec<u8> = (0..2_000_000_u32).flat_map(u32::to_le_bytes).collect();
    let sent = content.clone();
    let server = crate::support::Server::raw(move |mut stream| {
        std::io::Write::write_all(&mut stream, &sent)
    });
    let lab = Lab::with_policy(&format!("net.allow = ['localhost:{}']", server.port));
    lab.works(&format!("bash -c 'cat </dev/tcp/127.0.0.1/{} >got'", server.port));
    assert!(std::fs::read(lab.path("got")).unwrap() == content);
    assert_eq!(lab.logged(&["--action", "close"], &["detail/received"]), ["8000000"]);
}

#[test]
fn credentials_in_arguments_and_policies_are_never_stored() {
    let (lab, key) = (
        Lab::with_policy("env.set = { DB_PASSWORD = 'dummy0' }"),
        format!("ghp_{}", "dummy1".repeat(6)),
    );
    let words = [
        "--token",
        "dummy2",
        "https://me:dummy3@host.test/?sig=dummy4&page=2",
        "--password=dummy5 dummy6",
        &key,
    ];
    lab.cli(&[&["--", "sh", "-c", "/bin/true \"$@\"; : >$5", "sh"], &words[..]].concat()).exits(0);
    lab.host("no grep -rl 'dummy[0-9]' ~/.local/state/agent-run");
    lab.cli(&["log"])
        .says(&["--token '[redacted]'", "https://me:[redacted]@host.test/?sig=[redacted]&page=2"]);
}

#[test]
fn log_filters_across_runs() {
    let lab = Lab::new();
    lab.cli(&["--name", "one", "--", "sh", "-c", "mkdir src; touch src/a srcs; cat .env"]).exits(1);
    lab.cli(&["--name", "two", "--", "mv", "src/a", "b"]).exits(0);
    let found = |filter: &str| {
        lab.logged(&filter.split(' ').collect::<Vec<_>>(), &["detail/change", "target"])
    };
    let uid = rustix::process::getuid().as_raw();
    assert_eq!(found("--action write"), ["rename b"]);
    assert_eq!(
        found("--all --path src"),
        ["mkdir src", "create src/a", "metadata src/a", "rename b"]
    );
    assert_eq!(found("--name one --verdict deny"), [".env"]);
    assert_eq!(found(&format!("--user {uid} --program mkdir")), ["mkdir src"]);
    assert_eq!(found(&format!("--user {}", uid + 1)), [""; 0]);
    assert_eq!(found("--all --path /usr/bin/cat"), ["/usr/bin/cat .env"]);
    assert_eq!(lab.logged(&["--since", "2h", "--action", "exec"], &["seq"]).len(), 5);
    assert_eq!(found("--until yesterday"), [""; 0]);
    assert_eq!(found("--on tuesday"), [""; 0]);
    let first_run =
        lab.cli(&["log", "--runs", "--json"]).json()[0]["ended"].as_str().unwrap().to_owned();
    assert_eq!(found(&format!("--since {first_run} --action write")), ["rename b"]);
    lab.cli(&["log", "--since", "soon"]).exits(125).says(&["yesterday"]);
    lab.cli(&["log", "--all"]).says(&["(one)", "(two)"]);
}

#[test]
fn the_tree_shows_who_started_what_also_through_a_subshell() {
    let lab = Lab::new();
    lab.works("(id >/dev/null; :); env sh -c 'uname; :' >/dev/null; :");
    let tree = lab.cli(&["log", "--tree", "--json"]).json();
    let shown = tree.iter().map(|it| {
        format!("{} {}", it["depth"], it["target"].as_str().unwrap().split(' ').next().unwrap())
    });
    assert_eq!(
        Vec::from_iter(shown),
        ["0 /usr/bin/sh", "1 /usr/bin/id", "1 /usr/bin/env", "2 /usr/bin/sh", "3 /usr/bin/uname"]
    );
    lab.cli(&["log", "--tree"]).says(&["      /usr/bin/uname"]);
}

#[test]
fn follow_shows_events_as_they_happen_and_ends_with_the_run() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    let mut follower = lab.agent_run(&["log", "--follow"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    for name in ["first", "second"] {
        assert!(probe.open(name, libc::O_CREAT) >= 0);
        assert!(lines.any(|line| line.contains(&format!("{name} (create)"))));
    }
    probe.finish();
    assert!(follower.wait().unwrap().success());
}
