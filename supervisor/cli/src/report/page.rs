//! A digest as one HTML page. It has no script and loads nothing.

use agent_run_recorder::{Event, Run, Verdict};
use agent_run_runner::user_name;
use jiff::tz::TimeZone;

use super::changes::{Changed, Fate};
use super::digest::{COLUMNS, Digest, MAX_LISTED};
use super::html::{Html, code, leaf, listed, section, table, tag, text};
use crate::log::text as words;
use crate::output::{count, size};

fn badge(event: &Event) -> Html {
    leaf(&format!("span class=\"badge {}\"", words::verdict(event)), words::verdict(event))
}

struct Page<'a> {
    digest: &'a Digest,
    zone: TimeZone,
    /// With a slash, if all the runs have the same.
    workspace: Option<String>,
}

pub fn render(digest: &Digest) -> String {
    let first = digest.runs.first().map(|run| &run.start.workspace);
    let workspace =
        first.filter(|first| digest.runs.iter().all(|run| run.start.workspace == **first));
    let page =
        Page { digest, zone: TimeZone::system(), workspace: workspace.map(|it| format!("{it}/")) };
    let title = match &digest.runs[..] {
        [run] => format!("Run {}", run.start.name.as_ref().unwrap_or(&run.start.id)),
        runs => count(runs.len() as u64, "run"),
    };
    let blind = digest
        .blind_spots()
        .into_iter()
        .map(|(what, detail)| tag("li", [leaf("b", format!("{what}. ")), text(detail)]));
    let body = tag(
        "main",
        [
            tag(
                "header",
                [
                    leaf("p class=note", "agent-run report"),
                    leaf("h1", &title),
                    leaf("p class=note", page.period()),
                ],
            ),
            section("unrecorded", "What was not recorded", [tag("ul", blind)]),
            page.figures(),
            section("denials", "Denied", [page.denials()]),
            section("changed", "Changed", page.changes()),
            section("ran", "Ran", page.programs()),
            section("contacted", "Contacted", [page.contacts()]),
            page.calls(),
            section("timeline", "Timeline", [page.chart(), page.timeline()]),
            section("runs", "Runs", [page.runs()]),
        ],
    );
    format!(
        "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n{}<style>\n{}</style>\n{}</html>\n",
        leaf("title", format!("{title}: agent-run report")).0,
        include_str!("page.css"),
        body.0,
    )
}

