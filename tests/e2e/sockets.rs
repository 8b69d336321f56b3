//! Unix sockets.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use libc::*;

use crate::call;
use crate::support::{Lab, eventually};

#[test]
fn the_agent_uses_its_own_sockets_and_ports() {
    Lab::new().python(
        r"
import socket
for family, address in (socket.AF_UNIX, 'here.sock'), (socket.AF_UNIX, '/tmp/s'), (socket.AF_UNIX, b'\0abstract'), (socket.AF_INET, ('127.0.0.1', 8123)):
    server, client = socket.socket(family), socket.socket(family)
    server.bind(address); server.listen()
    assert server.getsockname() == address
    client.connect(address); client.send(b'x')
    assert server.accept()[0].recv(1) == b'x'
ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
ours.send(b'one'); ours.send(b'two')
assert theirs.recv(9) == b'one'
",
    );
}

#[test]
fn ungranted_sockets_of_the_host_receive_nothing() {
    let lab = Lab::with_policy("net.allow = ['unix:~/granted.sock']");
    let name = format!("agent-run-test-{}", lab.root.path().display());
    let bind = |name| UnixListener::bind(lab.path(name)).unwrap();
    let ungranted = [
        bind("stream.sock"),
        bind("../hidden.sock"),
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(),
    ];
    let (granted, datagrams) =
        (bind("../granted.sock"), UnixDatagram::bind(lab.path("datagram.sock")).unwrap());

    let mut probe = lab.probe();
    let mut connect = |address: &str, len: usize| {
        let socket = call!(probe, SYS_socket, AF_UNIX, SOCK_STREAM, 0);
        call!(probe, SYS_connect, socket, format!("u:{address}"), len)
    };
    assert_eq!(connect("stream.sock", 110), -ECONNREFUSED);
    assert_eq!(connect("../hidden.sock", 110), -ENOENT);
    assert_eq!(connect(&format!("@{name}"), name.len() + 3), -ECONNREFUSED);
    assert_eq!(connect("../granted.sock", 110), 0);
    granted.accept().unwrap();

    // The first of a pair gets the lowest free number.
    let paired = call!(probe, SYS_dup, 0);
    call!(probe, SYS_close, paired);
    assert_eq!(call!(probe, SYS_socketpair, AF_UNIX, SOCK_DGRAM, 0, "b:"), 0);
    for socket in [paired, call!(probe, SYS_socket, AF_UNIX, SOCK_DGRAM, 0)] {
        call!(probe, SYS_sendto, socket, "s:x", 1, 0, "u:datagram.sock", 110);
        call!(probe, SYS_sendmsg, socket, "m:datagram.sock", 0);
        assert!(call!(probe, SYS_connect, socket, "u:datagram.sock", 110) < 0);
    }
    probe.finish();

    datagrams.set_nonblocking(true).unwrap();
    assert!(datagrams.recv(&mut [0]).is_err());
    assert!(
        ungranted
            .iter()
            .all(|listener| listener.set_nonblocking(true).is_ok() && listener.accept().is_err())
    );
    lab.assert_denied(&[
        ("connect", "project/stream.sock", "policy.toml:2"),
        ("connect", "home/hidden.sock", "policy.toml:2"),
    ]);
}

#[test]
fn a_granted_ssh_agent_signs_a_commit_with_a_key_that_stays_hidden() {
    let lab = Lab::with_policy("net.allow = ['unix:$SSH_AUTH_SOCK']\nenv.pass = ['SSH_AUTH_SOCK']");
    let socket = lab.root.path().join("agent.sock");
    lab.set_env("SSH_AUTH_SOCK", &socket);
    let mut agent = lab
        .command("ssh-agent")
        .arg("-Da")
        .arg(&socket)
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    eventually("the agent listens", || socket.exists());
    lab.host(
        "ssh-keygen -qt ed25519 -N '' -f ~/.ssh/signing; ssh-add -q ~/.ssh/signing; git init -q",
    );
    let signed = lab.sh("no cat ~/.ssh/signing; git -c gpg.format=ssh -c \"user.signingKey=key::$(ssh-add -L)\" commit -qS --allow-empty -m signed");
    agent.kill().unwrap();
    agent.wait().unwrap();
    signed.ok();
    assert!(lab.host("git cat-file commit HEAD").contains("SSH SIGNATURE"));
}

#[test]
fn a_socket_that_gives_the_host_away_takes_an_explicit_unsafe_grant() {
    let lab = Lab::with_policy("net.allow = ['unix:~/docker.sock']");
    lab.sh("true").exits(125).says(&["can run anything on the host"]);
    lab.policy("");
    assert!(
        !lab.cli(&["why", "connect", "unix:~/docker.sock"]).exits(1).stdout.contains("to allow it")
    );
    lab.policy("net.allow = ['unsafe-unix:~/docker.sock']");
    lab.cli(&["why", "connect", "unix:~/docker.sock"]).ok();
}
