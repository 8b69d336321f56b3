//! Real servers, which take root to start, and the tests that are too long to run twice.

use std::os::fd::OwnedFd;
use std::process::Command;

use crate::requests::{site, stream_across};
use crate::support::{Lab, Ran, Server, eventually, isolated};

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

#[test]
fn an_unprivileged_run_clones_over_ssh_with_root_owned_settings_present() {
    isolated(|| {
        let lab = Lab::new();
        lab.host(
            "mount -t tmpfs run /run; mkdir -p /run/sshd /etc/ssh/ssh_config.d; echo 'Include /etc/ssh/ssh_config.d/*' > /etc/ssh/ssh_config
            echo 'HashKnownHosts yes' > /etc/ssh/ssh_config.d/site.conf; ssh-keygen -qt ed25519 -N '' -f /etc/ssh/host; ssh-keygen -qt ed25519 -N '' -f key
            cp key.pub /etc/ssh/keys; sed -i '/^root:/s/:x:/:*:/' /etc/passwd
            git init -q /run/origin; git -C /run/origin commit -q --allow-empty -m served; chown -R 65534 ../..",
        );
        let sshd = Server::raw(|stream| {
            let options =
                "-i -f /dev/null -h /etc/ssh/host -o AuthorizedKeysFile=/etc/ssh/keys".split(' ');
            Command::new("/usr/sbin/sshd")
                .args(options)
                .stdin(OwnedFd::from(stream.try_clone()?))
                .stdout(OwnedFd::from(stream))
                .status()
                .map(drop)
        });
        lab.policy(&format!("net.allow = [{{ to = 'git.test:{}', program = 'git' }}]\nnet.hosts = {{ 'git.test' = '127.0.0.1' }}", sshd.port));
        let ssh = "ssh -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null";
        let script = format!(
            "GIT_SSH_COMMAND='{ssh}' git clone -q ssh://root@git.test:{0}/run/origin && ! {ssh} -p {0} root@git.test true && git -C origin log --format=%s",
            sshd.port
        );
        lab.write("clone", script);
        assert_eq!(
            lab.host(&format!("{AS_NOBODY} agent-run {} -- sh clone", lab.options().join(" "))),
            "served\n"
        );
    });
}

#[test]
fn psql_connects_by_name_with_an_exposed_password() {
    isolated(|| {
        let secret = "secrets.PGPASSWORD = { from = 'command:echo dummy-password', expose = true }";
        let lab = Lab::with_policy(&format!(
            "net.allow = ['db.test:5432']\nnet.hosts = {{ 'db.test' = '127.0.0.1' }}\n{secret}"
        ));
        let programs = lab.host("ls -d /usr/lib/postgresql/*/bin | tail -n 1");
        let programs = programs.trim();
        lab.host(&format!(
            "chmod 755 ../..; mkdir ~/db; chown 65534 ~/db; echo dummy-password > ~/password
            {AS_NOBODY} {programs}/initdb -N -U test -A scram-sha-256 --pwfile ~/password ~/db"
        ));
        let mut server = lab
            .command("sh")
            .args([
                "-c",
                &format!("exec {AS_NOBODY} {programs}/postgres -D ~/db -k '' 2>/dev/null"),
            ])
            .spawn()
            .unwrap();
        eventually("it listens", || {
            Ran::of(lab.command(format!("{programs}/pg_isready")).args(["-h", "127.0.0.1"])).status
                == 0
        });
        let ran =
            lab.sh(&format!("{programs}/psql -h db.test -U test -d postgres -Atc 'select 6 * 7'"));
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&server),
            rustix::process::Signal::INT,
        )
        .unwrap();
        server.wait().unwrap();
        assert_eq!(ran.ok(), "42\n");
    });
}

#[test]
fn streams_survive_minutes_of_silence() {
    stream_across(125);
}

#[test]
fn two_thousand_connections_take_bounded_memory() {
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: most, maximum: most },
    )
    .unwrap();
    // Relayed, and then opened, with a TLS session and an HTTP parser on each side.
    for (allowed, megabytes) in [("api.test:PORT", 50), ("GET api.test:PORT/**", 100)] {
        let (lab, _site) = site(&format!("net.allow = ['{allowed}']"));
        lab.write(
            "hold.py",
            r"
import ssl, sys, web
context = ssl._create_unverified_context()
streams = [context.wrap_socket(web.connect(tls=False), server_hostname=web.HOST) for _ in range(2000)]
for stream in streams:
    stream.sendall(b'GET / HTTP/1.1\r\nHost: api.test\r\n\r\n')
    assert stream.recv(999).startswith(b'HTTP/1.1 200')
open('holding', 'w'); sys.stdin.read()
",
        );
        let mut run =
            lab.shell("python3 hold.py").stdin(std::process::Stdio::piped()).spawn().unwrap();
        eventually("they are open", || lab.exists("holding"));
        let kilobytes: u32 = lab
            .host(&format!("grep VmHWM /proc/{}/status | tr -dc 0-9", run.id()))
            .parse()
            .unwrap();
        println!("{allowed}: {kilobytes} KiB");
        assert!(run.wait().unwrap().success() && kilobytes * 1024 < megabytes * 1_000_000);
    }
}
