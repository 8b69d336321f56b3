//! From a file of JSON, TOML or YAML to one tree of values.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

const MAX_BYTES: usize = 256 << 10;

pub fn read(file: &Path) -> Result<Value> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than {} KiB", MAX_BYTES >> 10);
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "it is not UTF-8 text; save it as UTF-8");
    ensure!(!text.trim().is_empty(), "it is empty");
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    match extension.to_str() {
        Some("json") => json(&text),
        Some("toml") => toml(&text),
        Some("yaml" | "yml") => yaml(&text),
        _ if text.trim_start().starts_with('{') => json(&text),
        _ => toml(&text).or_else(|first| {
            let table = yaml(&text).map_err(|second| anyhow!("{first}; and {second}"))?;
            Some(table).filter(Value::is_object).ok_or(first)
        }),
    }
}

fn json(text: &str) -> Result<Value> {
    agent_run_policy::json::parse(text.as_bytes())
        .map_err(|error| anyhow!("it cannot be read as JSON: {error}"))
}

/// Errors quote no line, since these files hold keys too.
fn toml(text: &str) -> Result<Value> {
    toml::from_str(text).map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|byte| *byte == b'\n').count();
        anyhow!("it cannot be read as TOML: {} at line {line}", error.message())
    })
}

fn yaml(text: &str) -> Result<Value> {
    // What an alias repeats counts again, so a small file cannot grow into a large tree.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 32,
            max_nodes: 50_000,
            max_total_scalar_bytes: 4 * MAX_BYTES,
        },
    };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| anyhow!("it cannot be read as YAML: {error}"))
}
