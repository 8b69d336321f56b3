//! Rules on HTTP requests, and the names that a connection claims.

use crate::support::{Lab, Site};

/// In scripts, `status ARGS...` prints what curl gets, and Python can `import web`.
pub fn site(rules: &str) -> (Lab, Site) {
    let lab = Lab::new();
    let site = Site::start(&lab);
    site.policy(&lab, rules);
    lab.write("web.py", include_str!("../fixtures/web.py"));
    (lab, site)
}

pub const STATUS: &str =
    "status() { curl -s --path-as-is -o body -w '%{http_code} ' \"$@\" || true; }";

#[test]
fn requests_are_judged_by_method_and_path_on_every_version_of_http() {
    let (lab, site) = site(
        "net.allow = ['GET api.test:PORT/repos/acme/**', 'POST,PUT api.test:PORT/v1/*']\nnet.deny = ['* api.test/repos/acme/private/**']",
    );
    let script = "for how in '--http1.1 https' '--http2 https' '--http1.1 http' '--http2-prior-knowledge http'; do
            status $how://$API/repos/acme/a/b?q=1; status -d x $how://$API/v1/chat
            status -d x $how://$API/repos/acme/a; status -d x $how://$API/v1/chat/more; status $how://$API/repos/acme/Private; echo
        done; cat body; status https://$API/repos/other; cat body";
    let shown = lab.works(&format!("{STATUS}; {script}"));
    assert!(shown.starts_with(&"200 200 403 403 403 \n".repeat(4)), "{shown}");
    assert!(
        shown.contains("policy.toml:3: net.deny")
            && shown.contains(&format!("net.allow = [\"GET api.test:{}/repos/other\"]", site.port))
    );
    let expected = ["1.1", "2.0", "1.1", "2.0"].map(|it| {
        [format!("GET /repos/acme/a/b?q=1 HTTP/{it}"), format!("POST /v1/chat HTTP/{it}")]
    });
    assert_eq!(site.first_lines(), expected.concat());
    lab.assert_denied(&[
        ("request", "/repos/acme/Private", "policy.toml:3"),
        ("request", "POST api.test", "policy.toml:2"),
    ]);
    lab.cli(&["why", "request", "GET", &format!("https://api.test:{}/repos/acme/a", site.port)])
        .exits(0);
    lab.cli(&["why", "request", "DELETE", &format!("api.test:{}/repos/acme/a", site.port)])
        .exits(1);
}

