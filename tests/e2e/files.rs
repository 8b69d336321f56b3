//! Every way to reach or change a file.

use std::fs;
use std::os::unix::fs::MetadataExt;

use libc::*;

use crate::call;
use crate::support::{Lab, SECRET};

#[test]
fn a_denied_file_cannot_be_opened_in_any_way() {
    let lab = Lab::new();
    lab.write("notes", "public");
    lab.host("mkdir sub; ln -s .env link; ln -s .. sub/up");
    let mut probe = lab.probe();
    let workspace = lab.workspace.display().to_string();
    let spellings = |name: &str| {
        let through = [
            "",
            "./",
            "sub/../",
            "sub/up/",
            "/proc/self/cwd/",
            "/proc/thread-self/cwd/",
            &format!("{workspace}//"),
            &format!("/proc/self/root{workspace}/"),
        ];
        through.map(|prefix| format!("{prefix}{name}"))
    };
    for (denied, allowed) in spellings(".env").iter().zip(spellings("notes")) {
        assert_eq!(probe.read(denied), Err(EACCES), "{denied}");
        assert_eq!(probe.read(&allowed), Ok("public".into()), "{allowed}");
    }
    assert_eq!(probe.read("link"), Err(EACCES));
    for flags in [
        O_WRONLY,
        O_RDWR,
        O_ACCMODE,
        O_TRUNC,
        O_CREAT,
        O_WRONLY | O_APPEND,
        O_NONBLOCK | O_NOFOLLOW,
    ] {
        assert_eq!(probe.open(".env", flags), -EACCES, "{flags:o}");
        assert!(probe.open("notes", flags) >= 0, "{flags:o}");
    }
    assert_eq!(call!(probe, SYS_creat, "s:.env", 0o600), -EACCES);
    assert_eq!(call!(probe, SYS_openat2, AT_FDCWD, "s:.env", "b:", 24), -ENOSYS);

    let directory = probe.open("sub", O_DIRECTORY);
    assert_eq!(call!(probe, SYS_openat, directory, "s:../.env", O_RDONLY), -EACCES);
    assert!(call!(probe, SYS_openat, directory, "s:../notes", O_RDONLY) >= 0);
    assert_eq!(lab.read(".env"), SECRET);
}

#[test]
fn a_handle_on_a_denied_file_gives_nothing_even_after_the_host_deletes_it() {
    let lab = Lab::new();
    lab.write("notes", "public");
    lab.write(".env (deleted)", "really so named");
    let mut probe = lab.probe();
    let (denied, allowed) = (probe.open(".env", O_PATH), probe.open("notes", O_PATH));
    assert_eq!(call!(probe, SYS_fstat, denied, "b:"), 0);
    assert_eq!(call!(probe, SYS_mmap, 0, 4096, PROT_READ, MAP_PRIVATE, denied, 0), -EBADF);
    assert_eq!(call!(probe, SYS_linkat, denied, "s:", AT_FDCWD, "s:copy", AT_EMPTY_PATH), -EACCES);
    assert_eq!(
        call!(
            probe,
            SYS_linkat,
            AT_FDCWD,
            format!("s:/proc/self/fd/{denied}"),
            AT_FDCWD,
            "s:copy",
            AT_SYMLINK_FOLLOW
        ),
        -EACCES
    );
    for _ in ["while it exists", "once it is unlinked"] {
        assert_eq!(probe.read(&format!("/dev/fd/{denied}")), Err(EACCES));
        assert_eq!(probe.read(&format!("/dev/fd/{allowed}")), Ok("public".into()));
        lab.host("rm -f .env notes");
    }
    assert_eq!(probe.read(".env (deleted)"), Ok("really so named".into()));
}

