//! `analyze recover`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::print;
use crate::load::Traces;
use crate::{recover, render};

#[derive(Args)]
pub struct Arguments {
    /// The trace of a run that was killed or is still going, or a damaged one; it is only read
    trace: PathBuf,
    /// The Parquet file to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let recovery = recover::recover(&Traces::open(&[self.trace])?, &self.output)?;
        print(&render::recovery(&recovery, &self.output)).map(|()| ExitCode::SUCCESS)
    }
}
