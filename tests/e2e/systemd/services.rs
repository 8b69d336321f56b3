//! `agent-run service`

use super::{ALICE, install, root};
use crate::support::{Lab, eventually};

fn declare(lab: &Lab, name: &str, rest: &str) -> String {
    lab.write(
        &format!("../{name}.toml"),
        format!("version = 1\nuser = 'alice'\nworkspace = 'project'\n{rest}"),
    );
    format!("agent-run service install {}/{name}.toml", lab.home.display())
}

fn lines(lab: &Lab, name: &str) -> Vec<String> {
    std::fs::read_to_string(lab.path(name)).unwrap_or_default().lines().map(Into::into).collect()
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn instances_start_after_what_they_need_and_reach_only_what_is_granted_and_a_kill_is_final() {
    install("");
    let lab = Lab::of_user(ALICE);
    lab.write("../server-policy.toml", "version = 1\nnet.publish = [7001]");
    lab.write("../client-policy.toml", "version = 1\nnet.allow = ['localhost:7001']");
    lab.write("index.html", "served");
    let server = "command = ['sh', '-c', 'busybox httpd -p 7002; busybox httpd -fp 7001']\npolicy = ['server-policy.toml']";
    let ask = "curl -s --retry 99 --retry-delay 1 --retry-all-errors localhost:7001; curl -s localhost:7002; cat .env";
    let client = format!(
        "command = ['sh', '-c', 'echo $({ask}) \"$0\" >>got$AGENT_RUN_INSTANCE; sleep 600', '100% \"$HOME\" \\;']
        policy = ['client-policy.toml']\ninstances = 2\nneeds = ['server']\nrestart = 'always'"
    );
    root(&format!(
        "{}; systemctl stop agent-run-server.target; {}",
        declare(&lab, "server", server),
        declare(&lab, "client", &client)
    ));
    eventually("both have asked", || {
        !lines(&lab, "got1").is_empty() && !lines(&lab, "got2").is_empty()
    });
    assert_eq!(lab.cli(&["kill", "client"]).ok().matches("killed").count(), 2);
    eventually("they have stopped", || {
        root("systemctl show -P ActiveState agent-run-client@1 agent-run-client@2")
            .matches("inactive")
            .count()
            == 2
    });
    // As a service that needs it would.
    root("systemctl start agent-run-client.target");
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!([lines(&lab, "got1"), lines(&lab, "got2")], [["served 100% \"$HOME\" \\;"]; 2]);
    root(&declare(&lab, "client", &client));
    eventually("it is back", || lines(&lab, "got1").len() == 2);
    root(&format!("{}; systemctl is-active agent-run-client@1", declare(&lab, "server", server)));
    root(
        "agent-run service remove client; agent-run service remove server; no ls /etc/systemd/system/agent-run-*; no agent-run service remove server",
    );
    eventually("the server has gone", || lab.cli(&["ps", "--json"]).ok().is_empty());
}

#[test]
#[ignore = "needs the systemd guest: cargo xtask vm --decider daemon"]
fn one_that_fails_is_restarted_ever_later_and_one_that_is_unhealthy_is_restarted() {
    install("");
    let lab = Lab::of_user(ALICE);
    let failing =
        declare(&lab, "failing", "command = ['false']\nbackoff = { first = '1s', max = '1m' }");
    root(&failing);
    let waits = || root("journalctl -o cat -u agent-run-failing@1 | grep 'starting again' || true");
    eventually("it has waited thrice", || waits().lines().count() >= 3);
    assert_eq!(
        Vec::from_iter(
            waits().lines().take(3).map(|it| it.rsplit("in ").next().unwrap().to_owned())
        ),
        ["1 s", "2 s", "4 s"]
    );
    root("agent-run service remove failing");

    let health = format!(
        "[health]\ncommand = 'cd {}; echo >>checks; test ! -e sick'\nevery = '1s'\nfailures = 2",
        lab.workspace.display()
    );
    root(&declare(
        &lab,
        "watched",
        &format!("command = ['sh', '-c', 'rm -f sick; echo >>starts; sleep 600']\n{health}"),
    ));
    eventually("it is checked", || lines(&lab, "checks").len() > 3);
    assert_eq!(lines(&lab, "starts").len(), 1);
    lab.host("touch sick");
    eventually("it is restarted", || lines(&lab, "starts").len() == 2);
    root("agent-run service remove watched");
}