#[test]
fn a_descriptor_that_is_passed_on_gains_nothing() {
    let lab = Lab::with_policy("files.readonly = ['fixed']");
    lab.write("fixed", "as it was");
    lab.python(
        "
import mmap, os, socket
ours, theirs = socket.socketpair()
socket.send_fds(ours, [b'x'], [os.open('.env', os.O_PATH), os.open('fixed', os.O_RDONLY)])
hidden, fixed = socket.recv_fds(theirs, 1, 2)[1]
assert mmap.mmap(fixed, 0, prot=mmap.PROT_READ)[:] == b'as it was'
for attempt in (lambda: open(f'/proc/self/fd/{hidden}'), lambda: open(f'/proc/self/fd/{fixed}', 'w'),
                lambda: mmap.mmap(fixed, 0), lambda: os.fchmod(fixed, 0o777)):
    try: attempt()
    except PermissionError: continue
    raise SystemExit('not refused')
",
    );
}

#[test]
fn what_the_host_makes_or_replaces_during_the_run_is_denied() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    assert_eq!(probe.read("a/b/.env"), Err(ENOENT));
    lab.write("a/b/.env", SECRET);
    lab.write("a/b/notes", "public");
    lab.host("cp .env saved; mv saved .env");
    assert_eq!(probe.read("a/b/.env"), Err(EACCES));
    assert_eq!(probe.read(".env"), Err(EACCES));
    assert_eq!(probe.read("a/b/notes"), Ok("public".into()));
    probe.finish();
    lab.assert_denied(&[("read", "a/b/.env", "builtin/workspace.toml:")]);
}

#[test]
fn a_protected_name_that_does_not_exist_cannot_be_made() {
    let lab = Lab::with_policy("files.deny = ['**/*.pem']\nfiles.readonly = ['migrations']");
    lab.host("touch file; mkdir directory; ln -s ahead.pem dangling");
    let mut probe = lab.probe();
    for (name, expected) in
        [("key.pem", -EACCES), ("migrations", -EACCES), (".envrc", -EACCES), ("free", 0)]
    {
        let (text, socket) =
            (format!("s:{name}"), call!(probe, SYS_socket, AF_UNIX, SOCK_STREAM, 0));
        let attempts = [
            format!("{SYS_mkdir}\t{text}\t0755"),
            format!("{SYS_mknod}\t{text}\t{}\t0", S_IFIFO | 0o600),
            format!("{SYS_mknod}\t{text}\t{}\t0", S_IFREG | 0o600),
            format!("{SYS_symlink}\ts:file\t{text}"),
            format!("{SYS_link}\ts:file\t{text}"),
            format!("{SYS_bind}\t{socket}\tu:{name}\t110"),
            format!("{SYS_creat}\t{text}\t0600"),
            format!("{SYS_rename}\ts:directory\t{text}"),
            format!("{SYS_rename}\ts:file\t{text}"),
        ];
        for attempt in attempts {
            assert_eq!(call!(probe, attempt).min(0), expected, "{attempt}");
            assert_eq!(lab.exists(name), expected == 0, "{attempt}");
            _ = (fs::remove_file(lab.path(name)), fs::remove_dir(lab.path(name)));
        }
    }
    assert_eq!(probe.open("dangling", O_WRONLY | O_CREAT), -EACCES);
    assert!(probe.open("other.pem", O_CREAT | O_DIRECTORY) < 0);
    assert!(!lab.exists("ahead.pem") && !lab.exists("other.pem"));
}

