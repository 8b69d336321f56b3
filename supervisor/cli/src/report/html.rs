//! Building markup. All text goes through [`text`].

use agent_run_policy::printable;

use super::digest::MAX_LISTED;

/// Markup that is ours, or text that has been escaped.
pub struct Html(pub(super) String);

pub fn text(text: impl AsRef<str>) -> Html {
    Html(
        printable(text.as_ref())
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('"', "&quot;"),
    )
}

/// `open` is a tag's name, and perhaps attributes that hold nothing from the record.
pub fn tag(open: &str, content: impl IntoIterator<Item = Html>) -> Html {
    let inner: String = content.into_iter().map(|it| it.0).collect();
    Html(format!("<{open}>{inner}</{}>\n", open.split(' ').next().unwrap_or_default()))
}

pub fn leaf(open: &str, content: impl AsRef<str>) -> Html {
    Html(tag(open, [text(content)]).0.trim_end().into())
}

pub fn code(content: impl AsRef<str>) -> Html {
    leaf("code", content)
}

pub fn listed<'a>(items: impl IntoIterator<Item = &'a String>) -> Html {
    text(items.into_iter().take(12).map(String::as_str).collect::<Vec<_>>().join(", "))
}

/// `rows` has `all` of them, or the first of them.
pub fn table<const N: usize>(
    heads: [&str; N],
    all: usize,
    rows: impl Iterator<Item = [Html; N]>,
) -> Html {
    let rows: Vec<_> =
        rows.take(MAX_LISTED).map(|cells| tag("tr", cells.map(|cell| tag("td", [cell])))).collect();
    let more = all.checked_sub(rows.len()).filter(|more| *more > 0);
    let more = more
        .map(|more| leaf("p class=note", format!("And {more} more, which agent-run log lists.")));
    let table = match rows.is_empty() {
        true => leaf("p class=note", "None was recorded."),
        false => tag(
            "table",
            [tag("thead", [tag("tr", heads.map(|head| leaf("th", head)))]), tag("tbody", rows)],
        ),
    };
    tag("div class=scroll", [table].into_iter().chain(more))
}

pub fn section(id: &str, heading: &str, content: impl IntoIterator<Item = Html>) -> Html {
    tag(&format!("section id={id}"), [leaf("h2", heading)].into_iter().chain(content))
}
