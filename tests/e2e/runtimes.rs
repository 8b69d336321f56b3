//! Programs behave inside as they do outside.

use libc::*;

use crate::call;
use crate::support::{Lab, Probe};

#[test]
fn python_multiprocessing_and_threads_work() {
    Lab::new().python(
        "
import asyncio, multiprocessing
if __name__ == '__main__':
    for method in 'fork', 'spawn', 'forkserver':
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    assert asyncio.run(asyncio.to_thread(abs, -3)) == 3
",
    );
}

#[test]
fn a_grandchild_has_proc_self_terminals_and_dev_fd() {
    let lab = Lab::new();
    lab.write(
        "terminal.py",
        "
import os, pty
master, slave = pty.openpty()
if os.fork() == 0:
    os.setsid()
    os.open(os.ttyname(slave), os.O_RDWR)
    assert os.tcgetpgrp(os.open('/dev/tty', os.O_RDONLY)) == os.getpid()
    os.write(os.open('/dev/tty', os.O_WRONLY), b'hello')
    os._exit(0)
assert os.wait()[1] == 0 and os.read(master, 5) == b'hello'
",
    );
    let script = "bash -ec 'read pid rest < /proc/self/stat; test $pid = $$; cat /proc/self/comm <(echo piped); head -c0 /proc/mounts
        echo to-stderr 2>&1 > /dev/stderr | cat; python3 terminal.py; true'";
    assert_eq!(lab.works(script), "cat\npiped\nto-stderr\n");
}

#[test]
fn strace_works_on_the_agents_own_children() {
    assert!(
        Lab::new()
            .works("strace -f sh -c 'cat .env; true' 2>&1")
            .contains(r#"".env", O_RDONLY) = -1 EACCES"#)
    );
}

#[test]
fn fifos_block_only_their_opener_and_can_be_interrupted() {
    let lab = Lab::new();
    assert_eq!(lab.works("mkfifo a b c; cat a & cat b & cat c & echo 1 > c; wait $!; echo 2 > b; echo 2 > a; wait"), "1\n2\n2\n");
    lab.python(
        "
import signal, sys
signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
signal.setitimer(signal.ITIMER_REAL, 0.2)
open('a')
sys.exit(1)
",
    );
}

#[test]
fn no_call_is_repeated_under_a_storm_of_signals() {
    assert_eq!(Lab::new().works("probe signals 300"), "0\n");
}

#[test]
fn many_threads_each_get_their_own_results() {
    Lab::new().python(
        "
import concurrent.futures, os, threading
def work(n):
    for turn in range(10):
        with open(f'{n}.tmp', 'x') as file: file.write(f'{n} {turn}')
        os.rename(f'{n}.tmp', f'{n}')
        assert open(f'{n}').read() == f'{n} {turn}'
    assert open('/proc/thread-self/stat').read().split()[0] == str(threading.get_native_id())
list(concurrent.futures.ThreadPoolExecutor(32).map(work, range(32)))
",
    );
}

/// Calls on awkward paths, each with its result and then what the directory holds.
fn transcript(mut probe: Probe, lab: &Lab) -> Vec<String> {
    let long = "n".repeat(300);
    let paths = [
        "file",
        "file/",
        "dir",
        "dir/",
        "dir/.",
        "dir/..",
        "full",
        "link",
        "dir-link",
        "dir-link/",
        "dangling",
        "loop",
        "new",
        "new/",
        "no/new",
        "file/new",
        "",
        ".",
        &long,
    ];
    let mut calls = Vec::new();
    for path in paths {
        for flags in [
            O_RDONLY,
            O_WRONLY,
            O_NOFOLLOW,
            O_CREAT,
            O_CREAT | O_EXCL,
            O_CREAT | O_NOFOLLOW | O_RDWR,
            O_DIRECTORY | O_WRONLY,
            O_TMPFILE | O_RDWR,
        ] {
            calls.push(format!("{SYS_open}\ts:{path}\t{flags}\t0666"));
        }
        calls.extend([SYS_mkdir, SYS_chmod].map(|number| format!("{number}\ts:{path}\t0777")));
        calls.extend(
            [SYS_unlink, SYS_rmdir, SYS_truncate, SYS_utimes]
                .map(|number| format!("{number}\ts:{path}\t0")),
        );
        calls.push(format!("{SYS_lchown}\ts:{path}\t-1\t-1"));
        for number in [SYS_rename, SYS_link, SYS_symlink] {
            calls.extend([
                format!("{number}\ts:{path}\ts:other"),
                format!("{number}\ts:file\ts:{path}"),
            ]);
        }
        calls.push(format!("{SYS_rename}\ts:dir\ts:{path}"));
    }
    calls.extend([
        format!("{SYS_open}\t0\t0"),
        format!("{SYS_openat}\t999\ts:file\t0"),
        format!("{SYS_openat}\t0\ts:file\t0"),
        format!("{SYS_fchmod}\t999\t0"),
    ]);

    assert_eq!(call!(probe, SYS_prctl, PR_SET_DUMPABLE, 0), 0);
    call!(probe, SYS_umask, 0o027);
    let mut lines = Vec::new();
    for (turn, line) in calls.iter().enumerate() {
        let place = lab.path(&format!("{turn}/in"));
        for directory in ["dir", "full/entry"] {
            std::fs::create_dir_all(place.join(directory)).unwrap();
        }
        std::fs::write(place.join("file"), "text").unwrap();
        for (name, target) in
            [("link", "file"), ("dir-link", "dir"), ("dangling", "nothing"), ("loop", "loop")]
        {
            std::os::unix::fs::symlink(target, place.join(name)).unwrap();
        }
        call!(probe, SYS_chdir, format!("s:{}", place.display()));
        let result = call!(probe, line);
        if result > 0 {
            call!(probe, SYS_close, result);
        }
        let describe = |entry: std::fs::DirEntry| {
            format!(
                "{:?} {:?}",
                entry.file_name(),
                entry
                    .metadata()
                    .map(|it| (it.permissions(), it.is_file().then_some(it.len())))
                    .unwrap()
            )
        };
        let mut entries: Vec<_> = place.read_dir().unwrap().flatten().map(describe).collect();
        entries.sort();
        lines.push(format!("{line} = {} {entries:?}", result.min(0)));
    }
    lines
}

#[test]
fn a_static_non_dumpable_program_gets_the_same_results_and_errors_as_outside() {
    let (outside, inside) = (Lab::new(), Lab::new());
    let expected = transcript(Probe::start(outside.command("probe")), &outside);
    let differences: Vec<_> = transcript(inside.probe(), &inside)
        .into_iter()
        .zip(expected)
        .filter(|(got, wanted)| got != wanted)
        .collect();
    let brief = |line: &str| line.split('[').next().unwrap().to_owned();
    assert!(
        differences.is_empty(),
        "{:#?}",
        differences.iter().map(|(got, wanted)| (brief(got), brief(wanted))).collect::<Vec<_>>()
    );
}

#[test]
fn a_non_dumpable_program_reaches_its_own_descriptors_and_no_other_can() {
    let lab = Lab::new();
    lab.python(
        "
import ctypes, os
reader, writer = os.pipe()
ctypes.CDLL(None).prctl(4, 0)
open(f'/dev/fd/{writer}', 'w').close()
parent = os.getpid()
if os.fork() == 0:
    try: open(f'/proc/{parent}/mem')
    except PermissionError: os._exit(0)
    os._exit(1)
assert os.wait()[1] == 0
",
    );
}
