//! The host's own policy, and hosts on which a run cannot start.

use crate::support::{Lab, Ran, Server, isolated};

pub fn set_host_policy(text: &str) {
    std::fs::create_dir_all("/etc/agent-run").unwrap();
    std::fs::write("/etc/agent-run/host.toml", format!("version = 1\n{text}")).unwrap();
}

#[test]
fn the_hosts_denials_cannot_be_lifted_or_audited_away() {
    isolated(|| {
        let server = Server::saying("hello");
        set_host_policy(
            "files.deny = ['/**/*.key']\nexec.deny = ['uname']\nnet.deny = ['bad.test']\nenv.pass = ['PATH']",
        );
        let lifts = "files.deny = ['!**']\nexec.deny = ['!uname']\nnet.deny = ['!bad.test']\nnet.allow = ['*:*']\nenv.pass = ['*']";
        let lab = Lab::new();
        lab.write("a.key", "");
        for mode in ["enforce", "audit"] {
            lab.policy(&format!("mode = '{mode}'\n{lifts}\nnet.hosts = {{ 'bad.test' = '127.0.0.1', 'good.test' = '127.0.0.1' }}"));
            lab.works(&format!("touch b; id; curl -sS good.test:{0}; no cat a.key; no uname; no curl -s bad.test:{0}; test -z \"$LANG\"", server.port));
            lab.assert_denied(&[
                ("read", "a.key", "host.toml:2"),
                ("exec", "uname", "host.toml:3"),
                ("connect", "bad.test", "host.toml:4"),
            ]);
            assert!(lab.denials().iter().all(|denial| denial["fix"].is_null()));
        }
    });
}

#[test]
fn the_hosts_allow_lists_are_a_ceiling() {
    isolated(|| {
        let server = Server::saying("hello");
        let port = server.port;
        set_host_policy(&format!(
            "files.write = ['.']\nexec.allow = ['sh', 'touch', 'cat', 'curl']\nnet.allow = ['a.test:{port}', 'b.test:{port}']\nnet.hosts = {{ 'a.test' = '127.0.0.1' }}"
        ));
        let lab = Lab::with_policy(
            "files.write = ['~/notes']\nnet.allow = ['*:*']\nnet.hosts = { 'b.test' = '127.0.0.1', 'c.test' = '127.0.0.1' }",
        );
        lab.write("../notes/file", "");
        lab.works(&format!(
            "touch here /tmp/x; cat ~/notes/file; no touch ~/notes/file; no id; curl -sS a.test:{port}; no curl -s b.test:{port}; no curl -s c.test:{port}"
        ));
        assert_eq!(server.connections(), 1);
        lab.cli(&["why", "write", "../notes/file"]).exits(1).says(&["host.toml:2"]);
    });
}

#[test]
fn a_host_policy_that_cannot_be_used_stops_every_launch() {
    isolated(|| {
        let lab = Lab::new();
        for text in ["extends = ['default']", "[file]", "mode = 'audit'"] {
            set_host_policy(text);
            lab.sh("true").exits(125).says(&["host.toml:2"]);
        }
        set_host_policy("");
        lab.works("true");
    });
}

#[test]
fn a_masked_proc_is_named_with_its_remedy() {
    isolated(|| {
        let lab = Lab::new();
        lab.works("true");
        lab.host("mount --bind /dev/null /proc/uptime");
        lab.sh("true").exits(125).says(&["cannot mount /proc", "systempaths=unconfined"]);
        lab.cli(&["doctor"]).exits(1).says(&["FAIL", "systempaths=unconfined"]);
    });
}

#[test]
fn restricted_user_namespaces_are_named_with_their_remedy() {
    let lab = Lab::new();
    let within = |set_up: &str| {
        let script = format!("{set_up} && exec agent-run --decider broker -- true");
        Ran::of(lab.command("unshare").args(["--map-root-user", "--mount", "sh", "-c", &script]))
    };
    within("true").ok();
    // This limit belongs to the namespace that the test has just made.
    within("echo 0 > /proc/sys/user/max_user_namespaces")
        .exits(125)
        .says(&["user.max_user_namespaces"]);

    // Inside a run, user namespaces are refused with the error that AppArmor and Docker give.
    lab.policy("files.read = ['/']");
    lab.sh("XDG_STATE_HOME=/tmp/state agent-run --decider broker -- true")
        .exits(125)
        .says(&["forbids user namespaces", "seccomp=unconfined"]);
    let apparmor = "mount -t tmpfs none /proc/sys/kernel && echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
        exec strace -o /dev/null -e inject=clone:error=EPERM agent-run --decider broker -- true; true";
    within(apparmor).exits(125).says(&["AppArmor restricts user namespaces"]);
}

#[test]
fn doctor_says_what_works_and_how_to_get_the_rest() {
    let report = Lab::new().cli(&["doctor", "--json"]).exits(0).json().remove(0);
    for check in report["checks"].as_array().unwrap() {
        assert!(check["ok"] == true || check["detail"].as_str().unwrap().contains("; "), "{check}");
    }
    assert_eq!(report["checks"][1]["name"], "broker");
}

#[test]
fn a_workspace_that_ignores_letter_case_stops_the_launch() {
    isolated(|| {
        let lab = Lab::new();
        lab.host("mkdir .git .GIT");
        lab.works("true");
        lab.host("mount --bind .git .GIT");
        lab.sh("true").exits(125).says(&["ignores letter case"]);
        lab.host("umount .GIT");
    });
}
