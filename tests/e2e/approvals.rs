//! `ask` rules.

use std::process::{Child, Stdio};

use libc::*;

use crate::requests::{STATUS, site};
use crate::support::{Lab, Ran, Session, eventually};

fn start(lab: &Lab, script: &str) -> Child {
    lab.shell(script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(run: Child) -> Ran {
    run.wait_with_output().unwrap().into()
}

#[test]
fn one_operation_waits_while_the_rest_of_the_agent_goes_on() {
    let lab = Lab::with_policy("files.ask = ['prod']");
    lab.write("prod/config", "settings\n");
    let run = start(
        &lab,
        "(echo new >prod/made) & until [ -e go ]; do sleep 0.05; done; : >a; mv a b; wait $!; no cat prod/config",
    );
    lab.questions(1);
    lab.write("go", "");
    eventually("the others go on", || lab.exists("b"));
    assert!(!lab.exists("prod/made"));
    lab.answer("prod/made", &["approve"]).exits(0);
    lab.answer("prod/config", &["reject"]).exits(0);
    assert_eq!(finish(run).exits(0).says(&["agent-run approve", "rejected: files.ask"]).stdout, "");
    assert_eq!(lab.read("prod/made"), "new\n");
    let by = lab.host("id -un");
    let logged = lab
        .logged(&["--path", "prod"], &["verdict", "action", "detail/by"])
        .join("\n")
        .replace(by.trim(), "ME");
    assert_eq!(logged, "ask write\nallow write ME\nallow write\nask read\ndeny read ME");
}

#[test]
fn once_is_once_and_an_approval_covers_only_what_was_shown() {
    let lab = Lab::with_policy("files.ask = ['~/notes']\nfiles.deny = ['~/notes/private']");
    ["a", "b", "private"].iter().for_each(|name| lab.write(&format!("../notes/{name}"), name));
    lab.host("ln -s ~/notes/a link");
    let mut probe = lab.probe();
    let mut open = |flags: i32, answers: &[(&str, &[&str])], meanwhile: &str| {
        probe.tell(&format!("{SYS_open}\ts:link\t{flags}"));
        for (target, words) in answers {
            lab.questions(1);
            lab.host(meanwhile);
            lab.answer(target, words).exits(0);
        }
        probe.answer().parse::<i32>().unwrap() >= 0
    };
    assert!(open(O_RDONLY, &[("notes/a", &["approve"])], ""));
    assert!(open(O_RDONLY, &[("notes/a", &["approve", "--run"])], ""));
    assert!(open(O_RDONLY, &[], ""));
    assert!(!open(O_WRONLY, &[("notes/a", &["reject"])], ""));
    assert!(!open(
        O_WRONLY,
        &[("notes/a", &["approve"]), ("notes/b", &["reject"])],
        "ln -sf ~/notes/b link"
    ));
    assert!(!open(O_RDONLY, &[("notes/b", &["approve"])], "ln -sf ~/notes/private link"));
}

#[test]
fn a_program_runs_only_once_approved_and_always_edits_the_policy() {
    let lab = Lab::new();
    lab.write("agent-run.toml", "version = 1\n[exec]\n# Careful.\nask = [\n  'id -u', # who\n]\n");
    lab.cli(&["trust"]).exits(0);
    let run = start(&lab, "id -g; no id -u; id -u; id -u");
    lab.answer("/usr/bin/id -u", &["reject"]).exits(0);
    lab.answer("/usr/bin/id -u", &["approve", "--always"])
        .exits(0)
        .says(&["added to", "\"!id -u\""]);
    assert_eq!(finish(run).ok().lines().count(), 3);
    assert_eq!(
        lab.read("agent-run.toml"),
        "version = 1\n[exec]\n# Careful.\nask = [\n  'id -u', # who\n  \"!id -u\",\n]\n"
    );
    lab.works("id -u");
}

#[test]
fn leave_to_write_is_none_to_delete_and_always_is_for_those_arguments() {
    let lab = Lab::with_policy("files.ask = ['kept']\nexec.ask = ['echo push']");
    let run = start(
        &lab,
        ": >kept; echo >>kept; no rm -f kept; /bin/echo push 'a b*' --token dummy9 || /bin/echo push 'a b*'",
    );
    lab.answer("kept", &["approve", "--run"]).exits(0);
    lab.answer("kept", &["reject"]).says(&["rejected delete"]);
    lab.answer("dummy9", &["approve", "--always"]).exits(125).says(&["no line of your policy"]);
    lab.answer("dummy9", &["reject"]).exits(0);
    lab.answer("b*'", &["approve", "--always"]).exits(0);
    assert!(!finish(run).exits(0).stderr.contains("dummy9"));
    lab.cli(&["why", "exec", "echo", "push", "a b*"]).exits(0);
    lab.cli(&["why", "exec", "echo", "push", "a bc"]).exits(1);
}

#[test]
fn a_host_or_a_request_is_reached_only_once_approved() {
    let (lab, site) =
        site("net.allow = ['GET api.test:PORT/**']\nnet.ask = ['*']\nnet.deny = ['unknown.test']");
    let script = "status https://$API/a; status -d x https://$API/b/../c; status -d x https://$API/d; status -4 https://$OTHER/e; status -4 https://$OTHER/f; status https://unknown.test";
    let run = start(&lab, &format!("{STATUS}; {script}"));
    let other = format!("other.test:{}", site.port);
    lab.answer("/c", &["approve"]).exits(0).says(&["POST api.test"]);
    lab.answer("/d", &["reject"]).exits(0);
    lab.answer(&other, &["reject"]).exits(0);
    lab.answer(&other, &["approve", "--always"]).exits(0);
    assert_eq!(finish(run).ok(), "200 200 403 000 200 000 ");
    assert_eq!(site.first_lines(), ["GET /a HTTP/2.0", "POST /c HTTP/2.0", "GET /f HTTP/2.0"]);
    lab.cli(&["why", "connect", &other]).exits(0);
    lab.cli(&["why", "connect", "else.test"]).exits(1).says(&["ask connect"]);
}

#[test]
fn no_answer_means_no_and_a_dead_callers_question_is_withdrawn() {
    let lab = Lab::with_policy("files.ask = ['a']\napprovals.timeout = '1s'");
    lab.sh("no touch a").exits(0).says(&["no answer in time"]);
    lab.policy("files.ask = ['a']");
    let run = start(
        &lab,
        "touch a & until [ -e go ]; do sleep 0.05; done; kill -9 $!; until [ -e end ]; do sleep 0.05; done",
    );
    let id = lab.questions(1)[0]["id"].as_str().unwrap().to_owned();
    lab.write("go", "");
    lab.questions(0);
    lab.cli(&["approve", &id]).exits(125).says(&["no question"]);
    lab.write("end", "");
    finish(run).exits(0).says(&["withdrawn"]);
    assert!(!lab.exists("a"));
}

#[test]
fn the_agent_cannot_answer_itself() {
    let lab = Lab::with_policy("files.ask = ['a']\nfiles.write = ['~']");
    let run = start(
        &lab,
        "touch a & until [ -s id ]; do sleep 0.05; done; no agent-run approve $(cat id); : >tried; no wait $!",
    );
    lab.write("id", lab.questions(1)[0]["id"].as_str().unwrap());
    eventually("it has tried", || lab.exists("tried"));
    lab.answer("/a", &["reject"]).exits(0);
    finish(run).exits(0);
}

#[test]
fn a_command_gets_the_question_as_data_and_may_answer() {
    let command =
        r#"cat >>~/asked; case $AGENT_RUN_SUMMARY in *yes*) echo once;; *) echo no;; esac"#;
    let lab = Lab::with_policy(&format!("files.ask = ['*.x']\napprovals.command = '{command}'"));
    lab.works(": >'yes$(touch owned).x'; no mkdir other.x");
    assert!(
        lab.read("../asked").contains("yes$(touch owned).x\"") && lab.exists("yes$(touch owned).x")
    );
    assert_eq!(
        lab.logged(&["--verdict", "deny", "--action", "write"], &["target", "detail/by"]),
        ["other.x approvals.command"]
    );
}

#[test]
fn the_prompt_opens_only_at_the_persons_key_and_puts_a_full_screen_back() {
    let lab = Lab::with_policy("files.ask = ['asked']");
    let agent = r#"stty raw -echo; printf '\033[?1049h\033[3;5Hmy screen'; read go; (mkdir asked; echo made) & sleep 0.5; printf forged; head -c 1 >typed; wait"#;
    lab.write("agent.sh", agent);
    let mut session = Session::start(&lab);
    session.enter("confined sh agent.sh", "my screen");
    // Nothing is drawn over the agent's screen.
    assert!(!session.press("\n", "press Ctrl-]").contains("asks to"));
    session.expect("forged");
    session.press("\x1d", "mkdir asks to mkdir");
    session.expect("q  later");
    // As a terminal's answer to the agent's query would come.
    std::io::Write::write_all(&mut session.master, b"\x1b[?1;2$y\r").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(!lab.exists("asked"));
    session.press("y", "press Enter");
    session.press("\r", "my screenforged");
    session.expect("made");
    session.press("k", "prompt> ");
    assert_eq!((lab.read("typed").as_str(), lab.exists("asked")), ("k", true));
}

#[test]
fn the_hosts_question_binds_audit_mode_and_cannot_be_lifted() {
    crate::support::isolated(|| {
        crate::host::set_host_policy("exec.ask = ['uname']\napprovals.timeout = '1h'");
        let lab = Lab::with_policy("mode = 'audit'\nexec.ask = ['id', '!uname']");
        let run = start(&lab, "id; uname");
        lab.answer("uname", &["approve", "--always"]).exits(125).says(&["no line of your policy"]);
        lab.answer("uname", &["approve"]).exits(0);
        finish(run).exits(0).says(&["Linux"]);
        lab.policy("mode = 'audit'\nexec.deny = ['uname']");
        lab.works("no uname");
    });
}
