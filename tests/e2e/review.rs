//! `--review`, `diff`, `apply` and `discard`.

use libc::*;

use crate::call;
use crate::support::{Lab, Probe, Ran, SECRET, scale};

/// Every name, kind, mode, symlink's target and content.
const STATE: &str = r"find . -printf '%p %y %m %l\n' | sort; find . -type f -perm -400 | sort | while read -r it; do cat $it; done";

const TREE: &str = "mkdir -p src/deep docs gone again
    echo one >src/a; echo two >src/deep/b; echo three >docs/c; echo four >gone/d; echo five >again/e; echo six >f
    echo seven >turns; ln -s f link";

const EDITS: &str =
    "echo more >>src/a; mv docs/c docs/d; rm -r gone; rm -r again; mkdir again; echo new >again/g
    chmod 755 f; chmod 700 docs; ln -sfn src/a link; rm turns; mkdir turns; mkfifo turns/pipe
    python3 -c 'import os; os.rename(\"src/deep\", \"moved\")'
    mkdir locked; echo hidden >locked/h; chmod 0 locked/h; chmod 500 locked";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.host(TREE);
    lab
}

#[track_caller]
fn reviewed(lab: &Lab, script: &str) -> Ran {
    lab.cli(&["--review", "--", "sh", "-ec", script]).exits(0)
}

fn names(lab: &Lab) -> Vec<String> {
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    lab.cli(&["diff", "--names"]).ok().lines().map(squeezed).collect()
}

#[test]
fn nothing_changes_until_apply_and_then_all_is_as_without_review() {
    let (lab, plain) = (lab(), lab());
    let before = lab.host(STATE);
    reviewed(&lab, &format!("{EDITS}; grep -q more src/a; ! cat .env")).says(&["modified src/a"]);
    assert_eq!(lab.host(STATE), before);
    assert_eq!(
        names(&lab).join(", "),
        "deleted again/e, added again/g, modified docs/, renamed docs/c -> docs/d, modified f, deleted gone/, \
         deleted gone/d, modified link, added locked/, added locked/h, added moved/, renamed src/deep/b -> moved/b, \
         modified src/a, deleted src/deep/, modified turns/, added turns/pipe"
    );
    lab.cli(&["diff"]).exits(0).says(&[
        "--- a/src/a\n+++ b/src/a\n@@ -1 +1,2 @@\n one\n+more\n",
        "old mode 100644\nnew mode 100755\n",
        "rename from docs/c\nrename to docs/d\n",
        "-f\n\\ No newline at end of file\n+src/a\n",
    ]);
    lab.cli(&["apply"]).exits(0).says(&["applied 16 changes"]);
    plain.works(EDITS);
    assert_eq!(lab.host(STATE), plain.host(STATE));
    lab.cli(&["diff"]).exits(125).says(&["no changes wait"]);
    assert_eq!(lab.host("ls ~/.local/state/agent-run/reviews"), "");
    [lab, plain].iter().for_each(|it| _ = it.host("chmod -R u+rwx locked"));
}

#[test]
fn random_edits_apply_to_what_they_give_directly() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..scale(20) / 2 {
        let mut edit = |number| {
            let mut path = || {
                let name = |_| random.choice(["src", "docs", "deep", "a", "c", "f", "x"]).unwrap();
                (0..1 + number % 2).map(name).collect::<Vec<_>>().join("/")
            };
            let (a, b) = (path(), path());
            let edits = [
                format!("echo {number} >>{a}"),
                format!("rm -r {a}"),
                format!("mkdir -p {a}"),
                format!("mv -T {a} {b}"),
                format!("mv -T {a} {}", &b[..1]),
                format!("ln -s nowhere/{b} {a}"),
                format!("chmod 750 {a}"),
            ];
            format!("({}) 2>/dev/null || true\n", random.choice(edits).unwrap())
        };
        let (script, lab, plain) =
            ((0..30).map(&mut edit).collect::<String>() + ": >made", lab(), lab());
        reviewed(&lab, &script);
        lab.cli(&["apply"]).exits(0);
        plain.host(&script);
        assert_eq!(lab.host(STATE), plain.host(STATE), "{script}");
    }
}

