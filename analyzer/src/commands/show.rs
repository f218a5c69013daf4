//! `analyze show`

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use traintape_schemas::Kind;

use super::output::{complain, print};
use super::values;
use crate::model::show::{self, Filter};
use crate::present::listing;
use crate::trace::Traces;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Csv,
}

fn kind() -> impl TypedValueParser<Value = Kind> {
    PossibleValuesParser::new(show::KINDS.map(<&str>::from)).try_map(|kind| kind.parse())
}

#[derive(Args)]
pub struct Arguments {
    /// A run's trace, its ranks' or pieces' traces, their folder, or a zip of them
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The step to show [default: the last that has tensors]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Show all these steps, both ends included; either may be left out
    #[arg(long, value_name = "A..B", value_parser = values::steps, conflicts_with = "step")]
    steps: Option<RangeInclusive<u64>>,
    /// Only the names that match, and what lies within such a module; may be repeated
    #[arg(long, value_name = "GLOB")]
    name: Vec<String>,
    /// Only this kind of row; may be repeated, or list several with commas
    #[arg(long, value_delimiter = ',', value_parser = kind())]
    kind: Vec<Kind>,
    /// Only this rank; may be repeated, or list several with commas
    #[arg(long, value_name = "N", value_delimiter = ',')]
    rank: Vec<u32>,
    /// How to print the table
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let steps = self.steps.or(self.step.map(|step| step..=step));
        let filter = Filter::new(steps, &self.name, self.kind, self.rank);
        let listing = show::list(&Traces::open(&self.traces)?, &filter)?;
        print(&match self.format {
            Format::Text => listing::text(&listing.entries),
            Format::Csv => listing::csv(&listing.entries),
        })?;
        listing.remarks.iter().for_each(|remark| complain(remark));
        Ok(ExitCode::SUCCESS)
    }
}
