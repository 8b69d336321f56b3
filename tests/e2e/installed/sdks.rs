//! The providers' SDKs, LangGraph, and MCP's own SDK and filesystem server, where there is no way out.

use std::net::TcpStream;
use std::process::Stdio;

use serde_json::json;

use super::{directory_of, tools};
use crate::models::setting;
use crate::support::{BUNDLE, Lab, Ran, eventually, fixture, isolated};

const REFUNDS: &str = "tools.allow = ['refund']\ntools.deny = [{ tool = 'refund', when = { amount = { gt = 500 } } }]";

fn python() -> String {
    tools().join("python/bin/python").display().to_string()
}

/// Runs a fixture, confined.
fn run(lab: &Lab, name: &str, rest: &str) -> Ran {
    lab.write(name, std::fs::read(fixture(name)).unwrap());
    let script = format!("{} {name} {rest}", python());
    lab.cli(&["--read", tools().to_str().unwrap(), "--", "sh", "-c", &script]).exits(0)
}

#[test]
fn the_providers_sdks_are_metered_read_a_rewritten_reply_and_do_not_retry_at_the_cap() {
    isolated(|| {
        let (lab, model) = setting(&format!("limits.tokens = 1500\n{REFUNDS}"));
        let ran = run(&lab, "sdks.py", "").says(&["8 model calls, 960 tokens, 8 tool calls"]);
        assert_eq!(ran.stdout.matches("policy.toml:2: limits.tokens").count(), 2, "{ran:?}");
        assert_eq!(model.requests().len(), 8);
        assert_eq!(lab.denials().iter().filter(|it| it["action"] == "model").count(), 2);
    });
}

#[test]
fn in_langgraph_a_refund_over_the_cap_never_reaches_its_function() {
    isolated(|| {
        let (lab, _model) = setting(REFUNDS);
        assert_eq!(run(&lab, "refunds.py", "").stdout, "paid 40\nfinished\nrefused\n".repeat(4));
        lab.assert_denied(&[("tool", r#"refund {"amount":900}"#, "policy.toml:3")]);
    });
}

#[test]
fn the_official_client_uses_the_official_filesystem_server_through_agent_run() {
    let node = directory_of("node").join("node").canonicalize().unwrap();
    isolated(|| {
        let lab = Lab::with_policy(&format!(
            "tools.allow = ['read_text_file', 'write_file']\n\
             tools.deny = [{{ tool = 'write_file', when = {{ path = {{ matches = '[.]sh$' }} }} }}]\n\
             files.read = {}",
            json!([tools(), node.parent()])
        ));
        let write = |name| json!(["write_file", { "path": lab.path(name), "content": "hello" }]);
        let read = |name| json!(["read_text_file", { "path": lab.path(name) }]);
        lab.write(
            "calls",
            json!([write("a.txt"), read("a.txt"), write("a.sh"), read(".env")]).to_string(),
        );
        let mut client = lab.command(python());
        client
            .arg(fixture("mcp_client.py"))
            .arg(BUNDLE.join("agent-run"))
            .arg("mcp")
            .args(lab.options());
        client
            .arg("--")
            .arg(&node)
            .arg(tools().join("node_modules/.bin/mcp-server-filesystem"))
            .arg(&lab.workspace);
        let output = Ran::of(client.stdin(std::fs::File::open(lab.path("calls")).unwrap())).ok();

        let lines: Vec<_> = output.lines().collect();
        assert_eq!((lines[0], lines[2]), ("read_text_file write_file", "ok: hello"), "{output}");
        assert!(lines[3].starts_with("error: agent-run: the policy denies") && !lab.exists("a.sh"));
        assert!(lines[4].starts_with("error: EACCES"), "{output}");
        lab.assert_denied(&[("tool", "a.sh", "policy.toml:3"), ("read", ".env", "builtin")]);
    });
}

#[test]
fn the_official_client_and_server_meet_the_same_rules_over_http() {
    isolated(|| {
        let lab = Lab::with_policy(&format!("{REFUNDS}\nnet.allow = ['localhost:8123']"));
        let mut command = lab.command("timeout");
        command.args(["120", &python()]).arg(fixture("mcp_server.py")).arg("8123");
        let mut server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        eventually("the server", || TcpStream::connect("127.0.0.1:8123").is_ok());
        lab.write(
            "calls",
            json!([["refund", { "amount": 40 }], ["refund", { "amount": 900 }]]).to_string(),
        );
        let ran = run(&lab, "mcp_client.py", "http://localhost:8123/mcp <calls");
        lab.host(&format!("kill {}", server.id()));
        server.wait().unwrap();
        assert!(
            ran.stdout.starts_with("refund\nok: paid 40\nerror: agent-run: the policy denies"),
            "{ran:?}"
        );
    });
}
