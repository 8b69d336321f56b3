//! `[models]`, `limits.tokens` and `limits.spend`.

use std::io::{Read, Write};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::{Lab, Model, Ran, Server, Site, eventually, isolated};

/// In scripts, `post PATH BODY` prints the answer and its status. `ask WORDS` makes a call that
/// reserves some 190 tokens, and prints only the status.
pub const CLIENT: &str = r#"
    post() { path=$1 body=$2; shift 2; curl -sS -w ' %{http_code}\n' "$@" --data-binary "$body" "$MODEL$path"; }
    ask() { post /v1/messages "{\"model\":\"${NAME:-mock}\",\"max_tokens\":140,\"messages\":\"$*\"}" -o /dev/null | tr -d ' '; }
"#;

/// Each way to call a model, as a path and the fields that go with it.
pub const WAYS: [(&str, &str); 9] = [
    ("/v1/messages", r#""max_tokens":50"#),
    ("/v1/messages?beta=true", r#""max_tokens":50,"stream":true"#),
    ("/v1/chat/completions", r#""max_completion_tokens":50"#),
    ("/v1/chat/completions", r#""max_tokens":50,"stream":true"#),
    ("/v1/responses", r#""max_output_tokens":50"#),
    ("/v1/responses", r#""max_output_tokens":50,"stream":true"#),
    ("/v1beta/models/mock:generateContent", r#""generationConfig":{"maxOutputTokens":50}"#),
    ("/v1beta/models/mock:streamGenerateContent", r#""generationConfig":{"maxOutputTokens":50}"#),
    (
        "/v1beta/models/mock:streamGenerateContent?alt=sse",
        r#""generation_config":{"max_output_tokens":50}"#,
    ),
];

/// A script that says `words` in each of the [`WAYS`], and prints `=` after each answer.
pub fn in_every_way(words: &str) -> String {
    let post = |(path, fields)| {
        format!(r#"post '{path}' '{{"model":"mock",{fields},"input":"{words}"}}'; echo ="#)
    };
    format!("{CLIENT}{}", WAYS.map(post).join("\n"))
}

pub fn setting(rules: &str) -> (Lab, Model) {
    let (lab, model) = (Lab::new(), Model::start());
    model.policy(&lab, rules);
    (lab, model)
}

#[track_caller]
pub fn run(lab: &Lab, script: &str) -> String {
    lab.works(&format!("{CLIENT}{script}"))
}

/// The latest run's events of one action, with repeats unfolded.
pub fn recorded(lab: &Lab, action: &str) -> Vec<Value> {
    let events = lab.events().into_iter().filter(|it| it["action"] == action);
    events.flat_map(|it| vec![it.clone(); it["count"].as_u64().unwrap() as usize]).collect()
}

/// Waits for a question, and gives it the `answer`: `approve` or `reject`.
pub fn answer(lab: &Lab, answer: &str) -> Value {
    let mut questions = Vec::new();
    eventually("a question", || {
        questions = lab.cli(&["approvals", "--json"]).json();
        !questions.is_empty()
    });
    lab.cli(&[answer, questions[0]["id"].as_str().unwrap()]).ok();
    questions.remove(0)
}

fn start(lab: &Lab, script: &str) -> Child {
    let mut command = lab.shell(&format!("{CLIENT}{script}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[test]
fn every_format_is_metered_streamed_or_not_and_the_sums_are_shown() {
    let (lab, model) = setting(
        "models.allow = ['mock']\nmodels.prices.mock = { input = 3.0, output = 15, cache_read = 0.3 }",
    );
    let ran = lab
        .sh(&in_every_way("hello"))
        .exits(0)
        .says(&["9 model calls, 1080 tokens, 0.004428 spent"]);
    assert_eq!(ran.stdout.matches(" 200\n").count(), 9);
    // The gateway had to ask for that stream's usage, and keeps the extra chunk to itself.
    assert_eq!(model.requests()[3]["stream_options"], json!({ "include_usage": true }));
    assert!(!ran.stdout.contains(r#""choices":[]"#));

    let calls = recorded(&lab, "model");
    assert_eq!(calls.len(), 9);
    for call in calls {
        assert_eq!(
            call["detail"]["tokens"],
            json!({ "input": 60, "output": 20, "cache_read": 40, "cache_write": 0 })
        );
        assert_eq!(
            (&call["detail"]["spend"], &call["detail"]["estimated"]),
            (&json!("0.000492"), &Value::Null)
        );
        assert!(call["rule"].as_str().unwrap().ends_with("policy.toml:2"));
    }
    lab.cli(&["log"]).says(&["mock (tokens: 60 in, 40 cached, 20 out, 0.000492 spent"]);
    assert_eq!(
        lab.cli(&["report", "--json"]).json()[0]["called"]["model mock"]["spend"],
        "0.004428"
    );
    lab.cli(&["report", "-o", "-"]).says(&["Models and tools", "1080 tokens"]);
    lab.cli(&["log", "verify"]).ok();
}

#[test]
fn a_compressed_call_is_metered_through_tls() {
    let lab = Lab::new();
    let site = Site::start(&lab);
    site.policy(&lab, "net.allow = ['api.test:PORT']\nmodels.hosts = { 'api.test' = 'anthropic' }\nmodels.allow = ['mock']");
    lab.write(
        "../site/v1/messages",
        r#"{"usage":{"input_tokens":7,"cache_creation_input_tokens":3,"output_tokens":1}}"#,
    );
    lab.host("gzip ../site/v1/messages; mv ../site/v1/messages.gz ../site/v1/messages");
    lab.sh(r#"call() { echo "{\"model\":\"$1\"}" | gzip | curl -sS --compressed $2 -H 'content-encoding: gzip' --data-binary @- "https://$API/v1/messages?encoding=gzip"; }
        call mock --http1.1 | grep output_tokens; call mock --http2 | grep output_tokens; call other | grep permission_error"#)
        .exits(0)
        .says(&["2 model calls, 22 tokens"]);
    assert_eq!(site.seen().len(), 2);
}

#[test]
fn a_policy_that_says_nothing_of_models_opens_nothing_and_records_what_it_sees() {
    isolated(|| {
        let (lab, model) = (Lab::new(), Model::start());
        let port = model.port;
        let pinned = format!(
            "net.allow = ['api.anthropic.com:{port}']\nnet.hosts = {{ 'api.anthropic.com' = '127.0.0.1' }}"
        );
        let script = format!(
            "MODEL=http://api.anthropic.com:{port}; ask refund-900; post /v1/messages broken -o /dev/null; echo ${{NODE_EXTRA_CA_CERTS:+opens}}"
        );
        lab.policy(&pinned);
        assert_eq!(run(&lab, &script), "200\n 200\n\n");
        assert_eq!(recorded(&lab, "model")[0]["detail"]["tokens"]["output"], 20);
        assert_eq!(recorded(&lab, "tool")[0]["target"], r#"refund {"amount":900}"#);

        lab.policy(&format!("{pinned}\nlimits.tokens = 1000"));
        assert_eq!(run(&lab, &script), "200\n 403\nopens\n");
    });
}

#[test]
fn only_the_models_that_are_allowed_and_priced_are_called() {
    let (lab, model) = setting(
        "models.allow = ['mock*', '!mock-large']\nlimits.spend = 1\nmodels.prices.'mock{,-large}' = { input = 1, output = 1 }",
    );
    let script = r#"ask; for NAME in other mock-large mock-unpriced; do ask; done
        post /v1beta/models/other:generateContent '{"model":"mock"}' -o /dev/null
        post /openai/deployments/mock/chat/completions '{"model":"other"}' -o /dev/null
        post /v1/messages '{"model":"mock","fallbacks":[{"model":"other"}]}' -o /dev/null"#;
    assert_eq!(run(&lab, script), "200\n403\n403\n403\n 403\n 403\n 403\n");
    assert_eq!(model.requests().len(), 1);
    lab.assert_denied(&[
        ("model", "other", ""),
        ("model", "mock-large", "policy.toml:2"),
        ("model", "mock-unpriced", "policy.toml:3"),
    ]);
    lab.cli(&["why", "model", "mock"]).exits(0);
    lab.cli(&["why", "model", "mock-unpriced"]).exits(1).says(&["has no price"]);
    lab.cli(&["why", "model", "other"]).exits(1).says(&[r#"models.allow = ["other"]"#]);
}

#[test]
fn a_total_holds_under_concurrent_calls_and_is_used_to_the_full() {
    for rules in [
        "limits.tokens = 700",
        "limits.spend = 0.7\nmodels.prices.'*' = { input = 1000, output = 1000 }",
    ] {
        let (lab, model) = setting(rules);
        let statuses = run(&lab, "for _ in $(seq 12); do ask slowly & done; wait");
        // Three reservations fit at once. What they give back makes room for two more calls.
        assert_eq!((statuses.matches("200").count(), statuses.matches("403").count()), (5, 7));
        assert_eq!(model.requests().len(), 5);
        lab.assert_denied(&[("model", "mock", "policy.toml:2")]);
    }
}

#[test]
fn a_call_with_no_bound_is_given_one_when_the_budget_runs_low() {
    let script = r#"post /v1/responses '{"model":"mock","text":{"z":1,"a":2}}'; post /v1beta/models/mock:generateContent '{}'"#;
    for (limit, bound) in [(1_000_000, Value::Null), (5000, json!(4096))] {
        let (lab, model) = setting(&format!("limits.tokens = {limit}"));
        run(&lab, script);
        let requests = model.requests();
        assert_eq!(requests[0]["max_output_tokens"], bound);
        assert_eq!(requests[1]["generationConfig"]["maxOutputTokens"], bound);
    }
}

#[test]
fn a_stream_that_is_cut_or_reports_no_usage_is_charged_all_that_it_reserved() {
    let (lab, _model) = setting("limits.tokens = 100_000");
    lab.works(&in_every_way("unfinished"));
    let (estimated, reported): (Vec<_>, Vec<_>) =
        recorded(&lab, "model").into_iter().partition(|it| it["detail"]["estimated"] == true);
    assert_eq!((estimated.len(), reported.len()), (4, 5));
    for tokens in estimated.iter().map(|it| &it["detail"]["tokens"]) {
        assert!(tokens["output"] == 50 && tokens["input"].as_u64() >= Some(60), "{tokens}");
    }
}

#[test]
fn a_call_that_the_agent_abandons_is_charged_and_one_that_the_provider_turns_down_is_not() {
    let server = Server::raw(|mut stream| {
        let mut request = Vec::new();
        while !request.ends_with(b"}") {
            let mut byte = [0];
            stream.read_exact(&mut byte)?;
            request.extend(byte);
        }
        if request.ends_with(br#""busy"}"#) {
            return stream.write_all(b"HTTP/1.1 529 Overloaded\r\ncontent-length: 0\r\n\r\n");
        }
        stream
            .write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {}\n\n")?;
        stream.read(&mut [0]).map(drop)
    });
    let port = server.port;
    let lab = Lab::with_policy(&format!(
        "net.allow = ['localhost:{port}']\nmodels.hosts.'localhost:{port}' = 'openai'\nlimits.tokens = 999"
    ));
    lab.python(&format!(
        r#"
import http.client
for model in 'busy', 'left':
    client = http.client.HTTPConnection('localhost', {port})
    client.request('POST', '/v1/messages', '{{"max_tokens":500,"model":"%s"}}' % model)
    client.getresponse().readline()
"#
    ));
    let charged: Vec<_> =
        recorded(&lab, "model").iter().map(|it| it["detail"]["tokens"]["output"].clone()).collect();
    assert_eq!(charged, [0, 500]);
}

#[test]
fn what_cannot_be_metered_is_refused_under_a_limit() {
    let (lab, model) = setting("limits.tokens = 1_000_000");
    let script = r#"try() { post "$@" -o /dev/null; }
        try /v1/messages '{"model":"mock","max_tokens":9}'; try /v1/messages/count_tokens '{}'; curl -fsS $MODEL/v1/models >/dev/null
        try /v1/messages '{"model":"mock","max_tokens":9,"max_tokens":99999}'
        try /v1/messages '{"model":"mock","max_tokens":9,"MAX_TOKENS":99999}'
        try /v1/completions '{"model":"mock","max_tokens":-1}'
        try /v1/completions '{"model":"mock","max_tokens":9000,"n":128}'
        try /v1/messages '{"model":"mock"} {"model":"mock"}'
        try /v1/messages '{"model":"mock"}' -H 'content-encoding: compress'
        try /v1/messages/batches '{"model":"mock"}'
        try /v1/messages/../batches/x/../../files '{}' --path-as-is
        try /v1/realtime '' -X GET -H 'upgrade: websocket' -H 'connection: upgrade'
        { printf '{'; head -c 33554432 /dev/zero; } | try /v1/messages @-"#;
    assert_eq!(run(&lab, script), format!(" 200\n 200\n{}", " 403\n".repeat(10)));
    assert_eq!(model.requests().len(), 3);
    assert!(json!(lab.denials()).to_string().contains("longer than 32 MiB"));
}

#[test]
fn a_rate_survives_a_restart_and_a_pool_is_shared_between_workspaces() {
    let (lab, model) = setting("limits.tokens = '350/hour'");
    lab.write("../elsewhere/file", "");
    let elsewhere = || {
        let script = format!("{CLIENT}ask");
        let mut command = lab.agent_run(&["--", "sh", "-c", &script]);
        Ran::of(command.current_dir(lab.path("../elsewhere"))).ok()
    };
    assert_eq!(run(&lab, "ask; ask; ask"), "200\n200\n429\n");
    let refusal = run(&lab, r#"post /v1/messages '{"model":"mock","max_tokens":140}' -i"#);
    assert!(
        refusal.contains("retry-after: 3") && refusal.contains("rate_limit_error"),
        "{refusal}"
    );
    assert_eq!(elsewhere(), "200\n");

    for (limit, refusal) in [("'350/hour'", "429\n"), ("350", "403\n")] {
        model.policy(&lab, &format!("limits = {{ tokens = {limit}, pool = 'team' }}"));
        assert_eq!(run(&lab, "ask; ask"), "200\n200\n");
        assert_eq!(elsewhere(), refusal);
    }
}

#[test]
fn a_pool_holds_under_concurrent_runs() {
    let (lab, model) = setting("limits = { tokens = '700/day', pool = 'team' }");
    lab.works("true");
    let runs = [(); 3].map(|()| start(&lab, "for _ in 1 2 3 4; do ask slowly & done; wait"));
    let statuses = runs.map(|it| Ran::from(it.wait_with_output().unwrap()).ok()).concat();
    let called = model.requests().len();
    assert!(
        (3..=5).contains(&called) && statuses.matches("429").count() == 12 - called,
        "{statuses}"
    );
}

#[test]
fn a_person_can_raise_the_cap() {
    let (lab, model) = setting("limits = { tokens = 200, at_cap = 'ask' }");
    let running = start(&lab, "ask; ask; ask");
    assert_eq!(answer(&lab, "approve")["target"], "tokens to 400, up from 200");
    assert_eq!(answer(&lab, "reject")["target"], "tokens to 600, up from 400");
    assert_eq!(Ran::from(running.wait_with_output().unwrap()).ok(), "200\n200\n403\n");
    assert_eq!(model.requests().len(), 2);
}

#[test]
fn ps_shows_the_use_so_far_and_a_reload_keeps_it() {
    let (lab, model) = setting("");
    let running = start(&lab, "ask; ask; cat; ask; ask; NAME=other ask");
    eventually("two calls", || {
        lab.cli(&["ps", "--json"])
            .json()
            .first()
            .is_some_and(|it| it["consumption"]["tokens"] == 240)
    });
    lab.cli(&["ps"]).says(&["2 model calls, 240 tokens"]);
    for limit in [9000, 500] {
        model.policy(&lab, &format!("limits.tokens = {limit}\nmodels.allow = ['mock']"));
        lab.cli(&["reload", "--all"]).ok();
    }
    assert_eq!(Ran::from(running.wait_with_output().unwrap()).ok(), "200\n200\n200\n403\n403\n");
    lab.assert_denied(&[("model", "mock", "policy.toml:2"), ("model", "other", "policy.toml:3")]);
}

#[test]
fn the_hosts_budget_holds_whatever_the_users_prices_and_pool() {
    isolated(|| {
        std::fs::create_dir("/etc/agent-run").unwrap();
        let host = "version = 1\nlimits.spend = '0.35/day'\nmodels.allow = ['mock']\nmodels.prices.'*' = { input = 1000, output = 1000 }";
        std::fs::write("/etc/agent-run/host.toml", host).unwrap();
        let rules =
            "mode = 'audit'\nmodels.allow = ['*']\nmodels.prices.'*' = { input = 0, output = 0 }";
        let (lab, model) = setting(rules);
        assert_eq!(run(&lab, "NAME=other ask; ask; ask; ask"), "403\n200\n200\n429\n");
        lab.assert_denied(&[("model", "other", "host.toml:3"), ("model", "mock", "host.toml:2")]);
        model.policy(&lab, &format!("{rules}\nlimits = {{ spend = '9/day', pool = 'fresh' }}"));
        assert_eq!(run(&lab, "ask"), "429\n");
    });
}
