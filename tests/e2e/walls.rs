//! What holds in every run, whatever its policy.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use libc::*;
use rustix::process::{Pid, Signal, kill_process};

use crate::call;
use crate::support::{Lab, Ran, SECRET, is_root};

#[test]
fn a_run_has_namespaces_of_its_own_and_no_privilege() {
    let lab = Lab::new();
    let namespaces =
        "for name in user mnt pid net ipc uts cgroup; do readlink /proc/self/ns/$name; done";
    let (outside, inside) = (lab.host(namespaces), lab.works(namespaces));
    assert_eq!(inside.lines().zip(outside.lines()).filter(|(a, b)| a != b).count(), 7);
    let status =
        lab.works("id -u; grep -E '^(Cap|NoNewPrivs|Seccomp:)' /proc/self/status | cut -f2");
    assert_eq!(status, format!("{}{}1\n2\n", lab.host("id -u"), "0000000000000000\n".repeat(5)));
    lab.works("no touch /usr/x; no touch /x; no chmod 600 /dev/null; no cat /etc/shadow; no sh -c 'echo x > /proc/sys/kernel/domainname'; ls /usr > /dev/null");
}

#[test]
fn root_can_drop_to_another_user() {
    let lab = Lab::new();
    // A user namespace that maps one id has a root, and nobody for it to become.
    if !is_root() {
        lab.cli(&["--user", "nobody", "--", "true"]).exits(125).says(&["only root"]);
        return;
    }
    lab.host("chmod 700 ../..");
    lab.cli(&["--user", "nobody", "--", "true"]).exits(125).says(&["nobody cannot enter"]);
    lab.host("chmod 755 ../.. ..; chmod 777 .; echo x > roots; chmod 600 roots");
    assert_eq!(
        lab.cli(&[
            "--user",
            "nobody",
            "--",
            "sh",
            "-c",
            "id -u; id -G; touch mine ~/x; cat roots .env"
        ])
        .exits(1)
        .stdout,
        "65534\n65534\n"
    );
    assert_eq!(lab.host("stat -c %u mine"), "65534\n");
    lab.cli(&["--user", "no-such-user", "--", "true"]).exits(125).says(&["no user called"]);
}

#[test]
fn the_ways_round_the_filter_are_shut() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    assert_eq!(call!(probe, SYS_unshare, CLONE_FILES), 0);
    assert_eq!(call!(probe, SYS_unshare, CLONE_NEWUSER), -EPERM);
    assert_eq!(call!(probe, SYS_clone, CLONE_NEWUSER | SIGCHLD, 0), -EPERM);
    assert_eq!(call!(probe, SYS_clone3, "b:", 88), -ENOSYS);
    assert_eq!(call!(probe, SYS_mount, "s:.", "s:/tmp", 0, MS_BIND, 0), -EPERM);
    assert_eq!(call!(probe, SYS_io_uring_setup, 1, "b:"), -EPERM);
    assert_eq!(
        call!(probe, SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, "b:"),
        -EPERM
    );
    assert_eq!(call!(probe, SYS_open_by_handle_at, AT_FDCWD, "b:", 0), -EPERM);
    assert_eq!(call!(probe, SYS_socket, AF_VSOCK, SOCK_STREAM, 0), -EAFNOSUPPORT);
    assert_eq!(lab.works("probe foreign .env"), format!("-{ENOSYS} -{ENOSYS}\n"));
}

#[test]
fn the_broker_is_out_of_reach() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    let threads = lab.works("ls /proc/1/task");
    for pid in threads.lines() {
        for name in [
            "mem",
            "environ",
            "maps",
            "fd/0",
            "fd/3",
            "root/etc/passwd",
            &format!("task/{pid}/mem"),
        ] {
            let (path, relative) =
                (format!("/proc/{pid}/{name}"), format!("/proc/self/../{pid}/{name}"));
            assert!(probe.open(&path, O_RDONLY) < 0 && probe.open(&relative, O_RDWR) < 0, "{path}");
        }
    }
    assert_eq!(call!(probe, SYS_ptrace, PTRACE_SEIZE, 1, 0, 0), -EPERM);
    let pidfd = call!(probe, SYS_pidfd_open, 1, 0);
    assert_eq!(call!(probe, SYS_pidfd_getfd, pidfd, 3, 0), -EPERM);
    assert_eq!(call!(probe, SYS_prlimit64, 1, RLIMIT_CORE, "b:", 0), -EPERM);
    assert_eq!(call!(probe, SYS_prlimit64, 2, RLIMIT_CORE, "b:", 0), 0);
    call!(probe, SYS_kill, 1, SIGKILL);
    call!(probe, SYS_kill, 1, SIGSTOP);
    assert!(probe.open("/proc/self/mem", O_RDWR) >= 0 && probe.read("/proc/1/stat").is_ok());
}

#[test]
fn a_variable_that_was_not_passed_is_in_no_environment() {
    let lab = Lab::with_policy("env.pass = ['APP_*', '!APP_TOKEN']\nenv.set = { CI = '1' }");
    for name in ["API_KEY", "APP_TOKEN"] {
        lab.set_env(name, SECRET);
    }
    lab.set_env("APP_MODE", "passed");
    let seen =
        lab.works("cat /proc/[0-9]*/environ /proc/1/task/*/environ 2>/dev/null | tr '\\0' '\\n'");
    assert!(seen.contains("APP_MODE=passed\n") && seen.contains("CI=1\n"), "{seen}");
}

