//! HOME, temporary directories, caches, and grants of single files.

use crate::support::{Lab, SECRET, eventually};

#[test]
fn a_private_directory_in_the_workspace_must_exist_since_none_is_made_there() {
    let lab = Lab::with_policy("files.private = ['out']");
    lab.cli(&["--", "true"]).exits(125).says(&["out is not a directory", "make it first"]);
    lab.host("mkdir out");
    lab.works("touch out/a");
    lab.host("test ! -e out/a");
}

#[test]
fn home_and_tmp_are_private_scratch() {
    let lab = Lab::new();
    lab.write("../notes", SECRET);
    let left = lab.root.path().join("left-behind");
    lab.works(&format!(
        "no cat ~/.ssh/id_ed25519; no cat ~/notes; echo mine > ~/notes; mkdir -p ~/.config/tool; touch {} /dev/shm/x /var/tmp/x
        d=$(mktemp -d); touch $d/.env; bash -c 'cat /dev/stdin <<< here' | grep -q here",
        left.display()
    ));
    lab.assert_denied(&[
        ("read", ".ssh/id_ed25519", "builtin/credentials.toml:"),
        ("read", "home/notes", "builtin/default.toml:"),
    ]);
    assert_eq!(lab.read("../notes"), SECRET);
    assert!(!left.exists() && !lab.exists("../.config"));
    lab.works("no test -e ~/notes");
}

#[test]
fn a_custom_tmpdir_works() {
    let lab = Lab::new();
    lab.set_env("TMPDIR", "/var/scratch/nowhere");
    assert!(lab.works("mktemp -d").starts_with("/var/scratch/nowhere/"));
    lab.write("tmp/kept", "");
    lab.set_env("TMPDIR", lab.path("tmp"));
    lab.works("mktemp; test -e tmp/kept");
}

#[test]
fn home_may_be_a_symlink_or_dangle() {
    let lab = Lab::with_policy("files.read = ['~/data']");
    lab.write("../data/file", "data");
    lab.host("ln -s home ../../link; mv ../.gitconfig ../real; ln -s real ../.gitconfig; ln -s nowhere ../.pyenv");
    lab.set_env("HOME", lab.root.path().join("link"));
    assert_eq!(
        lab.works("no cat ~/.ssh/id_ed25519; touch ~/new; git config user.name; cat ~/data/file"),
        "Test\ndata"
    );
    lab.host("rm ../real");
    lab.works("no git config user.name");
}

#[test]
fn credentials_stay_hidden_when_all_of_home_is_granted() {
    let lab = Lab::with_policy("files.write = ['~']");
    lab.write("../notes", "public");
    lab.works("cat ~/notes; touch ~/new; no cat ~/.ssh/id_ed25519; no touch ~/.ssh/authorized_keys; no mv ~/.ssh ~/out");
    assert!(lab.exists("../new"));
}

#[test]
fn the_whole_root_can_be_granted() {
    let lab = Lab::with_policy("files.read = ['/']");
    lab.write("../notes", "public");
    lab.works("cat ~/notes; ls /sys/class; touch here /tmp/x; no touch ~/new; no cat .env; no cat ~/.ssh/id_ed25519; test $$ -lt 10");
}

#[test]
fn caches_are_kept_per_workspace_and_apart_from_the_hosts() {
    let lab = Lab::new();
    lab.write("../.cache/pip/wheel", "the host's");
    lab.works("no test -e ~/.cache/pip; mkdir ~/.cache/pip; echo poison > ~/.cache/pip/wheel; echo 1 > ~/.npm/x");
    assert_eq!(lab.works("cat ~/.cache/pip/wheel ~/.npm/x"), "poison\n1\n");
    assert_eq!(lab.read("../.cache/pip/wheel"), "the host's");
    lab.write("../other/file", "");
    lab.cli(&["--workspace", "../other", "--", "sh", "-c", "test -e file && ! test -e ~/.npm/x"])
        .ok();
}