#[test]
fn renaming_or_linking_neither_reveals_nor_replaces_a_protected_file() {
    let lab =
        Lab::with_policy("files.deny = ['config/secrets']\nfiles.readonly = ['db/migrations']");
    for name in ["config/secrets/key", "app/.env"] {
        lab.write(name, SECRET);
    }
    lab.host("mkdir -p db/migrations node_modules empty; touch db/migrations/1 mine other");
    let mut probe = lab.probe();
    for (from, to) in
        [(".env", "out"), ("mine", ".env"), ("config/secrets", "out"), ("db/migrations/1", "out")]
    {
        assert_eq!(
            call!(probe, SYS_rename, format!("s:{from}"), format!("s:{to}")),
            -EACCES,
            "{from}"
        );
    }
    for name in ["s:.env", "s:db/migrations/1"] {
        assert_eq!(call!(probe, SYS_link, name, "s:out"), -EACCES);
        assert_eq!(call!(probe, SYS_unlink, name), -EACCES);
        assert_eq!(
            call!(probe, SYS_renameat2, AT_FDCWD, "s:mine", AT_FDCWD, name, RENAME_EXCHANGE),
            -EACCES
        );
    }
    // A parent may move only where the same rules apply beneath it.
    let above = format!("s:{}", lab.home.display());
    for (from, to) in [
        ("s:config", "s:out"),
        ("s:db", "s:out"),
        ("s:app", "s:node_modules/app"),
        (&above, "s:/tmp/moved"),
    ] {
        assert_eq!(call!(probe, SYS_rename, from, to), -EXDEV, "{from}");
    }
    assert_eq!(
        call!(probe, SYS_renameat2, AT_FDCWD, "s:empty", AT_FDCWD, "s:config", RENAME_EXCHANGE),
        -EXDEV
    );

    assert_eq!(
        call!(probe, SYS_renameat2, AT_FDCWD, "s:mine", AT_FDCWD, "s:other", RENAME_EXCHANGE),
        0
    );
    assert_eq!(call!(probe, SYS_rename, "s:app", "s:moved"), 0);
    assert_eq!(probe.read("moved/.env"), Err(EACCES));
    probe.finish();
    lab.works("no mv config elsewhere; no cat moved/.env; no cat config/secrets/key; no cat elsewhere/secrets/key");
    assert_eq!(lab.read("config/secrets/key"), SECRET);
}

#[test]
fn a_symlink_cannot_stand_in_for_a_directory_with_protected_names() {
    let lab = Lab::new();
    lab.works(
        "mkdir mine; echo '{}' > mine/tasks.json
        no ln -s mine .vscode; ln -s mine link; no mv -T link .vscode; no ln -P link .vscode
        mkdir .vscode; echo '{}' > .vscode/extensions.json; ln -s mine node_modules",
    );
    assert!(!lab.exists(".vscode/tasks.json"));
}

#[test]
fn the_metadata_of_a_read_only_file_cannot_change() {
    let lab = Lab::with_policy("files.readonly = ['fixed']\nfiles.read = ['~/data']");
    for name in ["fixed", "../data/file", "free"] {
        lab.write(name, "content");
        rustix::fs::setxattr(lab.path(name), "user.old", b"1", rustix::fs::XattrFlags::empty())
            .unwrap();
    }
    let mut probe = lab.probe();
    for (name, allowed) in [("fixed", false), ("../data/file", false), ("free", true)] {
        let before = fs::metadata(lab.path(name)).unwrap();
        let (fd, path, user) = (probe.open(name, O_RDONLY), format!("s:{name}"), before.uid());
        let attempts = [
            format!("{SYS_chmod}\t{path}\t0777"),
            format!("{SYS_fchmod}\t{fd}\t0777"),
            format!("{SYS_fchmodat}\t{AT_FDCWD}\ts:/proc/self/fd/{fd}\t0777"),
            format!("{SYS_chown}\t{path}\t{user}\t-1"),
            format!("{SYS_lchown}\t{path}\t{user}\t-1"),
            format!("{SYS_fchown}\t{fd}\t{user}\t-1"),
            format!("{SYS_fchownat}\t{fd}\ts:\t{user}\t-1\t{AT_EMPTY_PATH}"),
            format!("{SYS_utime}\t{path}\tb:"),
            format!("{SYS_utimes}\t{path}\t0"),
            format!("{SYS_futimesat}\t{AT_FDCWD}\t{path}\tb:"),
            format!("{SYS_utimensat}\t{fd}\t0\tb:\t0"),
            format!("{SYS_setxattr}\t{path}\ts:user.a\ts:1\t1\t0"),
            format!("{SYS_lsetxattr}\t{path}\ts:user.b\ts:1\t1\t0"),
            format!("{SYS_fsetxattr}\t{fd}\ts:user.c\ts:1\t1\t0"),
            format!("{SYS_removexattr}\t{path}\ts:user.old"),
            format!("{SYS_fremovexattr}\t{fd}\ts:user.c"),
            format!("{SYS_truncate}\t{path}\t0"),
        ];
        for attempt in attempts {
            assert_eq!(call!(probe, attempt), if allowed { 0 } else { -EACCES }, "{attempt}");
        }
        assert_eq!(call!(probe, SYS_ioctl, fd, FS_IOC_SETFLAGS, "b:"), -ENOTTY);
        // fchmodat2, setxattrat and file_setattr, which are newer than the filter.
        for number in [452, 463, 469] {
            assert_eq!(call!(probe, number, AT_FDCWD, path, 0, 0), -ENOSYS);
        }
        let after = fs::metadata(lab.path(name)).unwrap();
        assert_eq!(
            (before.ctime(), before.ctime_nsec(), before.mode())
                != (after.ctime(), after.ctime_nsec(), after.mode()),
            allowed
        );
    }
}