#[test]
fn extra_descriptors_are_closed() {
    let lab = Lab::new();
    let run = format!("agent-run {} --", lab.options().join(" "));
    assert_eq!(lab.host(&format!("{run} sh -c 'ls /proc/$$/fd' 7<.env 8</")), "0\n1\n2\n");
    lab.host(&format!("no {run} true < ~"));
}

#[test]
fn standard_streams_pass_byte_for_byte() {
    let lab = Lab::new();
    let bytes: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    let mut child =
        lab.agent_run(&["--", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, sent) = (child.stdin.take().unwrap(), bytes.clone());
    std::thread::spawn(move || input.write_all(&sent));
    assert!(child.wait_with_output().unwrap().stdout == bytes);
}

#[test]
fn a_redirected_stream_can_be_reopened_and_not_otherwise_changed() {
    let lab = Lab::new();
    lab.write("../input", "in");
    let mut shell = lab.shell(
        "cat /dev/stdin > /dev/stdout; no sh -c 'echo x > /dev/stdin'; no chmod 777 /dev/stdin",
    );
    Ran::of(
        shell
            .stdin(File::open(lab.path("../input")).unwrap())
            .stdout(File::create(lab.path("../output")).unwrap()),
    )
    .ok();
    assert_eq!((lab.read("../input"), lab.read("../output")), ("in".into(), "in".into()));
}

#[test]
fn exit_statuses_are_a_shells() {
    let lab = Lab::new();
    lab.write("text", "");
    lab.sh("exit 42").exits(42);
    Ran::of(
        lab.command("env")
            .args(["--ignore-signal=CHLD", "agent-run"])
            .args(lab.options())
            .args(["--", "false"]),
    )
    .exits(1);
    lab.sh("kill -TERM $$").exits(143);
    lab.sh("kill -40 $$").exits(168);
    lab.cli(&["run", "./text"]).exits(126);
    lab.cli(&["--", "no-such-program"]).exits(127).says(&["no-such-program: command not found"]);
    lab.cli(&["--no-such-option", "--", "true"]).exits(125);
}

fn started(lab: &Lab, script: &str) -> (std::process::Child, BufReader<std::process::ChildStdout>) {
    let mut child = lab.shell(script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    assert_eq!(output.by_ref().lines().next().unwrap().unwrap(), "ready");
    (child, output)
}

#[test]
fn signals_are_forwarded() {
    let lab = Lab::new();
    for (script, signal, status) in
        [("", Signal::TERM, 143), ("trap 'exit 7' INT;", Signal::INT, 7)]
    {
        let (mut child, _output) = started(&lab, &format!("{script} echo ready; sleep 100 & wait"));
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(status));
    }
}

#[test]
fn nothing_outlives_the_run() {
    let lab = Lab::with_policy("files.write = ['~/file']");
    let linger = "setsid sh -c 'trap \"\" TERM HUP; exec sleep 1000' & echo ready";
    // Each descendant holds the pipe, so its end shows that they are all gone.
    let (mut child, mut output) = started(&lab, &format!("{linger}; sleep 1000"));
    child.kill().unwrap();
    assert_eq!((output.read(&mut [0]).unwrap(), child.wait().unwrap().code()), (0, None));
    let (mut child, mut output) = started(&lab, linger);
    assert_eq!((output.read(&mut [0]).unwrap(), child.wait().unwrap().code()), (0, Some(0)));
}

#[test]
fn orphans_are_reaped() {
    let lab = Lab::new();
    lab.works("pid=$(sh -c 'true & echo $!'); for try in 1 2 3 4 5 6 7 8 9; do test -e /proc/$pid || exit 0; sleep 0.$try; done; false");
}

#[test]
fn denials_hold_while_the_supervisor_is_stalled() {
    let lab = Lab::new();
    lab.write("notes", "public");
    let mut probe = lab.probe();
    let supervisor = Pid::from_child(&probe.child);
    kill_process(supervisor, Signal::STOP).unwrap();
    assert_eq!((probe.read(".env"), probe.read("notes")), (Err(EACCES), Ok("public".into())));
    // More than the channel holds, so that the agent is held back.
    (0..1000).for_each(|_| probe.tell(&format!("{SYS_open}\ts:.env\t1")));
    std::thread::sleep(std::time::Duration::from_millis(200));
    kill_process(supervisor, Signal::CONT).unwrap();
    assert!((0..1000).all(|_| probe.answer() == format!("-{EACCES}")));
    probe.finish();
    assert_eq!(lab.denials().len(), 1001);
}

#[test]
fn the_broker_cannot_be_reached_through_a_thread_of_its_that_has_ended() {
    Lab::new().python(
        "
import os, threading, time
os.mkfifo('fifo')
handles = []
waiter = threading.Thread(target=open, args=['fifo'])
waiter.start(); time.sleep(0.5)
for thread in os.listdir('/proc/1/task'):
    handles.append(os.open(f'/proc/{thread}/task/1', os.O_PATH))
open('fifo', 'w'); waiter.join(); time.sleep(0.2)
for handle in handles:
    for name in 'mem', 'environ', 'maps':
        try: os.open(name, os.O_RDONLY, dir_fd=handle)
        except OSError: continue
        raise SystemExit(name)
",
    );
}
