//! `learn` and `replay`. What learns can reach the network, so it runs with no way out.

use crate::support::{Lab, SECRET, Server, isolated};

fn learn(lab: &Lab, options: &[&str], script: &str) -> crate::support::Ran {
    lab.cli(&[&["learn"], options, &["--", "sh", "-ec", script]].concat())
}

/// The entries of a policy, in order.
fn entries(text: &str) -> Vec<&str> {
    text.lines()
        .filter(|line| line.starts_with("  ") || line.ends_with("= ["))
        .map(|it| it.trim().trim_end_matches([',', '[', ' ', '=']))
        .collect()
}

#[test]
fn a_command_passes_under_the_small_policy_that_is_learned_from_it() {
    isolated(|| {
        let (lab, server) = (Lab::new(), Server::saying("hello"));
        lab.policy("net.hosts = { 'api.test' = '127.0.0.1' }");
        lab.host(
            "cd ~; mkdir -p data/a data/b out .config/tool dotfiles tools other; touch data/a/1 data/a/2 data/b/3 data/4 other/unread .toolrc
            echo one >other/read; echo set >dotfiles/conf; ln -s ~/dotfiles/conf .config/tool/conf; cp /usr/bin/true tools/mine",
        );
        let script = format!(
            "cat ~/data/a/1 ~/data/a/2 ~/data/b/3 ~/data/4 ~/.toolrc ~/other/read ~/.config/tool/conf; ~/tools/mine; git init -q
            f=$(mktemp -p ~/out); mv $f ~/out/result; f=$(mktemp); rm $f; mkdir -p ~/.cache/x; : >here; curl -sS api.test:{0}/a api.test:{0}/b",
            server.port
        );
        assert_ne!(lab.sh(&script).status, 0);
        let bare = learn(&lab, &["-o", "../learned.toml"], &script)
            .exits(0)
            .says(&["These walls remain", "wrote"])
            .stdout;
        let (host, bundle) = (
            format!("\"api.test:{}\"", server.port),
            format!("\"{}\"", crate::support::BUNDLE.display()),
        );
        assert_eq!(
            entries(&lab.read("../learned.toml")),
            [
                "read",
                &bundle,
                "\"~/.config/tool/conf\"",
                "\"~/.toolrc\"",
                "\"~/data\"",
                "\"~/other/read\"",
                "\"~/tools/mine\"",
                "write",
                "\"~/out\"",
                "allow",
                &host,
            ]
        );
        let confined = lab.cli(&["-p", "../learned.toml", "--", "sh", "-ec", &script]).exits(0);
        assert_eq!(confined.stdout, bare);
        lab.cli(&["-p", "../learned.toml", "--", "cat", "../other/unread"]).exits(1);
    });
}

#[test]
fn no_credential_is_granted_and_each_is_named() {
    isolated(|| {
        let lab = Lab::new();
        lab.write("../.config/tool/token.json", SECRET);
        lab.write("../.config/tool/unread.pem", SECRET);
        lab.write("../.config/tool/settings", "");
        let script = "ls ~/.config/tool; cat ~/.config/tool/settings ~/.config/tool/token.json .env >/dev/null; ! cat ~/.ssh/id_ed25519";
        learn(&lab, &[], script).exits(0).says(&[
            "not granted: read .env",
            "not granted: read ~/.ssh/id_ed25519",
            "not granted: read ~/.config/tool/token.json",
            "agent-run trust",
        ]);
        lab.sh("true").exits(125).says(&["not trusted"]);
        lab.cli(&["trust"]).exits(0);
        lab.works("cd ~/.config/tool; cat settings; no cat token.json; no cat unread.pem; no cat ~/project/.env; no cat ~/.ssh/id_ed25519");
    });
}

#[test]
fn a_past_runs_denials_become_a_suggestion_and_apply_keeps_the_comments() {
    let lab = Lab::with_policy("# Mine.\n[files]\nreadonly = ['fixed'] # for now");
    lab.write("../notes/plan", "");
    let script = "cat ~/notes/plan; touch fixed; cat .env; curl -s api.test; exit 0";
    lab.sh(&format!("set +e; {script}")).exits(0);
    lab.cli(&["learn", "--from"]).exits(0).says(&[
        "\"~/notes/plan\"",
        "\"!fixed\", # lifts",
        "\"api.test\"",
        "# Not granted: read .env",
    ]);
    assert!(!std::fs::read_to_string(lab.policy_path()).unwrap().contains("notes"));
    lab.cli(&["learn", "--apply", "--from"]).exits(0).says(&["added to"]);
    let policy = std::fs::read_to_string(lab.policy_path()).unwrap();
    assert!(
        policy.contains("# Mine.") && policy.contains("'fixed', \"!fixed\"] # for now"),
        "{policy}"
    );
    lab.works("cat ~/notes/plan; touch fixed; no cat .env");
    lab.cli(&["learn", "-o", ".env", "--from"]).exits(125).says(&["exists already"]);
}

#[test]
fn replay_lists_what_another_policy_would_change() {
    let lab = Lab::with_policy("record.level = 'all'\nexec.deny = ['uname']");
    lab.write("docs/a", "");
    lab.works("git init -q; cat docs/a; mv docs/a b; : >b; no uname; no curl -s api.test; cp /usr/bin/true /tmp; /tmp/true; id");
    lab.works("id");
    lab.cli(&["replay", lab.policy_path().to_str().unwrap()])
        .exits(0)
        .says(&["in 2 runs: 0 newly allowed, 0 newly asked about, 0 newly denied"]);
    lab.write(
        "../new.toml",
        "version = 1\nfiles.deny = ['docs']\nexec.ask = ['id']\nnet.allow = ['api.test']",
    );
    let replayed = lab.cli(&["replay", "../new.toml", "--json"]).exits(0).json();
    let shown = replayed.iter().map(|it| {
        format!(
            "{} {} {}",
            it["verdict"],
            it["action"],
            it["target"].as_str().unwrap().rsplit('/').next().unwrap()
        )
        .replace('"', "")
    });
    assert_eq!(
        Vec::from_iter(shown),
        [
            "deny read a",
            "deny write a",
            "ask exec id",
            "allow connect api.test:80",
            "allow exec uname"
        ]
    );
    assert_eq!(replayed[2]["count"], 2);
    lab.cli(&["replay", "../new.toml"]).says(&[
        "newly denied read",
        "new.toml:2",
        "newly allowed exec /usr/bin/uname",
    ]);
}