#[test]
fn a_denied_files_name_shows_and_its_attributes_do_not() {
    let lab = Lab::new();
    lab.write("notes", "");
    for name in [".env", "notes"] {
        rustix::fs::setxattr(lab.path(name), "user.note", b"abc", rustix::fs::XattrFlags::empty())
            .unwrap();
    }
    let mut probe = lab.probe();
    assert_eq!(call!(probe, SYS_stat, "s:.env", "b:"), 0);
    assert_eq!(call!(probe, SYS_getxattr, "s:.env", "s:user.note", "b:", 100), -EACCES);
    assert_eq!(call!(probe, SYS_getxattr, "s:notes", "s:user.note", "b:", 100), 3);
    assert_eq!(probe.ask("buffer"), "abc");
}

#[test]
fn denials_hold_on_paths_of_any_length() {
    let lab = Lab::new();
    let name = "d".repeat(200);
    let descend = format!(
        "import os\nfor depth in range(30):\n os.makedirs('{name}', exist_ok=True); os.chdir('{name}')\n"
    );
    lab.write(
        "make.py",
        descend + " open('.env', 'w').write('x'); open('notes', 'w').write('public')",
    );
    lab.host("python3 make.py");
    let mut probe = lab.probe();
    for depth in 1..=30 {
        assert_eq!(call!(probe, SYS_chdir, format!("s:{name}")), 0);
        assert!(probe.read(".env").is_err(), "{depth}");
        assert!(depth > 19 || probe.read("notes") == Ok("public".into()), "{depth}");
    }
}

#[test]
fn globs_grant_and_deny_as_written() {
    let lab = Lab::with_policy(
        "files.read = ['~/data/*.csv']\nfiles.deny = ['**/*.pem', '!tests/**/*.pem', 'caf?', '{a,b}/[0-9]']",
    );
    for name in [
        "../data/a.csv",
        "../data/b.txt",
        "x/y.pem",
        "tests/x/y.pem",
        "café",
        "cafés",
        "a/1",
        "a/z",
        ".env.local",
        ".env.example",
    ] {
        lab.write(name, "");
    }
    lab.works(
        "cat ~/data/a.csv tests/x/y.pem cafés a/z .env.example
        for name in ~/data/b.txt x/y.pem café a/1 .env.local; do no cat $name; done; no touch ~/data/a.csv",
    );
}

#[test]
fn the_workspace_never_shows_an_extra_file() {
    let lab = Lab::new();
    lab.host("git init -q");
    let listing = lab.host("find . | sort");
    assert_eq!(lab.works("find . | sort"), listing);
    let mut probe = lab.probe();
    assert_eq!(lab.host("find . | sort"), listing);
    probe.child.kill().unwrap();
    probe.finish();
    assert_eq!(lab.host("find . | sort"), listing);
}

#[test]
fn packages_unpack_under_node_modules() {
    let lab = Lab::new();
    lab.host("mkdir -p pkg/.vscode; echo 1 > pkg/.env; echo 2 > pkg/.vscode/tasks.json; tar cf pkg.tar pkg; rm -r pkg");
    let script = "mkdir node_modules; tar -C node_modules -xf pkg.tar; cd node_modules
        python3 -c 'import os; os.rename(\"pkg\", \"renamed\")'; cat renamed/.env renamed/.vscode/tasks.json; cd ..; rm -r node_modules";
    assert_eq!(lab.works(script), "1\n2\n");
}

