//! `agent-run import`

use serde_json::json;

use crate::support::{Lab, Ran, isolated, scale};

const SRT: &str = include_str!("../fixtures/import/srt.json");
const CODEX: &str = include_str!("../fixtures/import/codex.toml");
const RULES: &str = include_str!("../fixtures/import/rules.toml");
const DOCUMENT: &str = include_str!("../fixtures/import/document.yaml");

fn import(lab: &Lab, name: &str, text: impl AsRef<[u8]>, options: &[&str]) -> Ran {
    lab.write(name, text);
    lab.cli(&[&["import", name], options].concat())
}

/// Puts `policy` in force, and demands these verdicts on questions with `; ` between them.
#[track_caller]
fn expect(lab: &Lab, policy: &str, [allow, ask, deny]: [&str; 3]) {
    let list = |text: &str| json!(text.split_terminator("; ").map(str::trim).collect::<Vec<_>>());
    let tests =
        format!("[expect]\nallow = {}\nask = {}\ndeny = {}", list(allow), list(ask), list(deny));
    std::fs::write(lab.policy_path(), format!("{policy}\n{tests}")).unwrap();
    lab.cli(&["check"]).exits(0);
    std::fs::write(lab.policy_path(), policy).unwrap();
}

#[test]
fn srt_settings_keep_their_exceptions_and_gain_no_write_from_default() {
    let lab = Lab::new();
    let policy = import(&lab, "srt.json", SRT, &[]).says(&["\"docs/*.md\": not granted"]).ok();
    let allow = "read README.md; write src/a.c; read src/generated/a.c; read secrets/shown/a; \
        connect example.com:8443; \
        connect a.b.example.org:443; connect db.example.com:5432";
    let deny = "write README.md; write docs/a.md; write src/generated/a.c; write src/.bashrc; \
        read secrets/a; read a/b/c.pem; read ~/.cargo/bin/cargo; connect example.org:443; \
        connect uploads.example.org:443; connect example.com:22; connect db.example.com:443";
    expect(&lab, &policy, [allow, "", deny]);
    lab.write("src/a.c", "");
    lab.set_env("CI", "1");
    lab.set_env("API_TOKEN", "a-dummy-token");
    let shown = lab.works("touch src/b.c; no touch b.c; echo ${CI:-unset} $API_TOKEN");
    assert_eq!(shown, "unset agent-run-API_TOKEN-placeholder\n");
}

#[test]
fn an_exception_to_srts_denial_is_written_only_by_a_grant_within_that_denial() {
    let lab = Lab::new();
    for ([closed, open, written], allow, deny) in [
        (["secrets", "secrets/a", "."], "read secrets/a/b; write c", "write secrets/a/b"),
        (["~", ".", "src"], "read src/a", "write src/a"),
        (["~", ".", "."], "write src/a", "read ~/.cargo/bin/cargo"),
        (["app/[id]", "other", "."], "write app/a", "read app/[id]/a; read app/i/a"),
    ] {
        let files = json!({ "denyRead": [closed], "allowRead": [open], "allowWrite": [written] });
        let policy = import(&lab, "srt.json", json!({ "filesystem": files }).to_string(), &[]).ok();
        expect(&lab, &policy, [allow, "", deny]);
    }
}

#[test]
fn as_in_srt_no_name_may_lead_to_the_host_itself() {
    isolated(|| {
        let lab = Lab::new();
        lab.host("busybox ip address add 11.0.0.9/32 dev lo");
        import(&lab, "srt.json", SRT, &[]).exits(0).says(&["[11.0.0.9]:*"]);
    });
}

