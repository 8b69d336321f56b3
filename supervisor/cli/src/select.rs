//! Choosing runs and events on the command line.

use std::os::unix::fs::MetadataExt;

use agent_run_policy::quota::duration;
use agent_run_recorder::{Action, Filter, Run, Verdict};
use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::civil::{DateTime, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::args::Options;
use crate::source::Source;

// `--name` and `--user` choose runs too. As a doc comment, this would head the help of each command.
#[derive(Args, Default)]
pub struct Runs {
    /// An id, the start of one, or a name [default: the latest]
    pub run: Option<String>,
    /// Every run, and not only the latest
    #[arg(long, conflicts_with = "run")]
    pub all: bool,
    /// From this time on: 90m, 2027-03-01, "2027-03-01 14:00", yesterday, tuesday
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<ZonedDateTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<ZonedDateTime>,
    /// On this day
    #[arg(long, value_name = "DAY", value_parser = moment, conflicts_with_all = ["since", "until"])]
    on: Option<ZonedDateTime>,
}

#[derive(Args)]
pub struct Events {
    #[arg(long, value_parser = one_of(&Verdict::ALL, Verdict::name))]
    verdict: Option<Verdict>,
    #[arg(long, value_parser = one_of(Action::ALL, Action::name))]
    action: Option<Action>,
    /// What the process calls itself, such as git
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// A file or program, or a directory with all beneath it
    #[arg(long, conflicts_with = "host")]
    path: Option<std::path::PathBuf>,
    /// A host that was contacted
    #[arg(long)]
    host: Option<String>,
}

fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let named =
        move |text: String| all.iter().copied().find(|it| name(*it) == text).ok_or("unknown");
    PossibleValuesParser::new(all.iter().map(|it| name(*it))).try_map(named)
}

/// A day's name means its start, in local time, and the latest such day before today.
fn moment(text: &str) -> Result<ZonedDateTime, String> {
    let (now, word) = (ZonedDateTime::now(), text.trim().to_lowercase());
    let weekday = Weekday::Monday.cycle_forward().take(7).find(|day| {
        let name = word.trim_start_matches("last ");
        name.len() >= 3 && format!("{day:?}").to_lowercase().starts_with(name)
    });
    let found = match (word.as_str(), weekday, duration(&word)) {
        ("today", ..) => now.start_of_day(),
        ("yesterday", ..) => now.yesterday().and_then(|it| it.start_of_day()),
        (_, Some(day), _) => now.nth_weekday(-1, day).and_then(|it| it.start_of_day()),
        (_, _, Some(ago)) => now.checked_sub(ago),
        _ => text
            .trim()
            .parse::<Timestamp>()
            .map(|it| it.to_zoned_datetime(TimeZone::system()))
            .or_else(|_| text.trim().parse::<DateTime>()?.to_zoned_datetime(TimeZone::system())),
    };
    found.map_err(|_| {
        "give a time such as 90m, 2027-03-01, \"2027-03-01 14:00\", yesterday or tuesday".into()
    })
}

/// The runs that `--name` and `--user` choose.
pub fn whose(options: &Options) -> Result<Filter> {
    let uid = |user: &String| {
        let named = || Some(nix::unistd::User::from_name(user).ok()??.uid.as_raw());
        user.parse()
            .ok()
            .or_else(named)
            .with_context(|| format!("there is no user called `{user}`"))
    };
    let uid = options.user.as_ref().map(uid).transpose()?;
    Ok(Filter { name: options.name.clone(), uid, ..Filter::default() })
}

/// The run that is `wanted`, or else the latest of those.
pub fn one_run(options: &Options, source: &mut Source, wanted: Option<&str>) -> Result<Run> {
    if wanted.is_some() || (options.name.is_none() && options.user.is_none()) {
        return source.find(wanted);
    }
    let runs = source.runs(&whose(options)?)?.into_iter();
    runs.max_by_key(|run| run.number).context("no run matches; `agent-run log --runs` lists them")
}

impl Runs {
    /// Whether anything but the latest run is asked for.
    pub fn is_given(&self, options: &Options) -> bool {
        self.all
            || [&self.since, &self.until, &self.on].iter().any(|it| it.is_some())
            || [&self.run, &options.name, &options.user].iter().any(|it| it.is_some())
    }

    /// With nothing given, this is every run.
    pub fn filter(&self, options: &Options, source: &mut Source) -> Result<Filter> {
        let day = self.on.as_ref().map(ZonedDateTime::start_of_day).transpose()?;
        let next_day = day.as_ref().map(ZonedDateTime::tomorrow).transpose()?;
        Ok(Filter {
            run: self
                .run
                .as_deref()
                .map(|run| source.find(Some(run)))
                .transpose()?
                .map(|it| it.start.id),
            since: day.as_ref().or(self.since.as_ref()).map(ZonedDateTime::timestamp),
            until: next_day.as_ref().or(self.until.as_ref()).map(ZonedDateTime::timestamp),
            ..whose(options)?
        })
    }

    /// With nothing given, this is the latest run.
    pub fn or_latest(&self, options: &Options, source: &mut Source) -> Result<Filter> {
        match self.is_given(options) {
            true => self.filter(options, source),
            false => Ok(Filter { run: Some(source.find(None)?.start.id), ..Filter::default() }),
        }
    }
}

impl Events {
    pub fn narrow(&self, filter: Filter) -> Result<Filter> {
        // The record has resolved paths, and the end of this one may be gone by now.
        let path = self.path.as_ref().map(|path| {
            let path = std::path::absolute(path)?;
            // A program is recorded by the name that it was called by.
            let is_program = path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0);
            let exists = path
                .ancestors()
                .skip(usize::from(is_program))
                .find_map(|it| Some((it.canonicalize().ok()?, path.strip_prefix(it).ok()?)));
            anyhow::Ok(exists.map_or(path.clone(), |(real, rest)| real.join(rest)))
        });
        let path = path
            .transpose()?
            .map(|path| agent_run_recorder::text(path.as_os_str().as_encoded_bytes()));
        let host = self.host.as_ref().map(|host| host.trim().trim_end_matches('.').to_lowercase());
        // The kernel keeps this much of a name.
        let program = self.program.as_ref().map(|name| name[..name.floor_char_boundary(15)].into());
        Ok(Filter {
            verdict: self.verdict,
            action: self.action,
            program,
            subject: path.or(host),
            ..filter
        })
    }
}
