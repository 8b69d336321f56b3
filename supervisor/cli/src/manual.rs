//! `agent-run completions`, and the man pages for packages.

use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;

use crate::args::Arguments;
use crate::output::Output;

pub fn completions(shell: clap_complete::Shell) -> Result<i32> {
    // It panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "agent-run", &mut script);
    Output::new().document(&script)
}

pub fn man_pages(directory: &Path) -> Result<i32> {
    Ok(clap_mangen::generate_to(Arguments::command(), directory).map(|()| 0)?)
}
