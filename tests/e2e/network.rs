//! The gateway. Tests that name a host which is not pinned run where there is no way out.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::UdpSocket;
use std::sync::mpsc::channel;

use libc::*;

use crate::call;
use crate::support::{Lab, Server, isolated};

#[test]
fn an_allowed_host_is_reached_by_name_with_no_proxy_variables() {
    let (server, other) = (Server::saying("hello"), Server::saying("other"));
    let (port, other_port) = (server.port, other.port);
    let lab = Lab::with_policy(&format!(
        "net.allow = ['api.test:{port}']\nnet.hosts = {{ 'api.test' = '127.0.0.1', 'other.test' = '127.0.0.1' }}"
    ));
    let raw = format!(
        "import socket; s = socket.socket(socket.AF_INET6); s.connect(('::ffff:' + socket.gethostbyname('API.Test.'), {port}))"
    );
    let script = format!(
        "env -i /usr/bin/curl -sS api.test:{port}; python3 -c \"{raw}\"; no curl -s api.test:{other_port}; no curl -s other.test:{port}"
    );
    assert_eq!(lab.works(&script), "hello");
    assert_eq!((server.connections(), other.connections()), (2, 0));
    lab.assert_denied(&[
        ("connect", &format!("api.test:{other_port}"), "policy.toml:2"),
        ("connect", "other.test", "policy.toml:2"),
    ]);
    let allowed = lab.events().into_iter().find(|it| it["action"] == "connect").unwrap();
    assert_eq!(
        (&allowed["target"], &allowed["program"], &allowed["verdict"]),
        (&format!("api.test:{port}").into(), &"curl".into(), &"allow".into())
    );
}

#[test]
fn of_two_services_on_the_hosts_loopback_only_the_granted_one_answers() {
    let (granted, other) = (Server::saying("hello"), Server::saying("other"));
    let lab = Lab::new();
    let script = format!(
        "curl -sS localhost:{0} 127.0.0.1:{0}; curl -s localhost:{1}",
        granted.port, other.port
    );
    let line = format!("net.allow = [\"localhost:{}\"]", other.port);
    let ran = lab
        .cli(&["--net", &format!("localhost:{}", granted.port), "--", "sh", "-c", &script])
        .exits(7)
        .says(&[&line]);
    assert_eq!((ran.stdout.as_str(), other.connections()), ("hellohello", 0));
    lab.assert_denied(&[("connect", &other.port.to_string(), "builtin/default.toml:")]);
}

#[test]
fn a_refusal_upstream_is_a_refusal_inside() {
    isolated(|| {
        let lab = Lab::with_policy("net.allow = ['localhost:4000']");
        let mut probe = lab.probe();
        let socket = call!(probe, SYS_socket, AF_INET, SOCK_STREAM, 0);
        assert_eq!(call!(probe, SYS_connect, socket, "i:127.0.0.1:4000", 16), -ECONNREFUSED);
        let _listener = std::net::TcpListener::bind("127.0.0.1:4000").unwrap();
        assert_eq!(call!(probe, SYS_connect, socket, "i:127.0.0.1:4000", 16), 0);
        assert_eq!(call!(probe, SYS_connect, socket, "i:127.0.0.1:4000", 16), -EISCONN);
    });
}

#[test]
fn streams_pass_unbuffered_and_what_was_sent_last_arrives() {
    let (sender, received) = channel();
    let server = Server::raw(move |mut stream| {
        let mut reader = BufReader::new(stream.try_clone()?);
        for _ in 0..3 {
            stream.write_all(b"?")?;
            reader.read_line(&mut String::new())?;
        }
        _ = sender.send(reader.read_to_end(&mut Vec::new())?);
        Ok(())
    });
    Lab::with_policy(&format!("net.allow = ['localhost:{}']", server.port)).python(&format!(
        "
import os, socket
stream = socket.create_connection(('localhost', {}))
for _ in range(3):
    assert stream.recv(1) == b'?'
    stream.send(b'!\\n')
stream.sendall(bytes(5_000_000))
os._exit(0)
",
        server.port
    ));
    assert_eq!(received.recv().unwrap(), 5_000_000);
}

#[test]
fn long_downloads_arrive_whole_side_by_side_and_are_counted() {
    const HALF: usize = 3 << 20;
    let mut content = vec![0; 2 * HALF];
    fastrand::Rng::with_seed(1).fill(&mut content);
    let lab = Lab::new();
    lab.write("expected", &content);
    let server = Server::raw(move |mut stream| {
        stream.write_all(&content[..HALF])?;
        std::thread::sleep(std::time::Duration::from_millis(150));
        stream.write_all(&content[HALF..])
    });
    lab.policy(&format!("net.allow = ['localhost:{}']", server.port));
    let fetch =
        format!("cat </dev/tcp/127.0.0.1/{} | busybox cmp - expected && echo whole", server.port);
    let shown =
        lab.cli(&["--", "bash", "-c", &format!("for _ in {{1..8}}; do {fetch} & done; wait")]);
    assert_eq!(shown.ok(), "whole\n".repeat(8));
    let closed = lab.cli(&["log", "--json", "--action", "close"]).json();
    assert!(
        !closed.is_empty() && closed.iter().all(|it| it["detail"]["received"] == 2 * HALF),
        "{closed:?}"
    );
}