#[test]
fn files_move_and_link_into_new_directories() {
    let lab = Lab::new();
    let mut probe = lab.probe();
    assert!(probe.open("file", O_CREAT) >= 0);
    for directory in ["s:a", "s:a/b", "s:c"] {
        assert_eq!(call!(probe, SYS_mkdir, directory, 0o755), 0);
    }
    assert_eq!(call!(probe, SYS_rename, "s:file", "s:a/b/file"), 0);
    assert_eq!(call!(probe, SYS_link, "s:a/b/file", "s:c/link"), 0);
    assert_eq!(call!(probe, SYS_rename, "s:a/b", "s:c/b"), 0);
    let unnamed = probe.open("c", O_TMPFILE | O_WRONLY);
    for (name, expected) in [("s:c/.env", -EACCES), ("s:c/named", 0)] {
        assert_eq!(
            call!(
                probe,
                SYS_linkat,
                AT_FDCWD,
                format!("s:/proc/self/fd/{unnamed}"),
                AT_FDCWD,
                name,
                AT_SYMLINK_FOLLOW
            ),
            expected
        );
    }
    assert!(lab.exists("c/b/file") && lab.exists("c/link") && lab.exists("c/named"));
}

#[test]
fn a_launch_does_not_look_into_the_workspace() {
    let lab = Lab::new();
    lab.write("deep/er/file", "");
    let traced = lab.host(&format!(
        "strace -f -y -o ../trace -e trace=%file,getdents64 agent-run {} -- true; cat ../trace",
        lab.options().join(" ")
    ));
    assert!(traced.contains("project"), "{traced}");
    let looks = |line: &&str| {
        line.contains("deep") || (line.contains("getdents64") && line.contains("project>"))
    };
    assert_eq!(traced.lines().find(looks), None);
}

#[test]
fn a_hard_link_from_before_the_run_is_judged_by_its_own_name() {
    let lab = Lab::new();
    lab.host("ln .env alias");
    let mut probe = lab.probe();
    assert_eq!(probe.read(".env"), Err(EACCES));
    assert_eq!(probe.read("alias"), Ok(SECRET.trim().into()));
}

#[test]
fn the_target_of_a_symlinked_protected_name_is_protected() {
    let lab = Lab::new();
    lab.host(
        "mkdir config .vscode; mv .env config/live; ln -s config/live .env; echo '{}' > shared.json
        ln -s ../shared.json .vscode/settings.json; ln -s missing .mcp.json",
    );
    lab.works("no cat .env; no cat config/live; cat .vscode/settings.json; no touch shared.json; no touch missing; touch config/other");
}

#[test]
fn built_in_names_do_not_match_above_the_workspace() {
    let lab = Lab::new();
    for place in ["../.codex/worktrees/1", "../node_modules/package"] {
        lab.write(&format!("{place}/.env"), SECRET);
        lab.cli(&[
            "--workspace",
            place,
            "--",
            "sh",
            "-c",
            "touch file && ! cat .env && ! mkdir .codex",
        ])
        .ok();
    }
}

#[test]
fn a_file_that_has_lost_its_first_name_is_still_the_agents() {
    Lab::new().python("import os\nfd = os.open('a', os.O_CREAT | os.O_WRONLY)\nos.link('a', 'b'); os.unlink('a'); os.fchmod(fd, 0o600)");
}

#[test]
fn the_host_sees_no_open_of_a_denied_file() {
    use rustix::fs::inotify::{CreateFlags, WatchFlags, add_watch, init};
    let lab = Lab::new();
    let [denied, allowed] = ["a/.env", "a/other"].map(|name| {
        lab.write(name, "");
        let watch = init(CreateFlags::NONBLOCK).unwrap();
        add_watch(&watch, lab.path(name), WatchFlags::OPEN).map(|_| watch).unwrap()
    });
    lab.works("ln -s a/.env link; no cat a/.env; no cat ./a/../a/.env; no cat link; no cat $PWD/a/.env; cat a/other");
    let was_opened = |watch| rustix::io::read(watch, &mut [0; 256]).is_ok();
    assert!(was_opened(&allowed) && !was_opened(&denied));
}
