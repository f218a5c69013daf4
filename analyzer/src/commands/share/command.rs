//! `analyze share`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use crate::commands::output::{print, print_to_stderr};
use crate::commands::share::{self, Request};
use crate::commands::values;
use crate::present;
use crate::trace::Traces;
use crate::trace::write::Output;

/// GitHub goes by the extension, and a trace's name given by mistake must not cost the trace.
fn zip(path: PathBuf) -> Result<PathBuf, &'static str> {
    if values::has_extension(&path, "zip") { Ok(path) } else { Err("give a name that ends in .zip") }
}

const AFTER_HELP: &str = "\
Examples:
  # Write report.zip, and print the text for an issue
  analyze share trace.parquet
  # Hide the names of your modules, and keep the zip small enough for an email
  analyze share trace.parquet -o bug.zip --anonymize --max-size 5MB";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// A trace; several traces of one distributed or resumed run; or a folder or zip that holds them
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The zip to write
    #[arg(short, long, value_name = "ZIP", default_value = "report.zip")]
    #[arg(value_parser = PathBufValueParser::new().try_map(zip))]
    output: PathBuf,
    /// Replace the names of your modules, classes and scalars; the original names go to a file beside the zip
    #[arg(long)]
    anonymize: bool,
    /// Leave out steps until the zip is at most this large; the default is GitHub's limit for attachments
    #[arg(long, value_name = "SIZE", default_value = "25MB", value_parser = values::size)]
    max_size: u64,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let traces = Traces::open(&self.traces)?;
        Output::Bundle.ensure_replaceable(&self.output)?;
        if self.anonymize {
            Output::Key.ensure_replaceable(&self.output.with_extension("key.json"))?;
        }
        traces.skipped.iter().for_each(|files| print_to_stderr(&format!("skipped: {files}")));
        let request = Request { output: &self.output, anonymize: self.anonymize, max_size: self.max_size };
        let shared = share::share(&traces, &request)?;
        print(&present::shared(&shared, &self.output)).map(|()| ExitCode::SUCCESS)
    }
}