#[test]
fn a_denied_name_is_never_looked_up_and_an_allowed_one_must_resolve_to_a_granted_address() {
    isolated(|| {
        let (resolver, server) =
            (UdpSocket::bind("127.0.0.1:53").unwrap(), Server::saying("hello"));
        let (sender, queries) = channel();
        std::thread::spawn(move || {
            let mut packet = [0; 512];
            while let Ok((len, client)) = resolver.recv_from(&mut packet) {
                let mut answer = packet[..len].to_vec();
                _ = sender.send(String::from_utf8_lossy(&answer).into_owned());
                answer[2..4].copy_from_slice(&[0x81, 0x80]);
                if answer.ends_with(&[0, 1, 0, 1]) {
                    answer[7] = 1;
                    answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 127, 0, 0, 1]);
                }
                resolver.send_to(&answer, client).unwrap();
            }
        });
        let port = server.port;
        let lab = Lab::with_policy(&format!(
            "net.allow = ['*.good.test:{port}']\nnet.deny = ['denied.good.test']"
        ));
        lab.works(&format!("for name in denied.good.test good.test notgood.test www.good.test; do no curl -s $name:{port}; done"));
        lab.assert_denied(&[
            ("connect", "denied.good.test", "policy.toml:3"),
            ("connect", "www.good.test", "policy.toml:2"),
        ]);
        assert_eq!(server.connections(), 0);

        let granted = lab.cli(&[
            "--net",
            &format!("localhost:{port}"),
            "--",
            "curl",
            "-sS",
            &format!("www.good.test:{port}"),
        ]);
        assert_eq!(granted.ok(), "hello");
        let queries: Vec<_> = queries.try_iter().collect();
        assert!(
            !queries.is_empty() && queries.iter().all(|query| query.contains("www")),
            "{queries:?}"
        );
    });
}

#[test]
fn no_datagram_leaves_and_an_ungranted_address_is_refused_at_once() {
    isolated(|| {
        let lab = Lab::with_policy("net.allow = ['localhost:*', '192.0.2.1:4001']");
        lab.host("busybox ip address add 192.0.2.1 dev lo");
        let (datagrams, _streams) = (
            UdpSocket::bind("0.0.0.0:4000").unwrap(),
            std::net::TcpListener::bind("0.0.0.0:4001").unwrap(),
        );
        let mut probe = lab.probe();
        let socket = call!(probe, SYS_socket, AF_INET, SOCK_DGRAM, 0);
        for address in ["i:127.0.0.1:4000", "i:192.0.2.1:4000"] {
            call!(probe, SYS_sendto, socket, "s:x", 1, 0, address, 16);
        }
        for (kind, protocol) in
            [(SOCK_DGRAM, IPPROTO_ICMP), (SOCK_RAW, IPPROTO_ICMP), (SOCK_STREAM, IPPROTO_SCTP)]
        {
            assert!(call!(probe, SYS_socket, AF_INET, kind, protocol) < 0);
        }
        let socket = call!(probe, SYS_socket, AF_INET, SOCK_STREAM, 0);
        assert_eq!(call!(probe, SYS_connect, socket, "i:192.0.2.1:4002", 16), -EACCES);
        assert_eq!(call!(probe, SYS_connect, socket, "i:192.0.2.1:4001", 16), 0);
        datagrams.set_nonblocking(true).unwrap();
        assert!(datagrams.recv(&mut [0]).is_err());
    });
}

#[test]
fn names_resolve_whatever_has_become_of_resolv_conf() {
    isolated(|| {
        let server = Server::saying("hello");
        let lab = Lab::with_policy(&format!(
            "net.allow = ['api.test:{}']\nnet.hosts = {{ 'api.test' = '127.0.0.1' }}",
            server.port
        ));
        lab.write("../stub", "nameserver 127.0.0.53");
        for change in
            ["ln -s ~/stub /etc/resolv.conf", "ln -s /run/nowhere /etc/resolv.conf", "true"]
        {
            lab.host(&format!("rm /etc/resolv.conf; {change}"));
            assert_eq!(
                lab.works(&format!("curl -sS api.test:{}", server.port)),
                "hello",
                "{change}"
            );
        }
    });
}

#[test]
fn names_and_addresses_work_over_ipv6() {
    isolated(|| {
        let lab = Lab::with_policy(
            "net.allow = ['api.test:8080', '[2001:db8::/64]:8080']\nnet.hosts = { 'api.test' = '::1' }",
        );
        lab.host("busybox ip address add 2001:db8::1/128 dev lo");
        let _server = Server::at("[::]:8080", |mut stream| {
            stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n6"))
        });
        assert_eq!(lab.works("curl -sS -6 api.test:8080; curl -sS -4 api.test:8080; curl -sS [2001:db8::1]:8080; no curl -s [2001:db8:1::1]:8080"), "666");
    });
}

