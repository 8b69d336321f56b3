//! `[[after]]`: once the run has done something, narrower rules bind all of it.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use libc::EACCES;

use crate::requests::{STATUS, site};
use crate::support::{Lab, Ran, Server};

fn lab(block: &str) -> Lab {
    let lab = Lab::with_policy(&format!("[[after]]\n{block}"));
    lab.write("data/customers/list", "names\n");
    lab.write("data/public", "facts\n");
    lab
}

#[test]
fn a_read_narrows_files_programs_and_hosts_and_is_named() {
    let (lab, site) = site(
        "net.allow = ['*.test:PORT']\n[[after]]\nread = ['data/customers']\nnet.only = ['api.test:PORT']\n\
         net.deny = ['POST api.test/public/**']\nexec.deny = ['uname', 'id -u']\nfiles.readonly = ['out']\nfiles.deny = ['keys']",
    );
    lab.host("mkdir -p data/customers out; echo names >data/customers/list; echo >keys");
    let each = "$not curl -s https://$OTHER/; $not curl -sfd x https://$API/public/a; $not uname; $not cat /usr/bin/uname >/dev/null
        $not id -u; $not touch out/x; $not cat keys; id; curl -sf https://$API/";
    lab.works(&format!(
        "{STATUS}; ls data/customers; echo more >>data/customers/list; not=; {each}
        (cat data/customers/list); not=no; {each}"
    ));
    assert_eq!(site.first_lines().len(), 4);
    assert_eq!(
        lab.logged(&["--action", "after"], &["program", "target"]),
        ["cat read data/customers/list"]
    );
    let reasons = lab.logged(&["--verdict", "deny"], &["reason"]);
    assert!(
        reasons.len() >= 7
            && reasons.iter().all(|it| it.starts_with("after read \"data/customers\": ")),
        "{reasons:?}"
    );

    lab.cli(&["why", "exec", "uname"])
        .exits(0)
        .says(&["deny after read \"data/customers\": exec.deny \"uname\""]);
    lab.cli(&["why", "read", "data/customers/list"])
        .exits(0)
        .says(&["narrower rules apply after read"]);
    lab.cli(&["check"]).exits(0).says(&["after.read \"data/customers\""]);
    lab.works("uname");
    let policy = lab.policy_path().display().to_string();
    lab.cli(&["replay", &policy]).exits(0).says(&["0 newly allowed", "0 newly denied"]);
    lab.cli(&["replay", "default"]).exits(0).says(&["newly allowed exec /usr/bin/id -u"]);
}

#[test]
fn no_way_to_the_data_gets_round_the_trigger() {
    let lab = lab("read = ['data/customers', '!**/README']\nexec.deny = ['uname']");
    for way in [
        "ln -s data/customers/list link; cat link",
        "ln data/customers/list link",
        "mv data/customers/list list",
        "mv data/customers clients",
        "mv data other",
        "exec 3<>data/customers/list",
        "python3 -c 'import os; it = \"data/customers/list\"; os.setxattr(it, \"user.a\", b\"\"); os.getxattr(it, \"user.a\")'",
        "data/customers/true",
        "sh data/customers/script",
    ] {
        lab.host("rm -rf link list clients other; mkdir -p data/customers; cd data/customers; echo >list; echo >script; echo >README; cp /usr/bin/true .");
        lab.works(&format!("cat data/customers/README; mv data/customers/list data/customers/l; mv data/customers/l data/customers/list
            uname; {way}; no uname"));
    }
    let input = std::fs::File::open(lab.path("data/customers/list")).unwrap();
    Ran::of(lab.shell("no uname").stdin(input)).exits(0);
}

#[test]
fn nothing_that_is_read_leaves_on_a_connection_that_was_open() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let log = heard.clone();
    let echo = move |mut stream: std::net::TcpStream| loop {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        log.lock().unwrap().push(byte[0]);
        stream.write_all(&byte)?;
    };
    let (cut, kept) = (Server::raw(echo.clone()), Server::raw(echo));
    let (cut, kept) = (cut.port, kept.port);
    let lab = lab("");
    lab.policy(&format!(
        "net.allow = ['localhost:{cut}', 'localhost:{kept}']\n[[after]]\nread = ['data/customers']\nnet.deny = ['*', '!localhost:{kept}']\n\
         [[after]]\nexec = ['never']\nnet.deny = ['POST localhost:{cut}']"
    ));
    let agent = format!(
        "
import socket
def echo(to, byte):
    try:
        to.sendall(byte)
        return to.recv(1)
    except OSError:
        return b''
kept, *others = [socket.create_connection(('127.0.0.1', port)) for port in [{kept}] + [{cut}] * 20]
assert all(echo(it, b'.') for it in [kept] + others)
data = open('data/customers/list', 'rb').read(1)
assert not any(echo(it, data) for it in others) and echo(kept, b'k')
"
    );
    lab.python(&agent);
    assert_eq!(*heard.lock().unwrap(), [&[b'.'; 21][..], b"k"].concat());
}

#[test]
fn a_host_a_program_or_a_tool_sets_it_off_too() {
    let (lab, _site) = site(
        "net.allow = ['*.test:PORT']\n[[after]]\nconnect = ['other.test']\nfiles.readonly = ['a']\n\
         [[after]]\nexec = ['id -u']\nfiles.readonly = ['b']",
    );
    lab.works("curl -skf https://$API/; id; touch a b; curl -skf https://$OTHER/; no touch a; touch b; id -n -u; no touch b");

    lab.policy("[[after]]\ntool = [{ tool = 'refund', when = { amount = { gt = 5 } } }]\ntools.deny = ['read_*']");
    let mut client = crate::tools::Client::start(&lab);
    let answers = [1, 9].map(|amount| {
        client.call("refund", serde_json::json!({ "amount": amount })).unwrap();
        client.call("read_note", serde_json::json!({}))
    });
    assert!(
        matches!(&answers, [Ok(_), Err(why)] if why.contains("after tool \"refund\"")),
        "{answers:?}"
    );
}

#[test]
fn a_block_asks_but_grants_nothing_and_outlasts_a_reload() {
    let block =
        "read = ['data/customers']\nfiles.ask = ['data/public', '.env']\nfiles.deny = ['!.env']";
    let lab = lab(block);
    let mut probe = lab.named_probe("it");
    assert!(probe.read("data/public").is_ok() && probe.read("data/customers/list").is_ok());
    assert_eq!(probe.read(".env"), Err(EACCES));
    lab.cli(&["reload", "it"]).exits(0);
    probe.tell(&format!("{}\ts:data/public\t0", libc::SYS_open));
    lab.answer("data/public", &["reject"]).exits(0);
    assert_eq!(probe.answer(), (-EACCES).to_string());
    lab.policy("");
    lab.cli(&["reload", "it"]).exits(1).says(&["the triggers of [[after]] cannot change"]);
}

#[test]
fn a_block_that_could_not_hold_is_refused() {
    for (policy, error) in [
        ("[[after]]\nread = ['a']", "needs a trigger, and rules"),
        ("[[after]]\nnet.only = []", "needs a trigger, and rules"),
        ("[[after]]\nread = ['a']\nnet.allow = ['a.test']", "a block only narrows"),
        ("[after]\nread = ['a']", "a list of tables"),
        ("[[after]]\nconnect = ['GET a.test/x']\nnet.only = []", "not requests"),
        ("net.allow = ['unix:/tmp/s']\n[[after]]\nread = ['a']\nnet.only = []", "cannot be cut"),
    ] {
        Lab::with_policy(policy).sh("true").exits(125).says(&["policy.toml:", error]);
    }
}
