//! The agent holds a placeholder, and the named hosts get the value.

use crate::requests::{STATUS, site};
use crate::support::{Lab, SECRET, Site, isolated};

const PLACEHOLDER: &str = "agent-run-TOKEN-placeholder";

fn with_secret(more: &str) -> (Lab, Site) {
    let (lab, site) = site(&format!(
        "net.allow = ['*.test:PORT']\nenv.pass = ['*', '!SSL_*']\n[secrets.TOKEN]\nhosts = ['api.test']\n{more}"
    ));
    lab.set_env("REAL", SECRET.trim());
    (lab, site)
}

fn assert_not_recorded(lab: &Lab, value: &str) {
    lab.host(&format!("no grep -rlF \"{value}\" ~/.local/state/agent-run"));
}

#[test]
fn the_value_goes_into_headers_for_its_hosts_and_nowhere_else() {
    let (lab, site) = with_secret("from = 'env:REAL'");
    let script = r#"echo $TOKEN; cat /proc/[0-9]*/environ >&2 || true; bearer="Authorization: Bearer $TOKEN"
        { curl -sH "$bearer" https://$API; curl -s --http1.1 -u "user:$TOKEN" https://$API; curl -sH "X-Api-Key: $TOKEN" http://$API
          curl -sA "$TOKEN" -d "$TOKEN" "https://$API/?$TOKEN"; curl -sH "$bearer" https://$OTHER
          curl -s --location-trusted -LH "$bearer" "https://$API/redirect?https://$OTHER/"; } >/dev/null"#;
    assert_eq!(lab.works(script).trim(), PLACEHOLDER);
    let (seen, value) = (site.seen(), SECRET.trim());
    assert!(
        seen[0].contains(&format!("authorization: Bearer {value}\n"))
            && seen[2].contains(&format!("x-api-key: {value}\n"))
    );
    assert!(seen[1].contains(&format!(
        "Basic {}",
        lab.host(&format!("printf user:{value} | busybox base64"))
    )));
    for request in [&seen[3], &seen[4], &seen[6]] {
        assert!(request.contains(PLACEHOLDER) && !request.contains(value), "{request}");
    }
    assert_not_recorded(&lab, value);
}

#[test]
fn a_value_that_is_echoed_comes_back_as_the_placeholder() {
    let (lab, _site) = with_secret("from = 'env:REAL'");
    lab.host("mkdir ~/site; echo $REAL > ~/site/plain; echo $REAL | gzip > ~/site/packed");
    lab.write("ws.py", "import os, web\nprint(web.WebSocket(f'Authorization: {os.environ[\"TOKEN\"]}\\r\\n').ask('!'))");
    let script = r#"for version in --http1.1 --http2; do
            get() { curl -sS $version -H "Authorization: $TOKEN" "$@"; echo; }
            get -i https://$API/echo | grep -c $TOKEN; get https://$API/echo-slowly; get --compressed "https://$API/packed?encoding=gzip"
        done; curl -su "user:$TOKEN" https://$API/echo | cut -c7- | busybox base64 -d; echo; python3 ws.py
        status "https://$API/plain?encoding=unheard-of""#;
    let each = format!("2\n{PLACEHOLDER}\n{PLACEHOLDER}\n\n");
    assert_eq!(
        lab.works(&format!("{STATUS}; {script}")),
        format!("{each}{each}user:{PLACEHOLDER}\n{PLACEHOLDER}!\n502 ")
    );
}

#[test]
fn a_value_is_never_sent_in_clear_text_off_loopback() {
    isolated(|| {
        let lab = Lab::with_policy(
            "net.allow = ['far.test:8080']\nnet.hosts = { 'far.test' = '192.0.2.1' }\nsecrets.TOKEN = { from = 'command:echo value', hosts = ['far.test'] }",
        );
        lab.host("busybox ip address add 192.0.2.1 dev lo");
        let server = crate::support::Server::at("192.0.2.1:8080", |mut stream| {
            std::io::Read::read(&mut stream, &mut [0; 4096])?;
            std::io::Write::write_all(&mut stream, b"HTTP/1.0 200 OK\r\n\r\n")
        });
        let shown = lab.works(&format!(
            "{STATUS}; status far.test:8080; status -H \"X-Key: $TOKEN\" far.test:8080; cat body"
        ));
        assert!(
            shown.starts_with("200 403 ")
                && shown.contains("never sent in clear text")
                && server.connections() == 2,
            "{shown}"
        );
    });
}

