//! `analyze recover`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::output::{complain, print};
use crate::present;
use crate::trace::Traces;
use crate::trace::recover;

#[derive(Args)]
pub struct Arguments {
    /// The trace of a run that was killed or is still going, a damaged one, or a folder of parts; it is only read
    trace: PathBuf,
    /// The Parquet file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let traces = Traces::open(&[self.trace])?;
        let recovery = recover::recover(&traces, &self.output)?;
        traces.skipped.iter().for_each(|files| complain(&format!("skipped: {files}")));
        print(&present::recovery(&recovery, &self.output)).map(|()| ExitCode::SUCCESS)
    }
}
