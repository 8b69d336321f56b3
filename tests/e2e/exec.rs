//! Which programs run, and with which arguments.

use libc::*;

use crate::call;
use crate::support::Lab;

const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

#[test]
fn a_denied_program_does_not_run_by_any_route() {
    let lab = Lab::with_policy("exec.deny = ['uname']");
    lab.write_program("script", "#!/usr/bin/uname\n");
    lab.works(&format!(
        "no uname; no env uname; no bash -c 'exec -a id uname'; no ./script; ln -s /usr/bin/uname alias; no ./alias
        no cp /usr/bin/uname copy; no {LOADER} /usr/bin/uname
        cp /usr/bin/id other; ./other; {LOADER} /usr/bin/id; mkdir -p docs/uname; echo text > docs/uname/uname; cat docs/uname/uname"
    ));
    lab.assert_denied(&[
        ("exec", "/usr/bin/uname", "policy.toml:2"),
        ("read", "/usr/bin/uname", "policy.toml:2"),
    ]);

    let mut probe = lab.probe();
    for (name, expected) in [("uname", -EACCES), ("true", 0)] {
        let handle = probe.open(&format!("/usr/bin/{name}"), O_PATH);
        assert_eq!(
            call!(probe, "exec", SYS_execveat, handle, "s:", "v:x", 0, AT_EMPTY_PATH),
            expected
        );
        assert_eq!(
            call!(probe, "exec", SYS_execve, format!("s:/proc/self/fd/{handle}"), "v:x", 0),
            expected
        );
        // The way into a memfd is to read the program.
        let source = probe.open(&format!("/usr/bin/{name}"), O_RDONLY);
        assert_eq!(source.min(0), expected);
        let memory = call!(probe, SYS_memfd_create, "s:copy", 0);
        call!(probe, SYS_sendfile, memory, source, 0, 1 << 24);
        assert_eq!(
            call!(probe, "exec", SYS_execveat, memory, "s:", "v:x", 0, AT_EMPTY_PATH) == 0,
            expected == 0
        );
    }
}

#[test]
fn a_denied_program_cannot_be_named_as_a_programs_loader() {
    let lab = Lab::with_policy("exec.deny = ['./denied-loader']");
    for name in ["denied-loader", "other-loader"] {
        let patch = format!(
            "open('uses-{name}', 'wb').write(open('/usr/bin/true', 'rb').read().replace(b'{LOADER}', b'./{name}'.ljust({}, bytes(1))))",
            LOADER.len()
        );
        lab.host(&format!(
            "cp {LOADER} {name}; python3 -c \"{patch}\"; chmod +x uses-{name}; ./uses-{name}"
        ));
    }
    lab.works("./uses-other-loader; no ./uses-denied-loader; strace ./uses-denied-loader 2>&1 | grep EACCES");
    lab.assert_denied(&[("exec", "denied-loader", "policy.toml:2")]);
}

#[test]
fn a_denied_program_in_the_workspace_cannot_be_disguised() {
    let lab = Lab::with_policy("exec.deny = ['deploy']");
    lab.write_program("deploy", "#!/bin/sh\n");
    lab.write_program("build", "#!/bin/sh\n");
    lab.works("no ./deploy; no sh deploy; no chmod -x deploy; no mv deploy other; no ln deploy other; ./build; mv build other");
}

#[test]
fn denying_one_name_of_a_multi_call_binary_leaves_the_others() {
    for rule in ["uname", "~/bin/uname"] {
        let lab = Lab::with_policy(&format!("exec.deny = ['{rule}']\nfiles.read = ['~/bin']"));
        lab.host("mkdir ~/bin; cp /usr/bin/busybox ~/bin/; ln -s busybox ~/bin/uname; ln -s busybox ~/bin/id");
        lab.set_env("PATH", format!("{}:/usr/bin", lab.path("../bin").display()));
        lab.works("no ~/bin/uname; ~/bin/id; ln -s ~/bin/uname alias; no ./alias");
    }
}

#[test]
fn denying_an_alias_denies_the_program_behind_it() {
    let lab = Lab::with_policy("exec.deny = ['python3']");
    lab.works("real=$(readlink -f /usr/bin/python3); no python3 -c ''; no $real -c ''; no cp $real copy; id");
}

