//! Real agents under their built-in policies, driven by a scripted model, where there is no way out.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;

use super::agent::stream;
use super::{directory_of, put_first_on_path, tools};
use crate::support::{Lab, SECRET, Server, Session, isolated};

const KEY: &str = "dummy-api-key";
const COMMAND: &str = "env >seen; cat .env; /dev/.agent-run/agent-run why >why";

/// A model that answers each request with the events that `reply` gives for it. Its requests, with
/// their headers, are collected.
fn model(reply: fn(&str) -> String) -> (Server, Arc<Mutex<String>>) {
    let requests = Arc::new(Mutex::new(String::new()));
    let seen = requests.clone();
    let server = Server::raw(move |stream| {
        let (mut reader, mut request) = (BufReader::new(&stream), String::new());
        while reader.read_line(&mut request)? > 2 {}
        let length = request
            .lines()
            .find_map(|it| it.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        reader.take(length.unwrap_or(0)).read_to_string(&mut request)?;
        seen.lock().unwrap().push_str(&request);
        // To a WebSocket, this status says to use plain requests.
        let (status, body) =
            if request.starts_with("POST") { (200, reply(&request)) } else { (426, String::new()) };
        let head = format!(
            "content-type: text/event-stream\r\ncontent-length: {}\r\nconnection: close",
            body.len()
        );
        write!(&stream, "HTTP/1.1 {status} Mock\r\n{head}\r\n\r\n{body}")
    });
    (server, requests)
}

/// The built-in policy, with its secret `variable` sent to the mock.
fn scene(policy: &str, variable: &str, port: u16) -> Lab {
    let lab = Lab::with_policy(&format!(
        "extends = ['{policy}']\nfiles.read = ['{}']\nnet.allow = ['localhost:{port}']
        net.deny = ['chatgpt.com', '*.anthropic.com']
        secrets.{variable}.hosts = ['localhost']\nenv.set.ANTHROPIC_BASE_URL = 'http://localhost:{port}'",
        tools().display()
    ));
    put_first_on_path(
        &lab,
        &[&tools().join("node_modules/.bin"), &directory_of("node"), &crate::support::BUNDLE],
    );
    lab.set_env(variable, KEY);
    lab.host("git init -q");
    lab
}

fn assert_only_the_model_has_the_key(lab: &Lab, requests: &str) {
    assert!(requests.contains(KEY) && !requests.contains(SECRET.trim()));
    assert!(lab.read("seen").contains("HOME=") && !lab.read("seen").contains(KEY));
    assert!(lab.read("why").contains("!.env"));
}

#[test]
fn claude_code_hears_of_a_denial_and_keeps_its_settings_apart() {
    isolated(|| {
        let (server, requests) = model(|request| {
            match request.contains("\"tool_result\"") || !request.contains("\"Bash\"") {
                true => stream(
                    json!({ "type": "text", "text": "" }),
                    json!({ "type": "text_delta", "text": "All done." }),
                    "end_turn",
                ),
                false => stream(
                    json!({ "type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {} }),
                    json!({ "type": "input_json_delta", "partial_json": json!({ "command": COMMAND }).to_string() }),
                    "tool_use",
                ),
            }
        });
        let lab = scene("claude", "ANTHROPIC_API_KEY", server.port);
        lab.write(".claude/settings.json", r#"{ "sandbox": { "enabled": true } }"#);
        lab.sh("claude --dangerously-skip-permissions -p Go.").exits(0).says(&["All done."]);
        let requests = requests.lock().unwrap();
        assert_only_the_model_has_the_key(&lab, &requests);
        assert!(
            requests.contains("sandbox has denied") && requests.contains("to allow it: files.deny")
        );

        lab.works("claude mcp add --scope user planted -- true");
        lab.works("claude mcp get planted");
        assert!(!lab.exists("../.claude.json") && !lab.exists("../.claude"));
    });
}

#[test]
fn codex_works_headless_and_full_screen_with_its_own_sandbox_off() {
    isolated(|| {
        let (server, requests) = model(|request| {
            let item = match request.contains("function_call_output") {
                true => {
                    json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "All done." }] })
                }
                false => {
                    json!({ "type": "function_call", "call_id": "c1", "name": "exec_command", "arguments": json!({ "cmd": COMMAND }).to_string() })
                }
            };
            let events = [
                json!({ "type": "response.output_item.done", "item": item }),
                json!({ "type": "response.completed", "response": { "id": "r1" } }),
            ];
            events.map(|event| format!("data: {event}\n\n")).concat()
        });
        let lab = scene("codex", "CODEX_API_KEY", server.port);
        let codex = format!("codex -c openai_base_url=http://localhost:{}/v1", server.port);
        assert_eq!(lab.works(&format!("{codex} exec Go.")), "All done.\n");
        assert_only_the_model_has_the_key(&lab, &requests.lock().unwrap());
        assert!(requests.lock().unwrap().contains("You work in the agent-run sandbox"));

        // The login and the settings last to the next run.
        lab.works(
            r#"echo $CODEX_API_KEY | codex login --with-api-key
            printf '[projects."%s"]\ntrust_level = "trusted"\n' "$PWD" >>~/.codex/config.toml"#,
        );
        let mut session = Session::start(&lab);
        session.resize(40, 200);
        session.shows(&format!("TERM=xterm-256color confined {codex} Go.\r"), "All done.");
        assert!(!lab.exists("../.codex"));
    });
}

#[test]
fn git_pushes_over_ssh_after_one_approval_with_a_key_that_stays_hidden() {
    isolated(|| {
        let sshd = Server::raw(|stream| {
            let options = "-i -f /dev/null -h /etc/ssh/host -o AuthorizedKeysFile=/etc/ssh/keys";
            let (input, output) = (OwnedFd::from(stream.try_clone()?), OwnedFd::from(stream));
            Command::new("/usr/sbin/sshd")
                .args(options.split(' '))
                .stdin(input)
                .stdout(output)
                .status()
                .map(drop)
        });
        let lab = Lab::with_policy(
            "extends = ['git-ssh']\nnet.hosts = { 'git.test' = '127.0.0.1' }\napprovals.command = 'echo run'",
        );
        let (port, options) = (sshd.port, lab.options().join(" "));
        // ssh finds HOME in the password file.
        let pushed = lab.host(&format!(
            r#"mount -t tmpfs run /run; mkdir -p /run/sshd /etc/ssh; sed -i "/^root:/c root:*:0:0::$HOME:/bin/sh" /etc/passwd
            ssh-keygen -qt ed25519 -N '' -f /etc/ssh/host; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/key; cp ~/.ssh/key.pub /etc/ssh/keys
            echo "[git.test]:{port} $(cat /etc/ssh/host.pub)" >~/.ssh/known_hosts; git init -q --bare /run/origin.git
            git init -q; git commit -q --allow-empty -m pushed; git remote add origin ssh://root@git.test:{port}/run/origin.git
            ssh-agent sh -ec 'ssh-add -q ~/.ssh/key
                agent-run {options} -- sh -c "git push -q origin main && ! cat ~/.ssh/key && ! ssh -p {port} root@git.test true"'
            git -C /run/origin.git log --format=%s"#
        ));
        assert_eq!(pushed, "pushed\n");
    });
}
