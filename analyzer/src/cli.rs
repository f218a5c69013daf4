//! The command line.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::finding::Severity;
use crate::report::Report;
use crate::rules::{self, Rule};
use crate::run::Job;
use crate::words::printable;
use crate::{load, plot, render};

const HAS_FINDINGS: u8 = 1;
const COULD_NOT: u8 = 2;

/// Names what went wrong in a recorded training run, the most likely cause first.
#[derive(Parser)]
#[command(name = "analyze", version, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(after_help = "Exit status: 0 without a warning or an error, 1 with one, 2 if the job could not be done.")]
struct Cli {
    #[command(flatten)]
    analysis: Analysis,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Say what a rule means, how it is decided and how to fix it; or list the rules
    Explain {
        #[arg(value_parser = rule)]
        rule: Option<&'static str>,
        /// How to print it
        #[arg(long, value_enum, default_value_t = Prose::Text)]
        format: Prose,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Prose {
    Text,
    Markdown,
}

impl Cli {
    fn run(self) -> Result<ExitCode> {
        let Some(Command::Explain { rule, format }) = self.command else { return self.analysis.run() };
        let render = match format {
            Prose::Text => render::explanation::text,
            Prose::Markdown => render::explanation::markdown,
        };
        print(&render(rule.and_then(rules::by_id))).map(|()| ExitCode::SUCCESS)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
struct Analysis {
    /// A run's trace, its ranks' or pieces' traces, or their folder
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// How to print the report
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// Where to write the plots [default: beside the trace, as trace.plots/]
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Draw no plots
    #[arg(long, conflicts_with = "plots")]
    no_plots: bool,
    /// Leave a rule out; may be repeated, or list several with commas
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = rule)]
    ignore: Vec<&'static str>,
    /// Apply only this rule; may be repeated, or list several with commas
    #[arg(long, value_name = "RULE", value_delimiter = ',', value_parser = rule)]
    only: Vec<&'static str>,
    /// Report only on these steps, both ends included; either may be left out
    #[arg(long, value_name = "A..B", value_parser = steps)]
    steps: Option<RangeInclusive<u64>>,
    /// The least severity that gives exit status 1
    #[arg(long, value_enum, default_value_t = FailOn::Warning)]
    fail_on: FailOn,
}

#[derive(Clone, Copy, ValueEnum)]
enum FailOn {
    Error,
    Warning,
}

fn rule(given: &str) -> Result<&'static str, String> {
    let typed = given.to_lowercase().replace(['_', ' '], "-");
    let is_described =
        |rule: &Rule| rule.about.meaning.to_lowercase().split([' ', ',']).take(4).any(|word| word == typed);
    let likeness = |rule: &Rule| strsim::sorensen_dice(rule.id, &typed).max(if is_described(rule) { 0.5 } else { 0.0 });
    let nearest =
        rules::ALL.iter().max_by(|left, right| likeness(left).total_cmp(&likeness(right))).map_or("", |rule| rule.id);
    let unknown = || format!("there is no such rule; did you mean {nearest}? `analyze explain` lists them all");
    rules::by_id(given).map(|rule| rule.id).ok_or_else(unknown)
}

fn steps(given: &str) -> Result<RangeInclusive<u64>, String> {
    let end = |text: &str, default| if text.is_empty() { Some(default) } else { text.parse().ok() };
    let range = given.split_once("..").and_then(|(first, last)| Some(end(first, 0)?..=end(last, u64::MAX)?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| "give a first and a later last step, as in 100..200, 100.. or ..200".into())
}

/// `trace.plots` beside `trace.parquet`, and also beside `trace.rank0.parquet` if other ranks are with it.
fn plot_folder(job: &Job) -> PathBuf {
    let first = job.files.iter().min().cloned().unwrap_or_default().with_extension("");
    let is_rank =
        job.ranks.len() > 1 && first.extension().is_some_and(|part| part.to_string_lossy().starts_with("rank"));
    if is_rank { first.with_extension("plots") } else { first.with_added_extension("plots") }
}

impl Analysis {
    fn run(self) -> Result<ExitCode> {
        let steps = self.steps.unwrap_or(0..=u64::MAX);
        let job = load::load(&self.traces, &steps, 0)?;
        let folder = self.plots.unwrap_or_else(|| plot_folder(&job));
        let is_wanted =
            |rule: &Rule| (self.only.is_empty() || self.only.contains(&rule.id)) && !self.ignore.contains(&rule.id);
        // What went before the steps still counts as evidence: a converged run is not a flat one.
        let is_cut = job.ranks.iter().any(|run| run.first_step() < *steps.start());
        let shown = is_cut.then(|| load::load(&self.traces, &steps, *steps.start())).transpose()?;
        let (mut report, run) = Report::of(job, shown, is_wanted);
        if !self.no_plots {
            match plot::draw_all(&run, &mut report.findings, &folder) {
                Ok(plots) => report.plots = plots,
                Err(error) => {
                    complain(&format!(
                        "cannot write plots to {}: {error}; choose another folder with --plots",
                        folder.display()
                    ));
                }
            }
        }
        print(&match self.format {
            Format::Text => render::text(&report),
            Format::Json => render::json(&report)?,
        })?;
        let least = match self.fail_on {
            FailOn::Error => Severity::Error,
            FailOn::Warning => Severity::Warning,
        };
        Ok(if report.has(least) { HAS_FINDINGS.into() } else { ExitCode::SUCCESS })
    }
}

/// Colours pass on a terminal only. A closed pipe, as from `head`, is no error.
fn print(text: &str) -> Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

fn complain(message: &str) {
    writeln!(io::stderr(), "analyze: {}", printable(message)).ok();
}

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    Cli::parse().run().unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        COULD_NOT.into()
    })
}