impl Page<'_> {
    fn period(&self) -> String {
        let [from, to] = [self.digest.span.0, self.digest.span.1]
            .map(|it| it.to_zoned_datetime(self.zone.clone()));
        let place = self.workspace.as_ref().map_or_default(|it| format!(", in {it}"));
        format!(
            "{} to {}{place}",
            from.strftime("%A %F %T"),
            to.strftime(if from.date() == to.date() { "%T %Z" } else { "%A %F %T %Z" })
        )
    }

    fn path(&self, path: &str) -> Html {
        code(self.workspace.as_ref().and_then(|it| path.strip_prefix(it)).unwrap_or(path))
    }

    fn figures(&self) -> Html {
        let digest = self.digest;
        let figures = [
            ("denials", digest.denials.values().map(|it| it.1).sum(), "denied"),
            (
                "changed",
                digest.changed.0.values().filter(|it| it.fate != Fate::Temporary).count() as u64,
                "files changed",
            ),
            ("ran", digest.execs, "programs run"),
            ("contacted", digest.contacted.len() as u64, "destinations"),
        ];
        tag(
            "nav",
            figures.map(|(id, number, what)| {
                tag(&format!("a href=#{id}"), [leaf("b", number.to_string()), text(what)])
            }),
        )
    }

    /// Nothing, for runs in which no call was seen.
    fn calls(&self) -> Html {
        let Digest { called, consumption, .. } = self.digest;
        let rows = called.iter().map(|(what, used)| [code(what), text(used.to_string())]);
        let content =
            [leaf("p", consumption.to_string()), table(["What", "Used"], called.len(), rows)];
        if called.is_empty() { text("") } else { section("called", "Models and tools", content) }
    }

    fn denials(&self) -> Html {
        let mut denials: Vec<_> = self.digest.denials.values().collect();
        denials.sort_by_key(|(first, _)| first.time);
        let rows = denials.iter().map(|(it, times)| {
            let fix =
                it.fix.iter().flat_map(|fix| fix.lines()).map(|line| tag("div", [code(line)]));
            [
                tag("span class=tight", [badge(it), text(format!(" {}", it.action))]),
                self.path(&it.target),
                text(times.to_string()),
                tag("div", [text(&it.reason), leaf("div class=note", &it.rule)]),
                if it.fix.is_some() {
                    tag("div", fix)
                } else {
                    leaf("span class=note", "no line can")
                },
            ]
        });
        table(["", "What", "Times", "Why", "To allow it"], denials.len(), rows)
    }

    fn changes(&self) -> Vec<Html> {
        let (temporary, kept): (Vec<_>, Vec<_>) =
            self.digest.changed.0.iter().partition(|(_, it)| it.fate == Fate::Temporary);
        let list = |changes: &[(&String, &Changed)]| {
            let rows = changes.iter().map(|(path, it)| {
                let other = it
                    .from
                    .iter()
                    .map(|from| tag("div class=note", [text("other name: "), self.path(from)]));
                [
                    leaf(&format!("span class=\"badge {}\"", it.fate.name()), it.fate.name()),
                    tag("div", [self.path(path)].into_iter().chain(other)),
                    listed(&it.programs),
                ]
            });
            table(["", "Path", "By"], changes.len(), rows)
        };
        let summary =
            leaf("summary", format!("{} came and went", count(temporary.len() as u64, "file")));
        [list(&kept)]
            .into_iter()
            .chain((!temporary.is_empty()).then(|| tag("details", [summary, list(&temporary)])))
            .collect()
    }

    fn programs(&self) -> Vec<Html> {
        let trees = self.digest.runs.iter().filter_map(|run| self.digest.trees.get(&run.start.id));
        let lines: Vec<_> = trees.flat_map(|tree| tree.walk()).collect();
        let rows = lines.iter().map(|(depth, it)| {
            let mark = (it.verdict != Verdict::Allow)
                .then(|| [badge(it), text(" ")])
                .into_iter()
                .flatten();
            let line = tag(
                &format!("div style=\"margin-left:{}em\"", 1.25 * (*depth).min(16) as f32),
                mark.chain([code(words::what(it))]),
            );
            [leaf("span class=\"note tight\"", it.pid.to_string()), line]
        });
        let all = if lines.len() < MAX_LISTED { 0 } else { self.digest.execs as usize };
        vec![table(["Process", "Command"], all, rows)]
    }

    fn contacts(&self) -> Html {
        let rows = self.digest.contacted.iter().map(|(destination, it)| {
            let requests =
                it.requests.iter().take(MAX_LISTED / 20).map(|(request, times)| {
                    tag("div", [code(request), text(format!(" ×{times}"))])
                });
            let summary = leaf("summary", count(it.requests.values().sum::<u64>(), "request"));
            [
                code(destination),
                text(it.connections.to_string()),
                leaf("span class=tight", size(it.sent)),
                leaf("span class=tight", size(it.received)),
                if it.requests.is_empty() {
                    leaf("span class=note", "not seen")
                } else {
                    tag("details", [summary].into_iter().chain(requests))
                },
                listed(&it.secrets),
                listed(&it.programs),
            ]
        });
        table(
            ["Destination", "Connections", "Sent", "Received", "Requests", "Secrets used", "By"],
            self.digest.contacted.len(),
            rows,
        )
    }

    /// A column's height goes with the root of its count, so that one denial shows beside a build.
    fn chart(&self) -> Html {
        let root = |number: u64| (number as f32).sqrt();
        let highest = self
            .digest
            .activity
            .iter()
            .map(|[allowed, denied]| root(*allowed) + root(*denied))
            .fold(1.0, f32::max);
        let column = |[allowed, denied]: [u64; 2]| {
            let bar = |class, number| {
                tag(
                    &format!(
                        "i class={class} style=\"height:{:.0}%\"",
                        (100.0 * root(number) / highest).ceil()
                    ),
                    [],
                )
            };
            tag(
                &format!("div title=\"{allowed} allowed, {denied} denied\""),
                [bar("deny", denied), bar("allow", allowed)],
            )
        };
        tag(
            &format!(
                "div class=chart role=img aria-label=\"Events in each of {COLUMNS} stretches of time\""
            ),
            self.digest.activity.map(column),
        )
    }

    fn timeline(&self) -> Html {
        let Digest { timeline, unlisted, reads, span, .. } = self.digest;
        let is_one_day =
            self.zone.to_datetime(span.0).date() == self.zone.to_datetime(span.1).date();
        let rows = timeline.iter().map(|it| &it.event).map(|it| {
            let time =
                words::local(it.time, &self.zone, if is_one_day { "%T%.3f" } else { "%F %T" });
            let why = (it.pid == 0).then(|| leaf("span class=note", format!(" {}", it.reason)));
            [
                leaf("span class=\"note tight\"", time),
                tag("span class=tight", [badge(it), text(format!(" {}", it.action))]),
                tag("div", [code(words::what(it))].into_iter().chain(why)),
                leaf("span class=tight", &it.program),
            ]
        });
        let left_out = format!(
            "Changes to files are listed above. {} with leave are left to agent-run log.",
            count(*reads, "read")
        );
        let left_out =
            if *reads == 0 { "Changes to files are listed above.".into() } else { left_out };
        tag(
            "div",
            [
                leaf("p class=note", left_out),
                table(["Time", "", "What", "By"], timeline.len() + *unlisted as usize, rows),
            ],
        )
    }

    fn runs(&self) -> Html {
        let row = |run: &Run| {
            let start = &run.start;
            let digest =
                start.policy_digest.map_or_default(|digest| format!("digest {digest:.16}"));
            [
                tag(
                    "div class=tight",
                    [code(&start.id), leaf("div", start.name.as_deref().unwrap_or_default())],
                ),
                tag(
                    "div class=tight",
                    [
                        text(words::local(start.started, &self.zone, "%F %T")),
                        leaf("div", user_name(start.uid)),
                    ],
                ),
                code(words::command(run)),
                leaf("span class=tight", words::outcome(run)),
                tag("div", [listed(&start.policy), leaf("div class=note", digest)]),
                listed(&start.enforcers),
            ]
        };
        table(
            ["Run", "Started", "Command", "Outcome", "Policy", "Enforced by"],
            self.digest.runs.len(),
            self.digest.runs.iter().map(row),
        )
    }
}