#[test]
fn a_refused_http_2_request_is_not_reset_while_its_body_is_to_come() {
    let (lab, site) = site("net.allow = ['POST api.test:PORT/allowed']");
    lab.python(
        r"
import web
DATA, HEADERS, RESET, SETTINGS, PING, END_STREAM, END_HEADERS = 0, 1, 3, 4, 6, 1, 4
stream = web.connect(tls=False)
stream.settimeout(20)
reader = stream.makefile('rb')
def send(kind, flags, number, payload=b''):
    stream.sendall(len(payload).to_bytes(3, 'big') + bytes([kind, flags, 0, 0, 0, number]) + payload)
def data_until(is_last):
    data = b''
    while True:
        head = reader.read(9)
        kind, flags, payload = head[3], head[4], reader.read(int.from_bytes(head[:3], 'big'))
        assert kind != RESET, 'the stream was reset'
        data += payload if kind == DATA else b''
        if is_last(kind, flags): return data
def answer():
    return data_until(lambda kind, flags: kind in (DATA, HEADERS) and flags & END_STREAM)
def settle():
    # The answer to one ping may overtake a reset that is already queued.
    for _ in range(2):
        send(PING, 0, 0, bytes(8))
        data_until(lambda kind, flags: kind == PING)
def post(number, path):
    send(HEADERS, END_HEADERS, number, b'\x83\x86\x01\x08api.test\x04' + bytes([len(path)]) + path)

stream.sendall(b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n')
send(SETTINGS, 0, 0)
post(1, b'/refused')
assert b'the policy denies this request' in answer()
settle()
send(DATA, END_STREAM, 1, b'late')
settle()
post(3, b'/allowed')
send(DATA, END_STREAM, 3, b'prompt')
assert answer() == b'ok\n'
",
    );
    assert_eq!(site.first_lines(), ["POST /allowed HTTP/2.0"]);
}

/// Each pause is long enough for the gateway to drop the connection's parsers.
#[test]
fn a_connection_is_served_and_judged_alike_after_a_pause() {
    let (lab, site) = site("net.allow = ['GET,POST api.test:PORT/a*']");
    lab.python(
        r"
import re, time, web
pause = lambda: time.sleep(0.2)
get = lambda path, more='': f'GET {path} HTTP/1.1\r\nHost: api.test\r\n{more}\r\n'
post = 'POST /a4 HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\n'
for tls in (True, False):
    answers = web.exchange(
        get('/a1'), pause, get('/denied'), pause,
        get('/a2') + get('/a3')[:9], pause, get('/a3')[9:20], pause, get('/a3')[20:], pause,
        post + '\r\nbo', pause, 'dy.', pause,
        post + 'Transfer-Encoding: chunked\r\nConnection: close\r\n\r\n0\r\n\r\n', tls=tls)
    assert re.findall(r'HTTP/1.1 (\d+)', answers) == ['200', '403', '200', '200', '200', '400'], answers
",
    );
    let expected = ["GET /a1", "GET /a2", "GET /a3", "POST /a4"].map(|it| format!("{it} HTTP/1.1"));
    assert_eq!(site.first_lines(), [expected.clone(), expected].concat());
}

#[test]
fn a_server_that_hangs_up_between_requests_is_passed_on() {
    use std::io::{Read, Write};
    let server = crate::support::Server::raw(|mut stream| {
        _ = stream.read(&mut [0; 4096])?;
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n")?;
        std::thread::sleep(std::time::Duration::from_millis(300));
        Ok(())
    });
    let port = server.port;
    Lab::with_policy(&format!("net.allow = ['GET localhost:{port}/**']")).python(&format!(
        r"
import socket
stream = socket.create_connection(('127.0.0.1', {port}), timeout=20)
stream.sendall(b'GET / HTTP/1.1\r\nHost: localhost\r\n\r\n')
assert stream.makefile('rb').read().startswith(b'HTTP/1.1 204')
"
    ));
}

#[test]
fn paths_are_normalised_before_they_are_judged() {
    let (lab, site) = site("net.allow = ['GET api.test:PORT/public/**']");
    let denied = r"/public/../admin /public/%2e%2E/admin /public/..%2fadmin /public/%252e%252e/admin '/public/..\admin' '/public/..;/admin' /public/%00 /publicity";
    let script = format!(
        "{STATUS}; for path in {denied} //admin/../public/./a/ /public/@scope%2fname; do status https://$API$path; done
        status -H 'X-HTTP-Method-Override: DELETE' https://$API/public/a"
    );
    assert_eq!(lab.works(&script), "403 ".repeat(8) + "200 200 403 ");
    assert_eq!(
        site.first_lines(),
        ["GET /public/a/ HTTP/2.0", "GET /public/@scope%2fname HTTP/2.0"]
    );
}

#[test]
fn what_is_percent_encoded_in_a_rule_is_no_wildcard() {
    let (lab, _site) = site(
        "net.allow = ['GET api.test:PORT/{a%2A,x/**}']\nnet.deny = ['GET api.test/x/%5Bid%5D']",
    );
    let script =
        format!("{STATUS}; for path in a%2A x/i ab x/%5Bid%5D; do status https://$API/$path; done");
    assert_eq!(lab.works(&script), "200 200 403 403 ");
}

#[test]
fn ambiguous_framing_and_other_protocols_are_refused() {
    let (lab, site) = site("net.allow = ['POST api.test:PORT/**']");
    lab.python(
        r"
import web
def status(headers, body='0\r\n\r\n'):
    return web.exchange(f'POST / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n{headers}\r\n\r\n{body}')[9:12]
assert status('Transfer-Encoding: chunked') == status('Content-Length: 5') == '200'
for headers in ('Transfer-Encoding: chunked\r\nContent-Length: 5', 'Content-Length: 5\r\nTransfer-Encoding: chunked',
                'Content-Length: 5\r\nContent-Length: 4', 'Transfer-Encoding: gzip, chunked', 'Content-Length : 5',
                'Content-Length: +5', 'Host: api.test\r\nContent-Length: 5'):
    assert status(headers) == '400', headers
assert web.exchange('DELETE /\r\n\r\n', tls=False) == ''
",
    );
    assert_eq!(site.seen().len(), 2);
}

#[test]
fn tls_is_opened_only_where_a_rule_needs_it_and_is_trusted_with_no_set_up() {
    let (lab, _site) =
        site("net.allow = ['GET api.test:PORT/**', 'other.test:PORT', 'GET unknown.test:PORT/**']");
    let script = "issuer() { curl -sv -o /dev/null \"$@\" 2>&1 | sed -n 's/.*issuer: //p'; }
        issuer https://$API; issuer https://$OTHER; curl -s https://unknown.test:${API#*:}
        no grep -rs 'PRIVATE KEY' $SSL_CERT_FILE /tmp /dev/shm /proc/self/environ";
    let shown = lab.works(script);
    assert!(
        shown.starts_with("CN=agent-run, for one run\nCN=mock authority\n")
            && shown.contains("certificate not valid for name"),
        "{shown}"
    );

    lab.set_env("SSL_CERT_FILE", "/dev/null");
    lab.set_env("SSL_CERT_DIR", "/nowhere");
    assert!(lab.works("curl -si https://$API").starts_with("HTTP/1.1 502"));
}

#[test]
fn a_tls_name_or_host_that_differs_from_the_allowed_one_is_refused() {
    for allowed in ["api.test:PORT", "GET api.test:PORT/**"] {
        let (lab, site) = site(&format!("net.allow = ['{allowed}']"));
        lab.write(
            "slow.py",
            r"
import time, web
request = 'GET /allowed HTTP/1.1\r\nHost: api.test\r\n\r\n'
other = 'GET / HTTP/1.1\r\nHost: other.test\r\nConnection: close\r\n\r\n'
assert ' 403 ' in web.exchange(request + other, tls=False)
assert web.exchange(other[0], lambda: time.sleep(1), other[1:], tls=False)[9:12] in ('', '403')
assert ' 403 ' in web.exchange('GET http://other.test/ HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n', tls=False)
",
        );
        let script = "status -k https://$API/allowed; status http://API.Test.:${API#*:}/allowed
            status -k --connect-to $OTHER:$API https://$OTHER; status -H 'Host: other.test' http://$API; python3 slow.py";
        assert_eq!(lab.works(&format!("{STATUS}; {script}")), "200 200 000 403 ");
        assert!(site.first_lines().iter().map(|line| &line[..12]).eq(["GET /allowed"; 3]));
        assert!(lab.denials().iter().any(|it| it["reason"] == "its TLS name is other.test"));
    }
    let (lab, _site) = site("net.allow = ['GET api.test:PORT/**']");
    assert_eq!(lab.works(&format!("{STATUS}; status -H 'Host: other.test' https://$API")), "403 ");
}

/// An event and a message each arrive while their stream stays open, before and after a silence.
pub fn stream_across(silence: u32) {
    let (lab, _site) = site(
        "net.allow = ['GET api.test:PORT/{events,release,socket}']\n[content]\ndeny = ['forbidden']\nresponses = true",
    );
    lab.python(&format!(
        r"
import os, time, urllib.request, web
site = 'https://' + os.environ['API']
events, socket = urllib.request.urlopen(site + '/events'), web.WebSocket()
assert events.readline() == b'data: first\n' and socket.ask('one') == 'one'
time.sleep({silence})
urllib.request.urlopen(site + '/release')
assert events.read() == b'\ndata: second\n\n' and socket.ask('tw', 'o' * 100_000) == 'tw' + 'o' * 100_000
"
    ));
}

#[test]
fn events_and_websockets_pass_unbuffered_and_are_judged() {
    stream_across(0);
    let (lab, _site) = site("net.allow = ['GET api.test:PORT/events']");
    lab.python("import web\nassert web.WebSocket().status == '403'");
}

#[test]
fn a_rule_can_be_limited_to_a_program() {
    let (lab, site) = site(
        "net.allow = [{ to = 'api.test:PORT', program = 'git' }, 'other.test:PORT']\nnet.deny = [{ to = 'other.test', program = 'curl' }]",
    );
    lab.host("git init -q ~/work; git -C ~/work commit -q --allow-empty -m first; git clone -q --bare ~/work ~/site/r.git; git -C ~/site/r.git update-server-info");
    lab.works(
        "git clone -q http://$API/r.git one; git clone -q http://$OTHER/r.git two; no curl -s $API; no curl -s $OTHER
        cp /usr/bin/curl git; no ./git -s $API; no git -c \"alias.get=!curl -s $API\" get",
    );
    lab.assert_denied(&[
        ("connect", "api.test", "policy.toml:2"),
        ("connect", "other.test", "policy.toml:3"),
    ]);
    lab.cli(&["why", "connect", &format!("api.test:{}", site.port), "--program", "git"]).exits(0);
    lab.cli(&["why", "connect", &format!("api.test:{}", site.port)]).exits(1);
}

#[test]
fn past_128_idle_http_2_connections_a_client_gets_http_1_if_it_offers_that() {
    let (lab, site) = site("net.allow = ['GET api.test:PORT/**']");
    let script = format!(
        "import socket, ssl
context = ssl.create_default_context()
def connect(*offer):
    context.set_alpn_protocols(offer)
    return context.wrap_socket(socket.create_connection(('api.test', {})), server_hostname='api.test')
held = [connect('h2', 'http/1.1') for _ in range(129)] + [connect('h2')]
print(*[it.selected_alpn_protocol() for it in held[-3:]])",
        site.port
    );
    assert_eq!(lab.cli(&["--", "python3", "-c", &script]).ok(), "h2 http/1.1 h2\n");
}

#[test]
fn slow_and_bad_peers_stall_nobody_else() {
    let (lab, _site) = site("net.allow = ['GET api.test:PORT/**']");
    lab.write("../site/large", vec![0; 20 << 20]);
    lab.python(
        r"
import os, web
stalled = [web.connect(tls=False) for _ in range(4)] + [web.connect(), web.connect()]
for stream, sent in zip(stalled, [b'', b'\x16\x03\x01\x40\x00\x01', b'\x16' + os.urandom(999), b'GET / HTTP/1.1\r\nA: ' + b'a' * 99_999,
                                  b'GET / HTTP/1.1\r\nHo', b'GET /large HTTP/1.1\r\nHost: api.test\r\n\r\n']):
    try: stream.sendall(sent)
    except OSError: pass
assert web.exchange('GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n').endswith('ok\n')
",
    );
}

#[test]
fn a_denied_name_cannot_be_asked_for_at_an_allowed_address() {
    crate::support::isolated(|| {
        let lab = Lab::with_policy(
            "net.allow = ['192.0.2.0/24:8080']\nnet.deny = ['other.test', 'POST third.test/**']",
        );
        lab.host("busybox ip address add 192.0.2.1 dev lo");
        let _server = crate::support::Server::at("192.0.2.1:8080", |mut stream| {
            std::io::Read::read(&mut stream, &mut [0; 4096])
                .and_then(|_| std::io::Write::write_all(&mut stream, b"HTTP/1.0 200 OK\r\n\r\n"))
        });
        let script = "for name in 192.0.2.1 api.test other.test third.test; do status --connect-to ::192.0.2.1: http://$name:8080; done
            status --connect-to ::192.0.2.1: https://other.test:8080";
        assert_eq!(lab.works(&format!("{STATUS}; {script}")), "200 200 403 403 000 ");
        assert!(lab.denials().iter().any(|it| it["reason"] == "its TLS name is other.test"));
    });
}
