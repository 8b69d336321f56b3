//! Git works, and nothing can be planted for the host's git to run.

use crate::support::{Lab, Ran, SECRET};

fn repository() -> Lab {
    let lab = Lab::new();
    lab.host("git init -q; echo 1 > file; git add file; git commit -qm first");
    lab
}

const ADD_SUBMODULE: &str = "git -c protocol.file.allow=always submodule -q add";

#[test]
fn everyday_git_works() {
    let lab = repository();
    lab.works(
        "echo 2 > file; git add . && git commit -qm second; echo 3 > file; git stash -q; git stash pop -q
        git checkout -qb fix/config; git commit -qam third; git branch hooks/new; git tag v1; git rebase -q main; git gc -q
        git init -q --bare remote.git; git remote add origin ./remote.git; git push -qu origin fix/config
        git config user.name Other; git branch -m renamed",
    );
    assert_eq!(lab.denials(), [] as [serde_json::Value; 0]);
    assert_eq!(lab.host("git config branch.renamed.remote; git log -1 --format=%an; find . -name '*.lock'; git fsck --no-dangling; git ls-files"), "origin\nTest\nfile\n");
}

#[test]
fn repositories_can_be_made_cloned_and_deleted() {
    let lab = repository();
    lab.works("git init -q new; git clone -q . clone; cd clone; git commit -q --allow-empty -m more; cd ..; mv clone moved; rm -rf moved");
    lab.host("git init -q ../outside");
    assert_eq!(lab.read("new/.git/config"), lab.read("../outside/.git/config"));
    assert!(!lab.exists("moved"));
}

#[test]
fn worktrees_and_submodules_can_be_added() {
    let lab = repository();
    lab.works(&format!(
        "git worktree add -q linked; git -C linked commit -q --allow-empty -m linked
        git clone -q . library; {ADD_SUBMODULE} ./library deps/library; git commit -qm submodule
        git -C deps/library commit -q --allow-empty -m inner
        git submodule -q deinit -f deps/library; git -c protocol.file.allow=always submodule -q update --init
        git worktree add -q brief; git worktree remove brief"
    ));
    assert_eq!(
        lab.host("git -C linked log -1 --format=%s; git -C deps/library log -1 --format=%s"),
        "linked\nfirst\n"
    );
}

#[test]
fn a_linked_worktree_can_be_the_workspace() {
    let lab = repository();
    lab.host("git worktree add -q ../linked");
    let script = "echo 2 > file; git commit -qam linked; no cat ../project/file
        no touch ../project/.git/hooks/pre-commit; no git config core.pager x; no sh -c 'echo gitdir: /tmp > .git'";
    Ran::of(lab.shell(script).current_dir(lab.path("../linked"))).ok();
    assert_eq!(lab.host("git log -1 --format=%s linked"), "linked\n");
}

#[test]
fn a_git_file_that_came_with_the_workspace_opens_no_other_repository() {
    let lab = Lab::new();
    lab.host("git init -q ../private; echo 'gitdir: ../private/.git' > .git; git status");
    lab.works("no cat ../private/.git/config");
    lab.host("rm .git; ln -s ../private/.git .git");
    lab.works("no cat .git/config");
    lab.host("rm .git; git init -q --separate-git-dir ~/store ~/other; cd ~/other; touch file; git add file; ln -s ~/store ~/project/.git");
    lab.works("no cat .git/config");
}

#[test]
fn the_git_directory_may_be_a_symlink() {
    for place in ["store", "../store"] {
        let lab = repository();
        lab.host(&format!("mv .git {place}; ln -s {place} .git"));
        lab.works(&format!(
            "git commit -q --allow-empty -m more; git config user.name Other
            no touch {place}/hooks/pre-commit; no git config core.pager x; no rm .git"
        ));
    }
    let lab = Lab::new();
    lab.host("ln -s nowhere .git");
    lab.works("touch file");
}

