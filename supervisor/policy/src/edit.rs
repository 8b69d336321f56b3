//! Adding entries to a policy's text, which keeps its comments and layout.

use toml_edit::{Array, DocumentMut, Item, Table, Value};

use crate::Error;

/// `lines` are as a fix gives them, such as `net.allow = ["example.com"]`.
pub fn add_lines(text: &str, lines: &str) -> Result<String, Error> {
    let parse = |text: &str| {
        text.parse::<DocumentMut>()
            .map_err(|error| Error::new(format!("invalid TOML: {}", error.message())))
    };
    let mut document = parse(text)?;
    for line in lines.lines() {
        for (path, entries) in parse(line)?.get_values() {
            let ([section, key], Some(entries)) = (&path[..], entries.as_array()) else { continue };
            let section = document.entry(section).or_insert(Item::Table(Table::new()));
            let list = section.as_table_like_mut().and_then(|section| {
                section.entry(key).or_insert(Array::new().into()).as_array_mut()
            });
            let list = list.ok_or_else(|| Error::new(format!("`{key}` is not a list")))?;
            entries.iter().for_each(|entry| append(list, entry.clone()));
        }
    }
    let mark = if text.starts_with('\u{feff}') { "\u{feff}" } else { "" };
    let edited = format!("{mark}{document}");
    Ok(if text.contains("\r\n") {
        edited.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        edited
    })
}

/// In a list that has a line for each entry, the new one gets its own.
fn append(list: &mut Array, mut entry: Value) {
    let Some(last) = list.iter_mut().last() else { return list.push(entry) };
    if last.as_str() == entry.as_str() {
        return;
    }
    let text = |raw: Option<&toml_edit::RawString>| {
        raw.and_then(|it| it.as_str()).unwrap_or_default().to_owned()
    };
    let (before, after) = (text(last.decor().prefix()), text(last.decor().suffix()));
    last.decor_mut().set_suffix("");
    let trailing = after + &text(Some(list.trailing()));
    let Some((comments, closing)) = trailing.rsplit_once('\n') else {
        return list.push_formatted(entry.decorated(" ", ""));
    };
    let indent = before.rsplit_once('\n').map_or("  ", |(_, indent)| indent);
    entry.decor_mut().set_prefix(format!("{comments}\n{indent}"));
    list.push_formatted(entry);
    list.set_trailing(format!("\n{closing}"));
    list.set_trailing_comma(true);
}

#[cfg(test)]
mod tests {
    use super::add_lines;

    #[test]
    fn comments_and_layout_stay() {
        let lines = "net.allow = [\"b.test\"]";
        for (before, after) in [
            ("# top\nversion = 1\n", "# top\nversion = 1\n\n[net]\nallow = [\"b.test\"]\n"),
            ("net.allow = ['a.test'] # why\n", "net.allow = ['a.test', \"b.test\"] # why\n"),
            (
                "[net]\nallow = [\n    'a.test', # why\n]\n",
                "[net]\nallow = [\n    'a.test', # why\n    \"b.test\",\n]\n",
            ),
            (
                "[net]\nallow = [\n  'a.test' # why\n]\n",
                "[net]\nallow = [\n  'a.test', # why\n  \"b.test\",\n]\n",
            ),
            ("\u{feff}[net]\r\nallow = []\r\n", "\u{feff}[net]\r\nallow = [\"b.test\"]\r\n"),
            ("net = { allow = [\"b.test\"] }\n", "net = { allow = [\"b.test\"] }\n"),
        ] {
            assert_eq!(add_lines(before, lines).unwrap(), after);
        }
    }
}
