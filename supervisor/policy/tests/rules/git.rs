use std::process::Command;

use agent_run_policy::git::{ControlFile, Vetting, config};
use proptest::collection::vec;

use crate::{compile, seeded};

#[test]
fn settings_may_change_only_in_what_runs_nothing() {
    let policy = compile("").unwrap();
    let objects = |path: &str, new: &str| {
        let path = std::path::Path::new("/nowhere/work").join(path);
        let vetting =
            Vetting { files: &policy.files, kind: ControlFile::at(&path).unwrap(), path: &path };
        vetting
            .objection(
                Some(b"[core]\neditor = vi\n"),
                Some(format!("[core]\neditor = vi\n{new}").as_bytes()),
            )
            .is_some()
    };
    for harmless in [
        "[User] Name = x",
        "[remote \"o\"]\nurl = git@host.test:a/b",
        "[remote \"o\"]\nurl = https://[::1]/a",
        "bare = false",
    ] {
        assert!(!objects(".git/config", harmless), "{harmless}");
    }
    for runs in [
        "PAGER = x",
        "editor = x",
        "[remote.o] uploadpack = x",
        "[remote \"o\"] url = evil://x",
        "[branch \"b\"] remote = ext::x",
        "worktree = ../x",
    ] {
        assert!(objects(".git/config", runs), "{runs}");
    }
    assert!(!objects(".git/modules/m/config", "worktree = ../../../m"));
    assert!(objects(".git/modules/m/config", "worktree = ../../../../home"));
}

proptest::proptest! {
    #![proptest_config(seeded(1500))]

    /// Whatever we take for a settings file, git reads alike.
    #[test]
    fn the_parser_never_reads_a_file_differently_from_git(
        pieces in vec(r##"\[a\]|\[A\.b\]|\[a "B\\"c"\]|\n|\r\n|\r|k|Key = |=|"|\\|\\\n|\\n|#|;| |v|\]|\["##, 0..10),
    ) {
        let text = format!("[s]\nk = {}", pieces.concat());
        let Some(ours) = config::parse(text.as_bytes()) else { return Ok(()) };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &text).unwrap();
        let theirs = Command::new("git").args(["config", "--list", "-z", "--file"]).arg(file.path()).output().unwrap();
        let line = |it: &config::Setting| format!("{}{}\0", it.key(), it.value.as_ref().map_or_default(|value| format!("\n{value}")));
        assert!(theirs.status.success(), "{text:?}");
        assert_eq!(ours.iter().map(line).collect::<String>(), String::from_utf8(theirs.stdout).unwrap(), "{text:?}");
    }
}