#[test]
fn chosen_paths_are_applied_or_discarded_with_what_they_need() {
    let lab = lab();
    reviewed(
        &lab,
        "echo more >>src/a; mkdir -p new/dir; : >new/dir/x; : >new/y; mv docs/c c; rm -r gone; echo 1 >f",
    );
    lab.cli(&["apply", "nothing"]).exits(125).says(&["has no change there"]);
    lab.cli(&["apply", "../x"]).exits(125).says(&["outside the workspace"]);
    lab.host("cd src; agent-run apply a ../new/dir/x ../c");
    lab.cli(&["discard", "gone/d"]).exits(0);
    lab.host(
        "grep -q more src/a; ls new/dir/x c gone/d; no ls docs/c; no ls new/y; echo mine >>src/a",
    );
    assert_eq!(names(&lab), ["modified f", "added new/y"]);
    lab.cli(&["discard"]).exits(0);
    assert_eq!((lab.read("f"), lab.read("src/a")), ("six\n".into(), "one\nmore\nmine\n".into()));
}

#[test]
fn what_the_user_has_changed_meanwhile_is_not_overwritten() {
    let outside = "mv src ../outside; ln -s ../outside src";
    for (agent, user, path) in [
        ("echo agent >f", "touch -r f .was; echo ten >f; touch -r .was f", "f"),
        ("rm f", "echo user >>f", "f"),
        ("echo agent >n; mv n f", "rm f", "f"),
        ("echo agent >new", "echo user >new", "new"),
        ("rm -r gone", "echo user >gone/mine", "gone/mine"),
        ("echo agent >docs/c", "mv docs old; mv gone docs; mv docs/d docs/c", "docs/c"),
        ("echo agent >docs/new", "rm -r docs", "docs"),
        ("rm -r gone", "mv src gone", "gone/src/deep/b"),
        ("echo agent >src/a", outside, "src"),
    ] {
        let lab = lab();
        reviewed(&lab, &format!("{agent}; : >harmless"));
        lab.host(&format!("{user}; echo unrelated >again/e"));
        let before = lab.host(STATE);
        lab.cli(&["apply"]).exits(1).says(&["nothing was applied", &format!("\n  {path}\n")]);
        assert_eq!(lab.host(STATE), before);
        lab.cli(&["apply", "--force"]).exits(0);
        assert!(lab.exists("harmless") && lab.read("again/e") == "unrelated\n");
        assert!(
            user != outside
                || (lab.read("../outside/a"), lab.read("src/a"))
                    == ("one\n".into(), "agent\n".into())
        );
    }
}

#[test]
fn a_live_run_can_be_looked_at_and_a_killed_supervisors_changes_are_kept() {
    let lab = lab();
    let mut probe = Probe::start(lab.agent_run(&["--review", "--", "probe"]));
    assert_eq!(probe.read("f"), Ok("six".into()));
    lab.write("f", "the user's\n");
    assert!(probe.open("f", O_WRONLY | O_TRUNC) >= 0 && call!(probe, SYS_unlink, "s:turns") == 0);
    lab.cli(&["diff", "--names"]).exits(0).says(&["has not ended", "deleted  turns"]);
    lab.cli(&["apply"]).exits(125).says(&["has not ended"]);
    drop(probe);
    assert_eq!(names(&lab), ["modified f (you have changed it too)", "deleted turns"]);
}

#[test]
fn commits_are_held_too_and_a_look_by_git_is_no_conflict() {
    let lab = lab();
    lab.host("rm .env; git init -q; git add .; git commit -qm first");
    reviewed(&lab, "git status -s").says(&["changed nothing"]);
    reviewed(&lab, "git mv src lib; printf '\\tx \\n' >>f; git commit -qam second")
        .says(&["changes in .git"]);
    lab.host("agent-run diff | git apply --check");
    assert_eq!(lab.host("touch turns; git status -s; git log --format=%s"), "first\n");
    lab.cli(&["apply"]).exits(0);
    assert_eq!(lab.host("git fsck; git status -s; git log --format=%s"), "second\nfirst\n");

    reviewed(&lab, "git rm -q f");
    lab.host("echo >staged; git add staged");
    lab.cli(&["apply"]).exits(1).says(&[".git/index"]);
}

