//! Storing compiled path rules for the next launch.

use std::{fs, io};

use agent_run_policy::Unstored;

/// Past this many entries the cache starts afresh.
const MAX_ENTRIES: usize = 256;

pub fn store(Unstored { path, content }: &Unstored) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    if fs::read_dir(directory).is_ok_and(|entries| entries.count() >= MAX_ENTRIES) {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir_all(directory)?;
    let unfinished = path.with_extension(std::process::id().to_string());
    fs::write(&unfinished, content)?;
    fs::rename(unfinished, path)
}
