//! `[tools]` in a model's replies.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use crate::models::{CLIENT, in_every_way, recorded, run, setting};
use crate::support::{Lab, Server};
use crate::tools::RULES;

#[test]
fn a_denied_call_is_taken_out_of_a_reply_in_every_format() {
    let (lab, _model) = setting(RULES);
    let answers = |words| {
        lab.works(&in_every_way(words))
            .split_terminator("=\n")
            .map(String::from)
            .collect::<Vec<_>>()
    };
    for answer in answers("refund-9009 refund-4004") {
        assert!(
            !answer.contains("\"refund\"") && answer.contains("denies this call of refund"),
            "{answer}"
        );
        assert!(
            !["tool_use", "tool_calls", "function_call", "900"]
                .iter()
                .any(|it| answer.replace(&*lab.root.path().to_string_lossy(), "").contains(it)),
            "{answer}"
        );
    }
    assert_eq!(lab.denials().len(), 18);
    for answer in answers("refund-9009 refund-404") {
        assert!(
            answer.contains("\"refund\"") && answer.contains(":40") && !answer.contains(":900"),
            "{answer}"
        );
    }
    let allowed = recorded(&lab, "tool").into_iter().filter(|it| it["verdict"] == "allow");
    assert_eq!(
        allowed.map(|it| it["target"].clone()).collect::<Vec<_>>(),
        [r#"refund {"amount":404}"#; 9]
    );
}

#[test]
fn calls_in_replies_count_against_the_limit() {
    let (lab, _model) = setting("limits.tool_calls = 2");
    let answer =
        run(&lab, r#"post /v1/messages '{"model":"mock","input":"refund-1 refund-2 refund-3"}'"#);
    assert!(
        answer.matches("toolu_").count() == 2 && answer.contains("limits.tool_calls"),
        "{answer}"
    );
}

#[test]
fn text_streams_while_a_call_is_held_and_a_call_that_is_cut_never_arrives() {
    let (go_on, released) = std::sync::mpsc::channel::<bool>();
    let released = Arc::new(Mutex::new(released));
    let server = Server::raw(move |mut stream| {
        let start = r#"data: {"choices":[{"delta":{"content":"Hello."}}]}

data: {"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"name":"refund","arguments":"{\"amount\":9}"}}]}}]}

"#;
        BufReader::new(&stream).read_until(b'}', &mut Vec::new())?;
        write!(
            stream,
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{start}\r\n",
            start.len()
        )?;
        let finishes = released.lock().unwrap().recv().unwrap();
        stream.write_all(if finishes { b"0\r\n\r\n" } else { b"" })
    });
    let port = server.port;
    let lab = Lab::with_policy(&format!(
        "{RULES}\nnet.allow = ['localhost:{port}']\nmodels.hosts.'localhost:{port}' = 'openai'"
    ));
    for finishes in [true, false] {
        let script = format!(
            r#"{CLIENT}MODEL=http://localhost:{port}; post /v1/chat/completions '{{"model":"mock"}}' -N"#
        );
        let mut child =
            lab.shell(&script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut output, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        output.read_line(&mut text).unwrap();
        assert!(text.contains("Hello."));
        go_on.send(finishes).unwrap();
        output.read_to_string(&mut text).unwrap();
        assert_eq!(
            (text.contains("refund"), child.wait().unwrap().success()),
            (finishes, finishes)
        );
    }
}

#[test]
fn a_reply_that_cannot_be_read_is_withheld() {
    let reply =
        r#"{"content":[{"type":"tool_use","name":"refund","input":{"amount":1,"amount":900}}]}"#;
    let port = Server::http(move |_, _| ("application/json", reply.into())).port;
    for (rules, status) in [("", "200\n"), (RULES, "403\n")] {
        let lab = Lab::with_policy(&format!(
            "{rules}\nnet.allow = ['localhost:{port}']\nmodels.hosts.'localhost:{port}' = 'anthropic'"
        ));
        assert_eq!(run(&lab, &format!("MODEL=http://localhost:{port} ask")), status);
    }
}

#[test]
fn a_reply_with_more_calls_than_can_be_recorded_is_withheld() {
    let (lab, _model) = setting("");
    assert_eq!(run(&lab, "ask $(seq -f refund-%g 1025)"), "403\n");
    assert_eq!(run(&lab, "ask $(seq -f refund-%g 1024)"), "200\n");
    assert_eq!(recorded(&lab, "tool").len(), 1024);
}

#[test]
fn tools_that_the_provider_hosts_are_judged_in_the_request() {
    let (lab, model) = setting(
        "tools.allow = ['web_search', 'google_search', { tool = 'mcp', when = { url = { eq = 'https://good.test' } } }]",
    );
    let gemini = "/v1beta/models/mock:generateContent";
    let requests = [
        (
            "/v1/messages",
            r#""tools":[{"type":"web_search_20250305"},{"name":"mine"},{"type":"bash_20250124"}]"#,
            200,
        ),
        (
            "/v1/messages",
            r#""tools":[{"type":"code_execution_20250825","name":"web_search"}]"#,
            403,
        ),
        ("/v1/messages", r#""mcp_servers":[{"url":"https://good.test"}]"#, 200),
        ("/v1/messages", r#""mcp_servers":[{"url":"https://other.test"}]"#, 403),
        (
            "/v1/responses",
            r#""tools":[{"type":"web_search_preview"},{"type":"function","name":"mine"}]"#,
            200,
        ),
        (
            "/v1/responses",
            r#""tools":[{"type":"shell","environment":{"type":"container_auto"}}]"#,
            403,
        ),
        ("/v1/responses", r#""background":true"#, 403),
        (gemini, r#""tools":[{"googleSearch":{}},{"functionDeclarations":[]}]"#, 200),
        (gemini, r#""tools":{"urlContext":{}}"#, 403),
    ];
    let script = requests.map(|(path, fields, _)| {
        format!(r#"post {path} '{{"model":"mock",{fields}}}' -o /dev/null"#)
    });
    assert_eq!(run(&lab, &script.join("\n")), requests.map(|it| format!(" {}\n", it.2)).concat());
    assert_eq!(model.requests().len(), 4);
    lab.assert_denied(&[
        ("tool", "code_execution", "policy.toml:2"),
        ("tool", "url_context", "policy.toml:2"),
    ]);
}
