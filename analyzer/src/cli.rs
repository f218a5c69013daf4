//! The command line.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Parser, ValueEnum};

use crate::finding::Severity;
use crate::report::Report;
use crate::words::printable;
use crate::{load, plot, render};

const HAS_FINDINGS: u8 = 1;
const COULD_NOT: u8 = 2;

/// Names what went wrong in a recorded training run, the most likely cause first.
#[derive(Parser)]
#[command(name = "analyze", version, arg_required_else_help = true)]
#[command(after_help = "Exit status: 0 without a warning or an error, 1 with one, 2 if the job could not be done.")]
struct Cli {
    #[command(flatten)]
    analysis: Analysis,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
struct Analysis {
    /// The trace of a run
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
}

impl Analysis {
    fn run(self) -> Result<ExitCode> {
        let run = load::load(&self.traces)?;
        let mut report = Report::of(&run);
        if !self.no_plots {
            let folder = self.plots.unwrap_or_else(|| self.traces[0].with_extension("plots"));
            match plot::draw_all(&run, &report.findings, &folder) {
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
        let has_findings = report.findings.iter().any(|finding| finding.severity >= Severity::Warning);
        Ok(if has_findings { HAS_FINDINGS.into() } else { ExitCode::SUCCESS })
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
    Cli::parse().analysis.run().unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        COULD_NOT.into()
    })
}