#[test]
fn a_job_is_all_or_nothing_and_an_older_review_must_be_named() {
    let lab = lab();
    lab.cli(&["--review", "--name", "older", "--", "touch", "older"]).exits(0);
    lab.cli(&["--apply-on-success", "--", "sh", "-c", "rm f; exit 3"])
        .exits(3)
        .says(&["discarded"]);
    lab.cli(&["--apply-on-success", "--", "touch", "done"]).exits(0).says(&["applied 1 change"]);
    lab.cli(&["apply"]).exits(125).says(&["name one of"]);
    lab.cli(&["apply", "older"]).exits(125).says(&["both a run and a path"]);
    assert!(lab.exists("f") && lab.exists("done") && !lab.exists("older"));
}

#[test]
fn a_path_never_means_another_projects_run_and_what_was_only_opened_is_no_change() {
    let lab = lab();
    lab.host("mkdir ~/other; cd ~/other; agent-run --review --name docs -- touch theirs; cd ../project; chmod 555 src/deep");
    reviewed(&lab, "echo x >docs/c; : <>f; mv src lib");
    lab.host("echo mine >f; agent-run apply docs; no ls ~/other/theirs; grep -q x docs/c; agent-run apply");
    assert_eq!(lab.host("cat f; stat -c %a lib/deep; chmod 755 lib/deep"), "mine\n555\n");
}

#[test]
fn no_grant_leads_round_the_overlay_and_names_stay_text() {
    let lab = lab();
    lab.policy("files.write = ['!.', '~/proj*', '~/notes']\nfiles.private = ['~']");
    lab.write("../notes/n", "");
    let ran = reviewed(
        &lab,
        r#"echo x >f; printf 'a\033[2J\rb\n' >"$(printf 'n\033]0;x\a')"; echo now >~/notes/n"#,
    );
    ran.says(&["only the workspace is reviewed"]);
    assert_eq!((lab.read("f"), lab.read("../notes/n")), ("six\n".into(), "now\n".into()));
    let patch = lab.cli(&["diff"]).ok();
    assert!(
        patch.contains("+a\\u{1b}[2J\\rb\n")
            && !patch.contains(['\x1b', '\r'])
            && !patch.contains(SECRET)
    );

    lab.policy("files.write = ['!.', 'f', 'fresh']\nfiles.read = ['.']");
    reviewed(&lab, "echo x >f; echo y >fresh");
    assert!(lab.read("f") == "six\n" && !lab.exists("fresh"));
    assert_eq!(names(&lab), ["modified f", "added fresh"]);
}

#[test]
fn an_apply_that_is_killed_at_any_step_is_completed_or_undone() {
    const AGENT: &str = "echo more >>src/a; rm -r gone; mkdir new; echo x >new/x";
    let whole = lab();
    let before = whole.host(STATE);
    let after = whole.host(&format!("{AGENT}; {STATE}"));
    let killed = |call: &str, at: u32| {
        let lab = lab();
        reviewed(&lab, AGENT);
        lab.host(&format!(
            "no strace -o /dev/null -e inject={call}:signal=KILL:when={at} agent-run apply"
        ));
        lab
    };
    for (call, at) in (1..=6).map(|at| ("renameat2", at)).chain([("syncfs", 1), ("syncfs", 2)]) {
        let lab = killed(call, at);
        lab.cli(&["diff"]).exits(0);
        assert_eq!(&lab.host(STATE), if (call, at) == ("syncfs", 1) { &before } else { &after });
    }
    // By now `gone` has been taken away.
    let lab = killed("renameat2", 3);
    lab.host("echo mine >new");
    lab.cli(&["diff"]).exits(0).says(&["undid an apply"]);
    assert_eq!(lab.host(&format!("rm new; {STATE}")), before);
    lab.cli(&["apply"]).exits(0);
    assert_eq!(lab.host(STATE), after);
}
