//! The Python package and its examples, where there is no way out.

use std::io::Write;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::tools;
use crate::support::{Lab, Model, Ran, SECRET, Server, fixture, isolated};

const KEY: &str = "dummy-key-for-the-mock";

fn python() -> String {
    tools().join("python/bin/python").display().to_string()
}

/// A workspace with the package, its tests and its examples.
fn project() -> Lab {
    let lab = Lab::new();
    let source = fixture("../../python");
    lab.host(&format!("cp -R '{}'/agent_run '{0}'/examples/* '{0}'/tests/* .", source.display()));
    lab.set_env("OPENAI_API_KEY", KEY);
    lab
}

/// Runs an example under its own policy, with one more that sends it to the mock at `port`.
fn confined(lab: &Lab, port: u16, rules: &str, policy: &str, words: &[&str]) -> Ran {
    lab.policy(&format!(
        "extends = ['{}']\nnet.allow = ['localhost:{port}']\n{rules}\n\
         env.set = {{ OPENAI_BASE_URL = 'http://localhost:{port}/v1' }}",
        lab.path(policy).display()
    ));
    lab.cli(&["check"]).exits(0);
    lab.cli(&[&["--read", tools().to_str().unwrap(), "--", &python()], words].concat()).exits(0)
}

/// A model that calls `tool` once with each of `calls`, and keeps what the calls gave.
fn scripted(tool: &'static str, calls: Vec<Value>) -> (Server, Arc<Mutex<Vec<String>>>) {
    let outputs = Arc::new(Mutex::new(Vec::new()));
    let kept = outputs.clone();
    let server = Server::http(move |_, body| {
        let request: Value = serde_json::from_str(body).unwrap();
        let messages = request["messages"].as_array().unwrap();
        let given = messages.iter().filter(|it| it["role"] == "tool");
        let mut kept = kept.lock().unwrap();
        *kept = given.map(|it| it["content"].as_str().unwrap().to_owned()).collect();
        let call = calls.get(kept.len()).map(|it| {
            json!([{ "id": "c", "type": "function", "function": { "name": tool, "arguments": it.to_string() } }])
        });
        let message = json!({ "role": "assistant", "content": "Done.", "tool_calls": call });
        ("application/json", json!({ "choices": [{ "message": message }] }).to_string().into())
    });
    (server, outputs)
}

#[test]
fn the_client_runs_reads_and_controls() {
    let lab = project();
    let ran = Ran::of(lab.command("timeout").args(["60", &python(), "test_client.py"]));
    assert!(!ran.exits(0).says(&["\nOK"]).stderr.contains("Ran 0 tests"));
}

fn refunds_only_what_the_policy_allows(agent: &str) {
    isolated(|| {
        let (lab, model) = (project(), Model::start());
        let rules = "models.hosts = { localhost = 'openai' }";
        let ran =
            confined(&lab, model.port, rules, "support.toml", &[agent, "refund-40", "refund-900"]);
        let ran = ran.says(&["paid 40", "the policy denies", "3 model calls"]);
        assert!(!ran.stdout.contains("paid 900"), "{ran:?}");
        lab.assert_denied(&[("tool", r#"refund {"amount":900}"#, "support.toml")]);
    });
}

#[test]
fn an_unchanged_langgraph_agent_is_held_to_the_policy() {
    refunds_only_what_the_policy_allows("langgraph_agent.py");
}

#[test]
fn an_unchanged_openai_agent_is_held_to_the_policy() {
    refunds_only_what_the_policy_allows("openai_agent.py");
}

#[test]
fn a_tool_runs_a_models_code_confined_and_tells_it_of_denials() {
    isolated(|| {
        let lab = project();
        let code = [
            "import os; print(6 * 7, os.environ.get('OPENAI_API_KEY'))",
            "print(open('.env').read())",
            "open('made', 'w')",
        ];
        let (model, outputs) = scripted("python", code.map(|it| json!({ "code": it })).into());
        lab.set_env("OPENAI_BASE_URL", format!("http://127.0.0.1:{}/v1", model.port));
        assert_eq!(lab.host(&format!("{} code_tool.py go", python())), "Done.\n");
        let outputs = outputs.lock().unwrap();
        assert_eq!(outputs[0], "42 None\n");
        assert!(outputs[1].starts_with("the policy denied read") && !outputs[1].contains(SECRET));
        assert!(
            outputs[2].starts_with("the policy denied write") && !lab.exists("made"),
            "{outputs:?}"
        );
    });
}

#[test]
fn a_browser_agent_reaches_only_the_listed_origins() {
    isolated(|| {
        let lab = project();
        let other = Server::saying("elsewhere");
        let away = format!("http://other.test:{}/", other.port);
        let page = format!("welcome<img src='{away}'><script src='{away}'></script>");
        let site = Server::http(move |_, _| ("text/html", page.clone().into()));
        let moved = format!("HTTP/1.1 302 Found\r\nlocation: {away}\r\ncontent-length: 0\r\n\r\n");
        let redirect = Server::raw(move |mut stream| {
            stream.peek(&mut [0])?;
            stream.write_all(moved.as_bytes())?;
            std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
        });
        let at = |server: &Server| format!("site.test:{}", server.port);
        let urls =
            [&site, &redirect, &other].map(|it| json!({ "url": format!("http://{}/", at(it)) }));
        let (model, outputs) = scripted("visit", urls.into());
        let origins = format!("\"{}\", \"{}\",", at(&site), at(&redirect));
        let policy = lab.read("browser_agent.toml");
        lab.write(
            "browser_agent.toml",
            policy.replace("\"example.com:443\",", &(origins + "\"example.com:443\",")),
        );

        let pins = "net.hosts = { 'site.test' = '127.0.0.1', 'other.test' = '127.0.0.1' }";
        confined(&lab, model.port, pins, "browser_agent.toml", &["browser_agent.py", "go"]);
        let outputs = outputs.lock().unwrap();
        assert_eq!(outputs[0], "welcome");
        assert!(outputs[1..].iter().all(|it| it.contains("net::ERR_")), "{outputs:?}");
        assert_eq!((outputs.len(), other.connections()), (3, 0));
        assert!(redirect.connections() > 0);
        lab.assert_denied(&[("connect", "other.test", ""), ("connect", &at(&other), "")]);
    });
}
