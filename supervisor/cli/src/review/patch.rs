//! Changes as a person or a program reads them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use agent_run_recorder::text;
use agent_run_review::{Change, Entry, Kind, Review};
use anyhow::Result;
use serde_json::{Value, json};
use similar::TextDiff;

use crate::output::Output;

/// A larger file is not compared by line.
const MAX_TEXT: u64 = 8 << 20;
/// After this, a comparison settles for a longer patch.
const PATIENCE: Duration = Duration::from_millis(500);

/// A rename shows once. With `fold_git`, what is in `.git` is only counted.
pub fn shown(changes: &[Change], fold_git: bool) -> (Vec<&Change>, u64) {
    let whole = changes.iter().filter(|it| it.renamed.is_none() || it.after.is_some());
    let is_gits =
        |it: &&Change| it.renamed.iter().chain([&it.path]).all(|it| it.starts_with(".git"));
    let (folded, shown): (Vec<_>, Vec<_>) = whole.partition(|it| fold_git && is_gits(it));
    (shown, folded.len() as u64)
}

fn spelled(path: &Path) -> String {
    if path.is_empty() { ".".into() } else { text(path.as_os_str().as_bytes()) }
}

fn fate(change: &Change) -> &'static str {
    match (change.before, change.after) {
        _ if change.renamed.is_some() => "renamed",
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "modified",
    }
}

pub fn name(change: &Change) -> String {
    let from = change.renamed.iter().map(|it| format!("{} -> ", spelled(it))).collect::<String>();
    let is_directory = change.after.or(change.before).is_some_and(|it| it.kind == Kind::Directory);
    let slash = if is_directory { "/" } else { "" };
    let conflict = if change.conflicts { "  (you have changed it too)" } else { "" };
    format!("{:8} {from}{}{slash}{conflict}", fate(change), spelled(&change.path))
}

pub fn json(change: &Change) -> Value {
    let side =
        |it: Entry| json!({ "kind": it.kind, "mode": format!("{:o}", it.mode), "size": it.size });
    json!({
        "path": spelled(&change.path),
        "change": fate(change),
        "from": change.renamed.as_deref().map(spelled),
        "before": change.before.map(side),
        "after": change.after.map(side),
        "conflict": change.conflicts,
    })
}

/// In the manner of git, with all of each mode.
fn mode(entry: Entry) -> String {
    let mode = match entry.kind {
        Kind::File => 0o100_000 | entry.mode,
        Kind::Directory => 0o040_000 | entry.mode,
        Kind::Symlink => 0o120_000,
        Kind::Fifo | Kind::Other => 0o010_000 | entry.mode,
    };
    format!("{mode:06o}")
}

/// `all` is in order, and has the other half of a rename.
pub fn write(output: &mut Output, review: &Review, change: &Change, all: &[Change]) -> Result<()> {
    let other =
        change.renamed.as_ref().and_then(|from| all.binary_search_by(|it| it.path.cmp(from)).ok());
    let source = other.map_or(change, |at| &all[at]);
    let (from, to) = (spelled(&source.path), spelled(&change.path));
    // A patch has no way to say these, and `git apply` passes over the line.
    if change
        .before
        .iter()
        .chain(&change.after)
        .all(|it| !matches!(it.kind, Kind::File | Kind::Symlink))
    {
        let modes = change.before.iter().chain(&change.after).map(|it| format!("{:o}", it.mode));
        return Ok(output.line(format!(
            "# {}, mode {}",
            name(change),
            Vec::from_iter(modes).join(" -> ")
        ))?);
    }
    if change.conflicts || source.conflicts {
        output.line(format!("# you have changed {from} since the run began"))?;
    }
    output.line(format!("diff --git a/{from} b/{to}"))?;
    match (source.before.map(mode), change.after.map(mode)) {
        (None, Some(new)) => output.line(format!("new file mode {new}"))?,
        (Some(old), None) => output.line(format!("deleted file mode {old}"))?,
        (Some(old), Some(new)) if old != new => {
            output.line(format!("old mode {old}"))?;
            output.line(format!("new mode {new}"))?
        }
        _ => {}
    }
    if other.is_some() {
        output.line(format!("rename from {from}"))?;
        return Ok(output.line(format!("rename to {to}"))?);
    }
    let label =
        |side, entry: Option<Entry>| entry.map_or("/dev/null".into(), |_| format!("{side}/{to}"));
    let (a, b) = (label("a", change.before), label("b", change.after));
    let is_large = change.before.iter().chain(&change.after).any(|it| it.size > MAX_TEXT);
    let contents = (!is_large).then(|| review.contents(change, MAX_TEXT)).transpose()?;
    let is_text = |sides: &[Vec<u8>; 2]| sides.iter().all(|it| !it.contains(&0));
    let Some([old, new]) = contents.filter(is_text).map(|sides| sides.map(|it| text(&it))) else {
        return Ok(output.line(format!("Binary files {a} and {b} differ"))?);
    };
    // Only a line feed ends a line: what follows a carriage return must not pass for a line of ours.
    let [old, new] = [&old, &new].map(|it| it.split_inclusive('\n').collect::<Vec<_>>());
    let compared = TextDiff::configure().timeout(PATIENCE).diff_slices(&old, &new);
    for (number, hunk) in compared.unified_diff().iter_hunks().enumerate() {
        if number == 0 {
            output.line(format!("--- {a}"))?;
            output.line(format!("+++ {b}"))?;
        }
        output.line(hunk.header().to_string())?;
        for line in hunk.iter_changes() {
            let ended = line.value().strip_suffix('\n');
            output.source_line(&format!("{}{}", line.tag(), ended.unwrap_or(line.value())))?;
            if ended.is_none() {
                output.line("\\ No newline at end of file")?;
            }
        }
    }
    Ok(())
}