#[test]
fn settings_saved_by_renaming_survive_a_restart() {
    for grants in ["'~/.agent.json'", "'~/.agent.json*'", "'~/.agent.json', '~/.agent.json.lock'"] {
        let lab = Lab::with_policy(&format!("files.write = [{grants}]"));
        let save = "mkdir ~/.agent.json.lock; no mkdir ~/.agent.json.lock
            { cat ~/.agent.json 2>/dev/null || true; echo more; } > ~/.agent.json.tmp
            python3 -c 'import os; os.rename(os.path.expanduser(\"~/.agent.json.tmp\"), os.path.expanduser(\"~/.agent.json\"))'
            rmdir ~/.agent.json.lock; touch ~/unrelated; no cat ~/.ssh/id_ed25519";
        assert_eq!(
            lab.works(&format!("{save}; {save}; cat ~/.agent.json")),
            "more\nmore\n",
            "{grants}"
        );
        assert_eq!(
            lab.works(&format!("{save}; echo last >> ~/.agent.json; cat ~/.agent.json")),
            "more\nmore\nmore\nlast\n"
        );
        assert_eq!(lab.read("../.agent.json"), "more\nmore\nmore\nlast\n");
        assert_eq!(lab.host("ls -A ~"), ".agent.json\n.cache\n.gitconfig\n.local\n.ssh\nproject\n");
    }
}

#[test]
fn a_granted_directory_that_does_not_exist_yet_is_made_on_the_host() {
    let lab = Lab::with_policy("files.write = ['~/.config/tool', '~/notes']");
    lab.works(
        "no test -e ~/.config/tool; mkdir -p ~/.config/tool/sub; echo 1 > ~/.config/tool/sub/file",
    );
    assert_eq!(lab.read("../.config/tool/sub/file"), "1\n");
    assert!(!lab.exists("../notes"));
}

#[test]
fn a_granted_file_follows_the_hosts_changes() {
    let lab = Lab::with_policy("files.read = ['~/settings', '~/later']");
    lab.write("../settings", "old");
    let mut probe = lab.probe();
    assert_eq!(probe.read("../settings"), Ok("old".into()));
    lab.host("cd ~; echo new > saved; mv saved settings; echo made > later; touch ungranted");
    eventually("the new files show", || {
        probe.read("../settings") == Ok("new".into()) && probe.read("../later") == Ok("made".into())
    });
    assert_eq!(probe.open("../settings", libc::O_WRONLY), -libc::EACCES);
    assert_eq!(probe.read("../ungranted"), Err(libc::ENOENT));
    lab.host("rm ~/settings");
    eventually("the file is gone", || probe.read("../settings") == Err(libc::ENOENT));
}

#[test]
fn a_symlink_planted_in_one_run_does_not_widen_the_next() {
    let lab = Lab::with_policy("files.write = ['build']\nfiles.deny = ['!samples/.env']");
    lab.write("../notes/file", SECRET);
    lab.works("ln -s ../notes build; ln -s . samples");
    lab.sh("cat build/file").exits(125).says(&["policy.toml:2", "symlink", "project/build"]);
    lab.host("rm build; mkdir out; ln -s out build");
    lab.works("touch build/file; no cat .env; no cat samples/.env");
}

#[test]
fn a_handle_into_a_granted_directory_that_is_renamed_escapes_no_rule() {
    let lab = Lab::with_policy("files.write = ['~/work*']");
    lab.write("../work1/tmp/app/.env", SECRET);
    lab.write("../work1/tmp/app/notes", "public");
    let mut probe = lab.probe();
    let handle = probe.open("../work1/tmp/app", libc::O_DIRECTORY);
    assert_eq!(crate::call!(probe, libc::SYS_rename, "s:../work1", "s:../work2"), 0);
    assert_eq!(crate::call!(probe, libc::SYS_openat, handle, "s:.env", 0), -libc::EACCES);
    assert_eq!(probe.read("../work2/tmp/app/notes"), Ok("public".into()));
}
