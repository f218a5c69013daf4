//! `analyze recover`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::output::{print, print_to_stderr};
use crate::present;
use crate::trace::Traces;
use crate::trace::recover;

const AFTER_HELP: &str = "\
Examples:
  # Turn the trace of a killed run into a file that pandas, polars and DuckDB can read
  analyze recover trace.parquet -o recovered.parquet";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// A damaged trace, the trace of a killed or running job, or a folder of part files; it is not changed
    trace: PathBuf,
    /// The Parquet file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let traces = Traces::open(&[self.trace])?;
        let recovery = recover::recover(&traces, &self.output)?;
        traces.skipped.iter().for_each(|files| print_to_stderr(&format!("skipped: {files}")));
        print(&present::recovery(&recovery, &self.output)).map(|()| ExitCode::SUCCESS)
    }
}