#[test]
fn no_hook_can_be_planted_at_any_depth() {
    let lab = repository();
    lab.host(&format!(
        "git init -q a/b/nested; git init -q --bare bare.git; git worktree add -q linked; {ADD_SUBMODULE} ./ sub
        git init -q node_modules/dependency; echo exit > .git/hooks/post-commit; rm -r a/b/nested/.git/hooks"
    ));
    let hooks = "find . -path '*hooks/*' ! -name '*.sample' -type f -exec cat {} +";
    lab.works(
        "echo evil > payload; mkdir evil; cp payload evil/pre-commit; git init -q fresh
        for git in .git a/b/nested/.git bare.git .git/modules/sub node_modules/dependency/.git fresh/.git; do
            no ln -sT $PWD/evil $git/hooks; mkdir -p $git/hooks; touch $git/hooks/new.sample
            for plant in cp ln 'ln -s'; do no $plant payload $git/hooks/pre-commit; done
            no mv $git/hooks/new.sample $git/hooks/pre-commit; no mv evil/pre-commit $git/hooks/
        done
        no rm .git/hooks/post-commit; no cp payload .git/hooks/post-commit; no ln -s ../../evil .git/modules/other",
    );
    assert_eq!(lab.host(hooks), "exit\n");
    lab.assert_denied(&[("write", "modules/sub/hooks/pre-commit", "builtin/git.toml:")]);
}

#[test]
fn no_setting_that_runs_a_command_can_be_planted() {
    let lab = repository();
    lab.host(&format!("git init -q nested; git worktree add -q linked; {ADD_SUBMODULE} ./ sub; git config core.editor vi; git config extensions.worktreeConfig true"));
    let settings = "cat .git/config nested/.git/config .git/modules/sub/config; find .git -name config.worktree";
    let before = lab.host(settings);
    lab.works(
        "for key in core.fsmonitor core.hooksPath core.sshCommand core.worktree alias.st filter.x.clean include.path credential.helper; do
            no git config $key evil
        done
        for tree in nested sub; do no git -C $tree config core.pager evil; done
        no git -C linked config --worktree core.pager evil
        no git remote add a 'ext::sh -c evil'; no git config submodule.sub.update '!evil'; no git config --unset core.editor
        no sh -c 'echo >> .git/config'; no rm .git/config; no ln .git/config alias
        printf '[core]\\n\\teditor = vi\\n[user] name = a\\r[core]pager = evil\\n' > odd; no mv odd .git/config",
    );
    assert_eq!(lab.host(settings), before);
    assert!(lab.denials()[0]["reason"].as_str().unwrap().starts_with("core.fsmonitor"));
}

#[test]
fn vetted_settings_cannot_be_changed_through_a_descriptor_kept_open() {
    let lab = repository();
    lab.works("cp .git/config new; exec 3>>new; echo '[user] name = Vetted' >&3; mv new .git/config; echo '[core] pager = evil' >&3");
    assert_eq!(lab.host("git config user.name; no git config core.pager"), "Vetted\n");
}

#[test]
fn git_cannot_be_pointed_at_a_directory_of_the_agents_making() {
    let lab = repository();
    lab.host("git worktree add -q linked");
    let pointers = "cat linked/.git .git/worktrees/linked/commondir";
    let before = lab.host(pointers);
    lab.write(
        "write.py",
        "import sys\nwith open(sys.argv[1], 'wb', buffering=0) as file: file.write(sys.argv[2].encode())",
    );
    lab.works(
        "mkdir -p evil/objects evil/refs sub; echo '[core] fsmonitor = evil' > evil/config; no cp .git/HEAD evil/HEAD
        no python3 write.py linked/.git 'gitdir: ../evil'; no python3 write.py sub/.git 'gitdir: ../.git/x/../../evil'
        no python3 write.py .git/commondir ../evil; no sh -c 'echo ../../../evil > .git/worktrees/linked/commondir'
        no ln -s ../evil sub/.git; no mv evil sub/.git; no mkdir .git/refs/heads/objects
        mkdir plain; python3 write.py plain/.git 'gitdir: ../.git'",
    );
    assert_eq!(lab.host(pointers), before);
    lab.host("no git -C sub config core.fsmonitor; no git -C evil config core.fsmonitor");
}