#[test]
fn what_default_would_let_through_stays_closed() {
    let lab = Lab::new();
    lab.host("git init -q");
    let policy = import(&lab, "srt.json", r#"{"filesystem": {"allowWrite": ["."]}}"#, &[]).ok();
    expect(&lab, &policy, ["write a", "", "read .env"]);
    lab.works("git status; no git config user.name Other; mkdir -p ~/.cache; touch ~/.cache/kept");
    lab.works("no test -e ~/.cache/kept");
}

#[test]
fn claude_codes_permissions_join_its_sandbox() {
    let lab = Lab::new();
    let settings = include_str!("../fixtures/import/claude.json");
    let policy = import(&lab, ".claude/settings.json", settings, &[]).ok();
    let allow = "write a; write ~/build/a; write /srv/shared/a; read vendor/a; exec git reset; \
        connect docs.example.com:443; tool mcp__dbx__query";
    let deny = "read a/b.key; write migrations/1.sql; write vendor/a; write .claude/skills/a; \
        exec git reset HEAD --hard; connect example.com:443; tool WebSearch; tool mcp__db__query";
    expect(&lab, &policy, [allow, "exec git push origin", deny]);
    // The user's own settings start their paths beside the file.
    import(&lab, "../.claude/settings.json", settings, &[])
        .exits(0)
        .says(&["~/.claude/migrations"]);
    // Elsewhere they may start at either.
    let policy = import(&lab, "ci/settings.json", settings, &[]).ok();
    expect(&lab, &policy, ["write a", "", "write migrations/1.sql; write ci/migrations/1.sql"]);
}

#[test]
fn in_a_codex_profile_the_most_specific_path_wins() {
    let lab = Lab::new();
    lab.write(".git", "gitdir: repository\n");
    let allow = "write a; read vendor/a; write vendor/patches/a; read .git/HEAD; \
        request GET example.org/a; request GET www.example.org/a";
    let deny = "write vendor/a; read private/a; read private/shared/a; read a/b.key; write .aws/a; write repository/a; \
        \
        write .git/index; request POST example.org/a; request GET ads-1.cdn.example.org/a";
    expect(&lab, &import(&lab, "config.toml", CODEX, &[]).ok(), [allow, "", deny]);

    let review = import(&lab, "config.toml", CODEX, &["--profile", "review"]).ok();
    let deny =
        "read README.md; write src/a; read /opt/a; read ~/.local/bin/a; connect example.org:443";
    expect(&lab, &review, ["read src/a; read /usr/bin/env", "", deny]);
    lab.write("src/a", "hello");
    assert_eq!(lab.works("cat src/a; no cat config.toml; no test -e ~/.gitconfig"), "hello");

    for mode in ["'read-only'", "'workspace-write'\ndefault_permissions = ':read-only'"] {
        let policy = import(&lab, "config.toml", format!("sandbox_mode = {mode}"), &[]).ok();
        expect(&lab, &policy, ["read a", "", "write a"]);
    }
}

#[test]
fn agent_os_policies_become_rules_on_tools_and_limits() {
    let lab = Lab::new();
    let fields = import(&lab, "a.yaml", include_str!("../fixtures/import/governance.yaml"), &[]);
    let policy = fields.says(&["tokens = 50000", "tool_calls = 10", "time = \"300s\""]).ok();
    expect(&lab, &policy, ["", "tool search", "tool read_file; tool refund"]);
    let policy = import(&lab, "a.yaml", "require_human_approval: yes", &[]).ok();
    expect(&lab, &policy, ["", "tool anything", ""]);

    let policy = import(&lab, "a.yaml", DOCUMENT, &[]).says(&["tokens = 9000"]).ok();
    let allow = "tool search; tool cancel; connect api.example.com:443";
    expect(&lab, &policy, [allow, "", "tool refund; tool other"]);

    let policy = import(&lab, "a.yaml", include_str!("../fixtures/import/actions.yaml"), &[]).ok();
    let deny = "read a/b.pem; write a/b.pem; connect example.com:443; tool drop_table";
    expect(&lab, &policy, ["write a; connect a.example.org:443", "tool send_email", deny]);
}

#[test]
fn among_aiagentos_rules_the_first_match_decides() {
    let lab = Lab::new();
    import(&lab, "rules.toml", RULES, &[]).exits(125).says(&["--profile: *, profile:standard"]);
    let policy = import(&lab, "rules.toml", RULES, &["--profile", "standard"]).ok();
    let allow = "write /srv/data/a/b; read /srv/logs/a; request POST api.example.com/v1/a";
    let deny = "read /srv/data/private/a; read /srv/logs/a/b; write /srv/logs/a; read README.md; \
        read /etc/passwd; request GET api.example.com/v2; connect api.example.com:80; tool other";
    expect(&lab, &policy, [allow, "", deny]);
    assert!(policy.contains(r#"allow = ["!*", "git status"]"#), "{policy}");
    let policy = import(&lab, "rules.toml", RULES, &["--profile", "*"]).ok();
    expect(&lab, &policy, ["read /srv/logs/a", "", "read /srv/data/a"]);
}

#[test]
fn random_ordered_rules_never_come_out_wider() {
    const PATHS: [&str; 5] = ["/srv/a", "/srv/a/b", "/srv/a/b/c", "/srv/a/d", "/srv/e"];
    // Each with the paths above that it matches. `a/**` matches `a/`, and so the directory itself.
    const OBJECTS: [(&str, &[usize]); 7] = [
        ("/srv/**", &[0, 1, 2, 3, 4]),
        ("/srv/*", &[0, 4]),
        ("/srv/a/**", &[0, 1, 2, 3]),
        ("/srv/a/b", &[1]),
        ("/srv/*/b/**", &[1, 2]),
        ("/srv/**c", &[2]),
        ("*", &[0, 1, 2, 3, 4]),
    ];
    let (lab, mut random, mut granted) = (Lab::new(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..scale(12).max(5) {
        let mut rule = |_| {
            let action = random.choice(["*", "*", "read", "write", "delete"]).unwrap();
            (action, random.choice(OBJECTS).unwrap(), random.choice(["allow", "deny"]).unwrap())
        };
        let mut rules: Vec<_> = (0..4).map(&mut rule).collect();
        rules.push(("*", OBJECTS[0], "allow"));
        let spell = |(action, (object, _), decision): &(&str, (&str, _), &str)| {
            format!(
                "[[rule]]\nsubject='*'\naction='{action}'\nobject='{object}'\ndecision='{decision}'\n"
            )
        };
        let text: String = rules.iter().map(spell).collect();
        let ran = import(&lab, "rules.toml", &text, &[]);
        if ran.status == 1 {
            continue;
        }
        std::fs::write(lab.policy_path(), ran.ok()).unwrap();
        for (ours, theirs) in [("read", &["read"][..]), ("write", &["write", "delete"])] {
            let answers = lab.cli(&[&["why", "--json", ours], &PATHS[..]].concat()).json();
            for (at, _) in answers.iter().enumerate().filter(|(_, it)| it["verdict"] == "allow") {
                granted += 1;
                for action in theirs {
                    let first = rules
                        .iter()
                        .find(|it| ["*", action].contains(&it.0) && it.1.1.contains(&at));
                    assert_eq!(first.unwrap().2, "allow", "{action} {}\n{text}", PATHS[at]);
                }
            }
        }
    }
    assert!(granted > 0);
}

#[test]
fn a_restriction_that_is_lost_is_listed_and_must_be_accepted() {
    let lab = Lab::new();
    let write_only =
        "[[rule]]\nsubject = '*'\naction = 'write'\nobject = '/srv/**'\ndecision = 'allow'";
    for (name, text, lost) in [
        ("a.json", r#"{"filesystem": {"denyread": ["a"]}}"#, "filesystem.denyread"),
        ("a.json", r#"{"network": {"deniedDomains": ["ads.*"]}}"#, "deniedDomains[0] \"ads.*\""),
        ("a.json", r#"{"permissions": {"deny": ["Bash(curl * | sh)"]}}"#, "permissions.deny[0]"),
        ("a.toml", "[permissions.a.network.mitm]\nversion = 2", "permissions.a.network.mitm"),
        ("a.json", r#"{"permissions": {"deny": ["Bash(eval:*)"]}}"#, "not a program"),
        ("a.toml", write_only, "can be deleted too"),
        ("a.yaml", "blocked_patterns: [a.b]", "arguments of local tools"),
        ("a.yaml", "max_tokens: 9\ndrift_threshold: 0.1", "drift_threshold 0.1"),
        ("a.yaml", &DOCUMENT.replace("token_count", "cost"), "rules[3] (cost gt)"),
    ] {
        let refused = import(&lab, name, text, &[]).exits(1).says(&[lost, "--partial"]);
        assert_eq!(refused.stdout, "");
        let policy = import(&lab, name, text, &["--partial"]).ok();
        assert!(policy.contains("# NOT ENFORCED") && policy.contains(lost), "{policy}");
    }
    let report = &lab.cli(&["import", "a.yaml", "--json"]).exits(1).json()[0];
    assert!(report["policy"].is_null() && report["lost"][0].is_string(), "{report}");
}

#[test]
fn text_in_the_file_stays_text() {
    let lab = Lab::new();
    let settings = json!({
        "filesystem": { "allowWrite": ["$HOME", "{a,b}", "x\", \"/", "~root", "\u{fffd}"], "denyRead": ["!.env"] },
        "network": { "allowedDomains": ["10.0.0.0/8", "GET example.com", "unix:80", "example.com:1-999"] },
        "\u{1b}[2J\n[net]": 1,
    });
    let ran = import(&lab, "a.json", settings.to_string(), &["--partial"]).exits(0);
    assert!(!(ran.stderr + &ran.stdout).contains('\u{1b}') && !ran.stdout.contains("\n[net]"));
    let deny =
        "write ~/a; write a; write /srv/a; read .env; connect 10.0.0.1:80; connect example.com:80";
    expect(&lab, &ran.stdout, ["", "", deny]);
    lab.cli(&["why", "write", "{a,b}", "x\", \"/a"]).exits(0);
}

#[test]
fn files_as_people_save_them_give_the_same_policy() {
    let lab = Lab::new();
    for (name, text) in [("a.json", SRT), ("a.toml", CODEX), ("a.yaml", DOCUMENT)] {
        let clean = import(&lab, name, text, &[]).ok();
        let saved = format!("\u{feff}{}", text.replace('\n', " \r\n"))
            .replace("example.", "Example.")
            .replace("\"secrets\"", "\" secrets \"");
        assert_eq!(import(&lab, name, &saved, &[]).ok(), clean);
        let wide: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(import(&lab, "no-extension", wide, &[]).ok(), clean);
    }
}

#[test]
fn bad_and_huge_input_is_refused_with_its_cause() {
    let lab = Lab::new();
    let level = |at| format!("a{}: &a{0} [{}]\n", at + 1, vec![format!("*a{at}"); 9].join(", "));
    let bomb = format!("a0: &a0 x\n{}", (0..20).map(level).collect::<String>());
    let echo = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(5000));
    for (name, text, cause) in [
        ("a.json", " ".repeat(1 << 20), "larger than 256 KiB"),
        ("a.json", "[".repeat(100_000), "recursion limit"),
        ("a.toml", format!("a = {}", "[".repeat(100_000)), "TOML"),
        ("a.yaml", "[".repeat(100_000), "YAML"),
        ("a.yaml", bomb, "YAML"),
        ("a.yaml", echo, "YAML"),
        ("a.yaml", "max_tokens: 1\nmax_tokens: 2".into(), "duplicate"),
        ("a.yaml", "max_tokens: lots".into(), "max_tokens \"lots\": expected a whole number"),
        (
            "a.json",
            r#"{"filesystem": {"denyRead": "a"}}"#.into(),
            "denyRead \"a\": expected a list",
        ),
        ("a.json", r#"{"name": "a"}"#.into(), "no settings of srt"),
        ("a.toml", "[permissions.a]\nextends = 'a'".into(), "cycle"),
        ("a.toml", "\n".into(), "it is empty"),
    ] {
        assert_eq!(import(&lab, name, text, &[]).exits(125).says(&[cause]).stdout, "");
    }
}