#[test]
fn udp_leaves_only_by_an_explicit_grant() {
    let [named, local, other] = [(); 3].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let [a, b, c] = [&named, &local, &other].map(|socket| socket.local_addr().unwrap().port());
    for socket in [named, local] {
        let mut bytes = [0; 9];
        std::thread::spawn(move || {
            socket.recv_from(&mut bytes).and_then(|(len, sender)| {
                socket.send_to(&bytes[..len].to_ascii_uppercase(), sender)
            })
        });
    }
    let lab = Lab::with_policy(&format!(
        "net.allow = ['udp:time.test:{a}', 'udp:localhost:{b}', 'time.test:*']\nnet.hosts = {{ 'time.test' = '127.0.0.1' }}"
    ));
    lab.python(&format!(
        "
import socket
socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('time.test', {c}))
for address in ('time.test', {a}), ('localhost', {b}):
    client = socket.socket(type=socket.SOCK_DGRAM)
    client.connect(address); client.send(b'ping')
    assert client.recv(9) == b'PING'
"
    ));
    other.set_nonblocking(true).unwrap();
    assert!(other.recv(&mut [0]).is_err());
    assert!(lab.events().iter().any(|it| it["target"] == format!("udp:time.test:{a}")));
}

#[test]
fn a_published_server_answers_on_the_hosts_loopback_and_nowhere_else() {
    isolated(|| {
        let lab = Lab::with_policy("net.publish = [3000, 3001]");
        lab.host("busybox ip address add 192.0.2.1 dev lo; echo page > index.html");
        let script = "for address in 0.0.0.0:3000 [::1]:3001 3002; do busybox httpd -p $address; done; curl -s localhost:3000 > inside; read end";
        let mut run = lab.shell(script).stdin(std::process::Stdio::piped()).spawn().unwrap();
        crate::support::eventually("the servers listen", || lab.exists("inside"));
        let shown = lab.host("curl -sS 127.0.0.1:3000 [::1]:3000 127.0.0.1:3001; no curl -s 192.0.2.1:3000; no curl -s 127.0.0.1:3002");
        assert_eq!(shown, "page\n".repeat(3));
        lab.sh("true").exits(125).says(&["cannot publish port 3000"]);
        run.wait().unwrap();
        assert_eq!(lab.read("inside"), "page\n");
    });
}

#[test]
fn connections_chain_through_the_hosts_proxy() {
    isolated(|| {
        let lab = Lab::new();
        let (site, (sender, asked)) = (crate::support::Site::start(&lab), channel());
        let port = site.port;
        let proxy = Server::raw(move |mut client| {
            let head: Vec<_> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            _ = sender.send(head[0].clone());
            // user:p@ss
            if !head.contains(&"Proxy-Authorization: Basic dXNlcjpwQHNz".into()) {
                return client.write_all(b"HTTP/1.1 407 Who?\r\n\r\n");
            }
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let server = std::net::TcpStream::connect(("127.0.0.1", port))?;
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::io::copy(&mut &client, &mut &server)
                        .and_then(|_| server.shutdown(std::net::Shutdown::Write))
                });
                std::io::copy(&mut &server, &mut &client).map(drop)
            })
        });
        lab.host("echo '127.0.0.1 other.test inner.test' >> /etc/hosts");
        lab.policy(&format!(
            "net.allow = ['GET api.test/**', 'inner.test', 'other.test:{port}', 'localhost:{port}']"
        ));
        lab.set_env("NO_PROXY", "other.test");
        lab.set_env("HTTPS_PROXY", format!("http://user:p%40ss@127.0.0.1:{}", proxy.port));
        let script = format!(
            "curl -sS https://api.test https://other.test:{port}; no curl -s https://denied.test; no curl -s https://inner.test; test -z \"$HTTPS_PROXY\""
        );
        assert_eq!(lab.works(&script), "ok\nok\n");
        assert_eq!(asked.try_iter().collect::<Vec<_>>(), ["CONNECT api.test:443 HTTP/1.1"]);

        lab.set_env("HTTPS_PROXY", format!("http://user:wrong@127.0.0.1:{}", proxy.port));
        assert!(
            !lab.sh("no curl -s https://api.test")
                .exits(0)
                .says(&["answered 407"])
                .stderr
                .contains("wrong")
        );
    });
}

#[test]
fn a_download_goes_on_past_urgent_data() {
    let server = Server::raw(|mut stream| {
        stream.write_all(&vec![0; 6 << 20])?;
        rustix::net::send(&stream, b"!", rustix::net::SendFlags::OOB)?;
        stream.write_all(b"end")?;
        stream.read(&mut [0]).map(drop)
    });
    let lab = Lab::with_policy(&format!("net.allow = ['localhost:{}']", server.port));
    let fetch = format!(
        "busybox timeout 20 head -c {} </dev/tcp/127.0.0.1/{} | tail -c 3",
        (6 << 20) + 3,
        server.port
    );
    assert_eq!(lab.cli(&["--", "bash", "-c", &fetch]).ok(), "end");
}