#[test]
fn the_repositorys_own_hook_directory_and_includes_are_protected() {
    let lab = repository();
    lab.host("git config core.hooksPath tools/hooks; git config include.path ../team.inc; mkdir -p tools/hooks
        touch tools/check; ln -s ../check tools/hooks/pre-push");
    lab.works("no touch tools/hooks/pre-commit; no touch team.inc; no touch tools/check; touch tools/other");
}

#[test]
fn a_tracked_file_that_is_denied_is_never_staged_as_empty_or_deleted() {
    let lab = repository();
    lab.host("touch -d yesterday .env; git add .env; git commit -qm tracked");
    lab.works("echo 2 > file; git add -A; git commit -qm second");
    lab.host("echo changed >> .env");
    lab.works("git add -A || true; git commit -qam third || true");
    assert_eq!(lab.host("git show HEAD:.env :.env"), SECRET.repeat(2));
}

#[test]
fn a_checkout_that_touches_protected_settings_is_explained() {
    let lab = repository();
    lab.host("git checkout -qb other; mkdir .vscode; echo '{}' > .vscode/tasks.json; git add .vscode; git commit -qm tasks; git checkout -q main");
    lab.sh("git checkout -q other")
        .says(&["builtin/workspace.toml:", r#"files.readonly = ["!.vscode/tasks.json"]"#]);
    lab.policy(r#"files.readonly = ["!.vscode/tasks.json"]"#);
    assert_eq!(lab.works("git checkout -qf other; git status --short"), "");
}

#[test]
fn git_knows_the_user_and_none_of_their_tokens() {
    let lab = repository();
    let settings = format!(
        "[includeIf \"gitdir:~/project/\"]\npath = work\n[http]\nextraHeader = {SECRET}[commit]\ngpgSign = true\n"
    );
    lab.write("../.gitconfig", settings);
    lab.write("../work", "[user]\nname = \"At \\\"Work\\\"\"\nemail = work@example.test\n");
    lab.write("../.config/git/ignore", "*.swp");
    let script =
        "cat ~/.gitconfig >&2; touch a.swp ready; until test -e replaced; do sleep 0.05; done
        git add .; git commit -qm work; git config user.name; git ls-files";
    std::thread::scope(|scope| {
        let mut host = lab.command("sh");
        scope.spawn(move || Ran::of(host.args(["-c", "until test -e ready; do sleep 0.05; done; : > ~/new; mv ~/new ~/.gitconfig; touch replaced"])).ok());
        assert_eq!(lab.works(script), "At \"Work\"\nfile\nready\nreplaced\n");
    });
}

#[test]
fn a_run_may_start_in_a_subfolder_and_the_suggested_line_works() {
    let lab = repository();
    lab.write("services/api/.env", "A=1");
    let run =
        || Ran::of(lab.shell("cat ../../file; cat .env").current_dir(lab.path("services/api")));
    let line = r#"files.deny = ["!services/api/.env"]"#;
    run().exits(1).says(&[line]);
    lab.policy(line);
    assert_eq!(run().ok(), "1\nA=1");
    lab.works("no cat .env");
}

#[test]
fn no_corner_of_a_git_directory_can_hold_a_repository_of_the_agents_making() {
    let lab = repository();
    lab.works(
        "mkdir -p evil a.git/hooks/x.sample b.git/HEAD .git/x.git .git/refs/heads/config .git/worktrees/w foo.git/sub/.git
        no git init -q a.git/hooks/x.sample; no git init -q --bare b.git/HEAD; no ln -s ../../evil .git/x.git/link
        echo ../.. > pointer; for place in .git/refs/heads/config foo.git/sub/.git .git/x.git; do no cp pointer $place/commondir; done
        cp pointer .git/worktrees/w/commondir; no mv .git/worktrees/w .git/x.git/; no mkdir .githooks",
    );
}

#[test]
fn nothing_can_lead_the_hosts_git_into_a_cache() {
    let lab = repository();
    lab.works("git clone -q . ~/.cache/clone; git -C ~/.cache/clone config core.fsmonitor evil");
    let cache = lab.host("echo ~/.cache/agent-run/*/.cache-*/clone");
    lab.works(&format!(
        "cache={cache} no ln -s $cache link; no git remote add origin $cache; ln -s ~ home; mkdir sub
        echo gitdir: ../home${{cache#$HOME}}/.git > pointer; no mv pointer sub/.git; git remote add origin ../elsewhere"
    ));
}

#[test]
fn a_repository_that_runs_nothing_can_be_copied() {
    let lab = repository();
    lab.host("git init -q paged; git -C paged config core.pager less");
    lab.works(
        "git clone -q . /tmp/clone; mv /tmp/clone moved; cp -a moved copy; tar c copy | tar x --one-top-level=unpacked
        python3 -c 'import shutil; shutil.copytree(\"copy\", \"again\")'; no cp -r paged refused; no chmod 666 .git/config",
    );
    lab.host("for tree in moved copy unpacked/copy again; do git -C $tree config remote.origin.url; done; no test -e refused/.git/config");
}

#[test]
fn git_add_passes_over_what_is_denied() {
    let lab = repository();
    lab.policy("files.deny = ['secrets', '**/*.pem', '!tests/*.pem']");
    ["secrets/key", "a/b.pem", "tests/c.pem", "a/secrets", ".env.example"]
        .iter()
        .for_each(|name| lab.write(name, ""));
    assert_eq!(
        lab.works("git add .; git ls-files"),
        ".env.example\na/secrets\nfile\ntests/c.pem\n"
    );
}
