//! Remembering how a server described each tool, from run to run.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

/// What a model is shown of a tool, or a client decides by.
const DESCRIBING: [&str; 5] =
    ["title", "description", "inputSchema", "outputSchema", "annotations"];

pub struct Pin {
    directory: PathBuf,
    name: String,
    /// As JSON, with its keys in order.
    pub description: String,
}

impl Pin {
    pub fn new(state: &Path, server: &str, name: &str, tool: &Value) -> Pin {
        let fields = DESCRIBING.iter().filter_map(|key| Some((*key, tool.get(key)?.clone())));
        let mut description = Value::from_iter(fields);
        description.sort_all_objects();
        let directory = state.join("tools").join(digest(server));
        Pin { directory, name: digest(name), description: description.to_string() }
    }

    /// Whether the tool is as it was. One that is seen for the first time is taken as it is.
    pub fn holds(&self) -> io::Result<bool> {
        match fs::read_to_string(self.directory.join(&self.name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.store().map(|()| true),
            stored => Ok(stored? == digest(&self.description)),
        }
    }

    /// By a rename, since another run may be reading it.
    pub fn store(&self) -> io::Result<()> {
        let draft = self.directory.join(format!("{}.{}", self.name, std::process::id()));
        fs::create_dir_all(&self.directory)?;
        fs::write(&draft, digest(&self.description))?;
        fs::rename(draft, self.directory.join(&self.name))
    }
}

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}
