//! The built-in policies for agents and toolchains, apart from the programs that they are for.

use crate::support::{Lab, SECRET};

#[test]
fn each_meets_its_own_expectations_and_starts_with_no_key() {
    let lab = Lab::new();
    for name in
        ["claude", "codex", "gemini", "aider", "opencode", "python", "node", "rust", "git-ssh"]
    {
        assert!(!lab.cli(&["check", name]).ok().contains("0 of 0"), "{name}");
        assert!(!lab.cli(&["-p", name, "--", "env"]).ok().contains("placeholder"), "{name}");
    }
}

#[test]
fn only_an_optional_secret_may_be_missing() {
    let lab = Lab::new();
    for from in ["env:KEY", "file:~/key"] {
        let secret = format!("[secrets.KEY]\nfrom = '{from}'\nhosts = ['api.test']");
        lab.policy(&secret);
        lab.sh("true").exits(125).says(&["cannot read the secret KEY"]);
        lab.policy(&format!("{secret}\noptional = true"));
        assert_eq!(lab.works("echo ${KEY-unset}"), "unset\n");
    }
    lab.write("../key", SECRET);
    assert_eq!(lab.works("echo $KEY"), "agent-run-KEY-placeholder\n");
}

#[test]
fn an_agents_settings_last_and_never_reach_the_hosts() {
    let lab = Lab::with_policy("extends = ['claude', 'codex']");
    lab.write("../.codex/auth.json", SECRET);
    lab.write("../.claude/CLAUDE.md", "habits");
    lab.works(
        "no cat ~/.codex/auth.json; grep -q habits ~/.claude/CLAUDE.md; no sh -c 'echo >>~/.claude/CLAUDE.md'
        grep -q sandbox_mode ~/.codex/config.toml; echo mine >~/.codex/config.toml
        echo mine >~/.claude/settings.json; mkdir .claude; no mkdir .claude/skills",
    );
    assert_eq!(lab.works("cat ~/.codex/config.toml ~/.claude/settings.json"), "mine\nmine\n");
    assert!(!lab.exists("../.codex/config.toml") && !lab.exists("../.claude/settings.json"));
}

#[test]
fn registries_come_from_the_users_settings_without_their_tokens() {
    let (lab, secret) = (Lab::with_policy("extends = ['python', 'node', 'rust']"), SECRET.trim());
    lab.write("../.npmrc", format!("registry=https://npm.test/\n@acme:registry = http://acme.test:81/a\n//npm.test/:_authToken={secret}"));
    lab.write("../.config/pip/pip.conf", format!("[global]\nindex-url = https://me:{secret}@pip.test/simple\nextra-index-url =\n  https://extra.test/?key={secret}\n  https://*/\n  https://me:1/{secret}@pip.test/"));
    lab.write("../.config/uv/uv.toml", "[[index]]\nurl = 'https://uv.test/simple'\ndefault = true");
    lab.write(
        "../.cargo/config.toml",
        format!("[registries.own]\nindex = 'sparse+https://cargo.test/'\ntoken = '{secret}'"),
    );
    lab.set_env("CARGO_REGISTRIES_OTHER_INDEX", "sparse+https://other.test/");
    lab.write(".npmrc", "registry=https://planted.test/");

    let hosts = [
        "npm.test:443",
        "acme.test:81",
        "pip.test:443",
        "extra.test:443",
        "uv.test:443",
        "cargo.test:443",
        "other.test:443",
    ];
    lab.cli(&[&["why", "connect"][..], &hosts].concat()).exits(0);
    lab.cli(&["why", "connect", "planted.test:443"]).exits(1).says(&["deny"]);
    lab.cli(&["why", "--program", "python3", "connect", "planted.test:443"])
        .exits(1)
        .says(&["ask"]);
    let given =
        lab.works("cat ~/.npmrc ~/.config/pip/pip.conf ~/.config/uv/uv.toml ~/.cargo/config.toml");
    assert!(hosts.iter().all(|host| given.contains(host.split(':').next().unwrap())), "{given}");
}

#[test]
fn a_remote_is_asked_about_until_the_user_names_it() {
    let lab = Lab::with_policy("extends = ['git-ssh']");
    lab.write("../.ssh/known_hosts", "known");
    lab.host("git init -q");
    lab.works("git remote add origin git@git.test:a.git; grep -q known ~/.ssh/known_hosts; no cat ~/.ssh/id_ed25519");
    let why = ["why", "--program", "git", "connect", "git.test:22"];
    lab.cli(&why).exits(1).says(&["ask connect"]);
    lab.cli(&["why", "connect", "git.test:22"]).exits(1).says(&["deny connect"]);
    lab.cli(&[&["--net", "git.test:22"][..], &why].concat()).exits(0);
}

#[test]
fn an_agent_that_is_not_installed_is_not_found() {
    let lab = Lab::new();
    lab.set_env("PATH", "/nowhere");
    lab.cli(&["-p", "claude", "--", "claude"]).exits(127).says(&["command not found"]);
}
