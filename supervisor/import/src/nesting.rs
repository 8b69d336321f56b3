//! Where the most specific path wins: the order that says the same in a list where the last one wins.

use std::path::PathBuf;

use agent_run_policy::Context;

use crate::path::Tree;

pub enum Step<'a> {
    Close(&'a Tree),
    Reopen(&'a Tree),
}

/// A tree in `open` is an exception to those in `closed` that are around it. Whatever else is closed
/// comes last, so that it holds in any workspace.
pub fn order<'a>(closed: &'a [Tree], open: &'a [Tree], context: &Context) -> Vec<Step<'a>> {
    let locate = |tree: &'a Tree| Some((tree, tree.locate(context)?));
    let [outer, inner] = [closed, open].map(|it| it.iter().filter_map(locate).collect::<Vec<_>>());
    let is_around = |outer: &_, inner: &PathBuf| inner != outer && inner.starts_with(outer);
    let around: Vec<_> =
        outer.iter().filter(|(_, path)| inner.iter().any(|it| is_around(path, &it.1))).collect();
    let within = inner.iter().filter(|(_, path)| around.iter().any(|it| is_around(&it.1, path)));

    let mut steps: Vec<_> = within.map(|(tree, path)| (path, Step::Reopen(tree))).collect();
    steps.extend(around.iter().map(|(tree, path)| (path, Step::Close(tree))));
    // The sort is stable, so a path that is in both ends up closed.
    steps.sort_by_key(|(path, _)| path.components().count());
    let rest = closed.iter().filter(|tree| around.iter().all(|it| it.0 != *tree));
    steps.into_iter().map(|(_, step)| step).chain(rest.map(Step::Close)).collect()
}

/// What can no longer be written once each exception to `closed` is mounted read-only. That spares
/// an exception only if a tree that is written lies between it and its denial.
pub fn covered_writes(
    closed: &[Tree],
    open: &[Tree],
    written: &[Tree],
    context: &Context,
) -> Vec<Tree> {
    let [closed, open, written] = [closed, open, written]
        .map(|trees| Vec::from_iter(trees.iter().filter_map(|it| Some((it, it.locate(context)?)))));
    let mut covered = Vec::new();
    for (exception, path) in &open {
        let around = |it: &&(&Tree, PathBuf)| path.starts_with(&it.1);
        let Some(denial) = closed.iter().filter(around).map(|it| &it.1).max() else { continue };
        match written.iter().filter(around).map(|it| &it.1).max() {
            Some(nearest) if nearest.starts_with(denial) => {}
            Some(_) => covered.push((*exception).clone()),
            None => covered
                .extend(written.iter().filter(|it| it.1.starts_with(path)).map(|it| it.0.clone())),
        }
    }
    covered
}
