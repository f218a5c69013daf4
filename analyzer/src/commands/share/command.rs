//! `analyze share`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use crate::commands::output::{complain, print};
use crate::commands::share::{self, Request};
use crate::commands::values;
use crate::present;
use crate::trace::Traces;
use crate::trace::write::Output;

/// GitHub goes by the extension, and a trace's name given by mistake must not cost the trace.
fn zip(path: PathBuf) -> Result<PathBuf, &'static str> {
    if values::has_extension(&path, "zip") { Ok(path) } else { Err("give a name that ends in .zip") }
}

#[derive(Args)]
pub struct Arguments {
    /// A run's trace, its ranks' or pieces' traces, their folder, or a zip of them
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The zip to write
    #[arg(short, long, value_name = "ZIP", default_value = "report.zip")]
    #[arg(value_parser = PathBufValueParser::new().try_map(zip))]
    output: PathBuf,
    /// Replace your own names; the key to them is written beside the zip
    #[arg(long)]
    anonymize: bool,
    /// Thin the run until the zip is no larger; the default is what GitHub takes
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
        traces.skipped.iter().for_each(|files| complain(&format!("skipped: {files}")));
        let request = Request { output: &self.output, anonymize: self.anonymize, max_size: self.max_size };
        let shared = share::share(&traces, &request)?;
        print(&present::shared(&shared, &self.output)).map(|()| ExitCode::SUCCESS)
    }
}
