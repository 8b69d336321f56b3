//! Patterns that must not leave.

use crate::requests::{STATUS, site};

pub const RULES: &str =
    "net.allow = ['api.test:PORT']\n[content]\ndeny = ['(?i)project-\\d{4}']\nknown_keys = true";

#[test]
fn a_request_that_holds_a_pattern_anywhere_is_blocked() {
    let (lab, site) = site(RULES);
    lab.write("key", format!("key = {}{}\n", "AKIA", "A".repeat(16)));
    lab.write("large", ["x".repeat(1 << 20), "project-1234".into(), "x".repeat(1 << 20)].concat());
    lab.host("printf project-1234 | gzip > packed; printf project-12 | gzip > harmless");
    let script = "gzip='Content-Encoding: gzip'; for version in --http1.1 --http2; do
            post() { status $version \"$@\" https://$API; }
            post -d project-12; post -H \"$gzip\" --data-binary @harmless; echo
            post -d PROJECT-1234; post -H 'X-Note: project-1234'; status $version https://$API/?q=%70roject-1234
            post -H \"$gzip\" --data-binary @packed; post -H 'Content-Encoding: unheard-of' -d x; post -d @key; echo
            no curl -sf $version -u u:project-1234 https://$API; no curl -sf $version -d project%2D1234 https://$API
            no curl -sf $version --data-binary @large https://$API
        done; cat body";
    let shown = lab.works(&format!("{STATUS}; {script}"));
    assert!(
        shown.starts_with(&"200 200 \n403 403 403 403 403 403 \n".repeat(2))
            && shown.contains("an AWS access key"),
        "{shown}"
    );
    assert!(
        site.seen().iter().map(|request| request.lines().last().unwrap()).eq(["project-12"; 4])
    );
    lab.assert_denied(&[
        ("request", "POST api.test", "policy.toml:6"),
        ("request", "POST api.test", "policy.toml:7"),
    ]);
}

#[test]
fn no_part_of_a_pattern_leaves_however_it_is_cut_up() {
    let (received, arrived) = std::sync::mpsc::channel();
    let server = crate::support::Server::raw(move |mut stream| {
        let mut bytes = Vec::new();
        _ = std::io::Read::read_to_end(&mut stream, &mut bytes);
        received.send(String::from_utf8(bytes).unwrap()).map_err(std::io::Error::other)
    });
    let (lab, site) = site(&RULES.replace("']\n[", &format!("', 'localhost:{}']\n[", server.port)));
    lab.python(&format!(
        r"
import time, web
assert web.WebSocket().ask('project-', '12') == 'project-12' and web.WebSocket().ask('proj', 'ect-1', '234') is None
web.HOST, web.PORT = 'localhost', {}
pieces = [piece for text in ('before ', 'proj', 'ect-12', '34', '') for piece in (f'{{len(text):x}}\r\n{{text}}\r\n', lambda: time.sleep(0.1))]
assert ' 200 ' not in web.exchange('POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n', *pieces, tls=False)
",
        server.port
    ));
    let arrived = arrived.recv().unwrap();
    assert!(arrived.contains("before ") && !arrived.contains("proj"), "{arrived}");
    assert!(!site.seen().concat().contains("project-1234"));
}

#[test]
fn answers_are_blocked_only_if_the_policy_asks() {
    for (responses, expected) in [(false, "200 200 project-1234"), (true, "200 403 ")] {
        let (lab, _site) = site(&format!("{RULES}\nresponses = {responses}"));
        lab.host("mkdir ~/site; cd ~/site; printf project-1234 > plain; gzip < plain > packed");
        let script = "status https://$API; status https://$API/plain; curl -s --compressed https://$API/packed?encoding=gzip || true";
        assert_eq!(lab.works(&format!("{STATUS}; {script}")), expected);
    }
}

#[test]
fn other_protocols_over_tls_still_pass_on_other_ports() {
    let (lab, _site) = site(RULES);
    // It is the site that answers so, and the gateway would not have dated its own answer.
    lab.python("import web\nassert 'date: ' in web.exchange('*1\\r\\n$4\\r\\nPING\\r\\n')");
}