#[test]
fn a_value_from_a_file_is_hidden_and_read_again_when_it_expires() {
    for (ttl, provoke) in [("ttl = '1s'", "/"), ("", "/unauthorized")] {
        let (lab, site) = with_secret(&format!("from = 'file:token'\n{ttl}"));
        lab.write("token", "\u{feff}first\r\n");
        let script = format!(
            "no cat token; no mv token moved; curl -sH \"X-Key: $TOKEN\" https://$API{provoke}; touch asked
            until test -e changed; do sleep 0.1; done; sleep 1; curl -sH \"X-Key: $TOKEN\" https://$API"
        );
        let mut host = lab
            .command("sh")
            .args([
                "-c",
                "until test -e asked; do sleep 0.1; done; echo second > token; touch changed",
            ])
            .spawn()
            .unwrap();
        lab.works(&script);
        host.wait().unwrap();
        let seen = site.seen();
        assert!(
            seen[0].contains("x-key: first\n") && seen[1].contains("x-key: second\n"),
            "{seen:?}"
        );
    }
}

#[test]
fn a_command_gives_a_value_and_runs_nothing_of_the_agents() {
    let (lab, site) = with_secret("from = 'command:cat ~/.ssh/id_ed25519'");
    lab.write_program("bin/cat", "#!/bin/sh\necho planted");
    lab.set_env("PATH", format!("{}:/usr/bin", lab.path("bin").display()));
    lab.works("curl -sH \"X-Key: $TOKEN\" https://$API");
    assert!(site.seen()[0].contains(SECRET));
}

#[test]
fn a_secret_that_cannot_be_read_stops_the_launch_and_shows_none_of_itself() {
    for (from, cause) in [
        ("env:UNSET", "UNSET is not set"),
        ("file:missing", "No such file"),
        ("command:echo $REAL; false", "ended with"),
        (SECRET.trim(), "must begin with"),
    ] {
        let (lab, _site) = with_secret(&format!("from = '{from}'"));
        let ran = lab.sh("touch started").exits(125).says(&["policy.toml:", cause]);
        assert!(!ran.stderr.contains(SECRET.trim()) && !lab.exists("started"), "{ran:?}");
    }
}

#[test]
fn an_exposed_value_is_passed_through_and_redacted_in_the_record() {
    let lab = Lab::with_policy("secrets.PASSWORD = { from = 'env:REAL', expose = true }");
    lab.set_env("REAL", "it's dummy-password");
    let script = "printf %s \"$PASSWORD\"; /bin/true \"--password=$PASSWORD\"; true 2>/dev/null > \".env.$PASSWORD\"";
    let ran = lab.cli(&["--", "sh", "-c", script, "it's dummy-password"]);
    assert_eq!(
        (ran.stdout.as_str(), ran.stderr.contains("dummy-password")),
        ("it's dummy-password", false)
    );
    lab.cli(&["log"]).says(&[
        "--password=agent-run-PASSWORD-placeholder",
        ".env.agent-run-PASSWORD-placeholder",
    ]);
    assert_not_recorded(&lab, "dummy-password");
}

#[test]
fn two_secrets_in_one_header_and_a_copy_in_another_variable_stay_hidden() {
    let (lab, site) = with_secret(
        "from = 'env:REAL'\n[secrets.SECOND]\nfrom = 'command:echo second'\nhosts = ['api.test']",
    );
    lab.set_env("URL", format!("https://u:{}@api.test", SECRET.trim()));
    let shown = lab.works("echo $URL; curl -sr 0-9 -u $TOKEN:$SECOND https://$API/echo | cut -c7- | busybox base64 -d");
    assert_eq!(
        shown,
        format!("https://u:{PLACEHOLDER}@api.test\n{PLACEHOLDER}:agent-run-SECOND-placeholder")
    );
    assert!(!site.seen()[0].contains("range"));
}

#[test]
fn a_planted_symlink_cannot_choose_the_file_that_a_secret_comes_from() {
    let lab = Lab::new();
    lab.works("ln -s ~/.ssh/id_ed25519 token");
    lab.policy("secrets.TOKEN = { from = 'file:token', expose = true }");
    lab.sh("echo $TOKEN").exits(125).says(&["symlink"]);
}
