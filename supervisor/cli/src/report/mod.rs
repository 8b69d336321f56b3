//! `agent-run report`

mod changes;
mod digest;
mod html;
mod page;

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use agent_run_daemon::protocol::Query;
use anyhow::{Context, Result, ensure};

use crate::args::Options;
use crate::output::Output;
use crate::progress::showing;
use crate::select::Runs;
use crate::source::{Source, one};
use digest::Digest;

pub fn report(options: &Options, which: &Runs, path: Option<PathBuf>) -> Result<i32> {
    let mut source = Source::open(options)?;
    let filter = which.or_latest(options, &mut source)?;
    let runs = source.runs(&filter)?;
    let pruned = one!(source, Query::Prunings, Prunings)?;
    ensure!(
        !runs.is_empty() || pruned.is_some(),
        "no run matches; `agent-run log --runs` lists them"
    );
    let mut digest = Digest::new(runs, &filter, pruned);
    showing("reading the record", || {
        source.events(&filter, |recorded| {
            digest.add(recorded);
            Ok(())
        })
    })?;

    let mut output = Output::new();
    if options.json {
        output.json(&digest.summary())?;
        return output.finish(true);
    }
    let page = page::render(&digest);
    let path = path.unwrap_or_else(|| {
        format!("agent-run-{}.html", filter.run.as_deref().unwrap_or("report")).into()
    });
    if path.as_os_str() == "-" {
        return output.document(page.as_bytes());
    }
    // A run may have left a symlink by this name, and the page is as private as the record.
    let mut file = std::fs::File::options();
    file.write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .custom_flags(nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK);
    file.open(&path)
        .and_then(|mut it| it.write_all(page.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    output.line(format!("wrote {}", path.display()))?;
    output.finish(true)
}
