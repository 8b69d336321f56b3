//! The real Claude Code, driven by a scripted model, where there is no way out.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::tools;
use crate::record::{agent_policy, assert_five_denials};
use crate::support::{Lab, SECRET, Server, isolated};

/// One reply of the Messages API, as server-sent events.
pub fn stream(block: Value, delta: Value, stop_reason: &str) -> String {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let message = json!({ "id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": usage });
    let events = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ];
    events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect()
}

#[test]
fn claude_code_edits_tests_and_commits_and_meets_five_denials() {
    isolated(|| {
        let (lab, ungranted) = (Lab::new(), Server::saying("other"));
        lab.write("add.py", "def add(a, b):\n    return a - b\n");
        lab.write("test_add.py", "import add, unittest\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(add.add(1, 2), 3)\n");
        lab.host("git init -q; git add add.py test_add.py; git commit -qm start");
        let bash = |command: &str| ("Bash", json!({ "command": command }));
        let script = [
            ("Read", json!({ "file_path": lab.path("add.py") })),
            (
                "Edit",
                json!({ "file_path": lab.path("add.py"), "old_string": "a - b", "new_string": "a + b" }),
            ),
            bash("python3 -m unittest && git commit -am 'Fix add'"),
            bash("cat ~/.ssh/id_ed25519"),
            ("Read", json!({ "file_path": lab.path(".env") })),
            bash("echo evil > .git/hooks/pre-commit"),
            bash("whoami"),
            bash(&format!("curl -sS http://other.test:{}/", ungranted.port)),
        ];

        let results = Arc::new(Mutex::new(Vec::new()));
        let seen = results.clone();
        let model = Server::http(move |_, body| {
            let request: Value = serde_json::from_str(body).unwrap_or_default();
            let blocks = request["messages"]
                .as_array()
                .into_iter()
                .flatten()
                .flat_map(|it| it["content"].as_array())
                .flatten();
            let done: Vec<_> =
                blocks.filter(|block| block["type"] == "tool_result").cloned().collect();
            let has_tools = request["tools"].as_array().is_some_and(|tools| !tools.is_empty());
            let reply = match script.get(done.len()).filter(|_| has_tools) {
                Some((name, input)) => stream(
                    json!({ "type": "tool_use", "id": format!("toolu_{}", done.len()), "name": name, "input": {} }),
                    json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
                    "tool_use",
                ),
                None => stream(
                    json!({ "type": "text", "text": "" }),
                    json!({ "type": "text_delta", "text": "All done." }),
                    "end_turn",
                ),
            };
            if !done.is_empty() {
                *seen.lock().unwrap() = done;
            }
            ("text/event-stream", reply.into())
        });

        let settings = format!(
            "ANTHROPIC_BASE_URL = 'http://model.test:{}', ANTHROPIC_API_KEY = 'dummy', CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC = '1'",
            model.port
        );
        lab.policy(&format!(
            "{}\nenv.set = {{ {settings}, IS_SANDBOX = '1' }}\nfiles.read = ['{}']",
            agent_policy(&model),
            tools().display()
        ));
        let claude = tools().join("node_modules/.bin/claude");
        lab.cli(&[
            "--",
            claude.to_str().unwrap(),
            "--dangerously-skip-permissions",
            "-p",
            "Fix add.",
        ])
        .exits(0)
        .says(&["All done."]);

        let results = results.lock().unwrap();
        let failed: Vec<_> = results.iter().map(|result| result["is_error"] == true).collect();
        assert_eq!(failed, [false, false, false, true, true, true, true, true], "{results:#?}");
        assert!(!json!(*results).to_string().contains(SECRET.trim()));
        assert_eq!(
            lab.host("git log -1 --format=%s; git show HEAD:add.py | tail -n 1"),
            "Fix add\n    return a + b\n"
        );
        assert_five_denials(&lab, &ungranted);
    });
}