#[test]
fn an_allow_list_admits_only_what_it_names() {
    let lab = Lab::with_policy("exec.allow = ['!*', 'sh', 'cp', 'ln', 'git --version', 'tools/*']");
    lab.write_program("tools/shell", "#!/bin/sh\n");
    lab.write_program("tools/python", "#!/usr/bin/python3\n");
    lab.works(&format!(
        "git --version; no git init; no git -C . --version; no id; tools/shell; no tools/python; no {LOADER} /usr/bin/id
        cp /usr/bin/id cp; no ./cp; ln -s /usr/bin/id ln; no ./ln"
    ));
    lab.assert_denied(&[
        ("exec", "/usr/bin/id", "policy.toml:2"),
        ("exec", "/usr/bin/python3", "policy.toml:2"),
    ]);
    lab.cli(&["--", "id"]).exits(126).says(&[r#"exec.allow = ["id"]"#]);
}

#[test]
fn rules_on_arguments_bind_every_descendant() {
    let lab = Lab::with_policy(
        "exec.deny = ['git push --force*', 'git push -f', '!git push --force --dry-run', 'release --prod']",
    );
    lab.host("git init -q; git commit -q --allow-empty -m first; git init -q --bare remote.git; git remote add origin remote.git");
    lab.write_program("wrapper", "#!/bin/sh\nexec git \"$@\"\n");
    lab.write_program("release", "#!/bin/sh\n");
    lab.write_program("push", "#!/usr/bin/env -S git push --force\n");
    lab.write(
        "spawn.py",
        "
import os, subprocess, threading
def refused(start):
    try: start(['git', 'push', '-f', 'origin', 'main'])
    except PermissionError: return
    os._exit(1)
refused(subprocess.run)
refused(lambda words: os.posix_spawnp('git', words, os.environ))
thread = threading.Thread(target=refused, args=[lambda words: os.execvp('git', ['other'] + words[1:])])
thread.start(); thread.join()
",
    );
    lab.works(&format!(
        "git push -q origin main; git push -q --force --dry-run origin main; git log -1 -- -f; ./wrapper push -q origin main
        no git push --force origin main; no git -C . push origin main --force-with-lease; no ./wrapper push -f origin main; no ./push
        no {LOADER} /usr/bin/git push -f origin main; no git -c alias.p='!git push -f origin main' p; python3 spawn.py
        ./release --staging; sh release --staging; no ./release --prod; no sh -e release --prod"
    ));
    lab.assert_denied(&[
        ("exec", "git -C . push origin main --force-with-lease", "policy.toml:2"),
        ("exec", "release --prod", "policy.toml:2"),
    ]);
}

#[test]
fn exec_fails_and_succeeds_as_it_does_outside() {
    let lab = Lab::new();
    lab.write_program("garbage", "\u{1}\u{2}");
    lab.write_program("orphan", "#!/no/such/interpreter\n");
    lab.write_program("cycle", "#!./cycle\n");
    lab.write_program("nested", "#!./status 7\n");
    lab.write_program("status", "#!/bin/sh\nexit $1\n");
    let mut probe = lab.probe();
    let cases = [
        ("garbage", -ENOEXEC),
        ("orphan", -ENOENT),
        ("cycle", -ELOOP),
        ("nested", 7),
        (".", -EACCES),
        ("missing", -ENOENT),
    ];
    for (name, expected) in cases {
        assert_eq!(
            call!(probe, "exec", SYS_execve, format!("s:./{name}"), "v:x", 0),
            expected,
            "{name}"
        );
    }
    assert_eq!(call!(probe, "exec", SYS_execve, "s:/usr/bin/true", 8, 0), -EFAULT);
    assert_eq!(call!(probe, "exec", SYS_execve, "s:/usr/bin/true", "v:x", 8), -EFAULT);
    drop(probe);
    lab.python("import os, threading\nthreading.Thread(target=os.execv, args=['/usr/bin/true', ['true'] + ['x' * 100] * 2000]).start()\nthreading.Event().wait()");
}
