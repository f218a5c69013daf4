//! `analyze compare`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::output::{self, Plots, print};
use super::{FOUND, values};
use crate::diagnose::compare::Comparison;
use crate::present;
use crate::present::plot;
use crate::trace;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
pub struct Arguments {
    /// The run that worked: a trace, a folder of ranks' traces, or a zip
    good: PathBuf,
    /// The run that does not
    bad: PathBuf,
    /// How to print the comparison
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
    /// The difference that still counts as agreement, as a share of a tensor's size [default: none, but for rounding
    /// errors and their growth]
    #[arg(long, value_name = "SHARE", value_parser = values::tolerance)]
    tolerance: Option<f64>,
    #[command(flatten)]
    plots: Plots,
}

impl Arguments {
    pub fn run(self) -> Result<ExitCode> {
        let (good, bad) = (trace::Traces::open(&[self.good])?, trace::Traces::open(&[self.bad])?);
        let load = |first, last| Ok([good.load(&(first..=last), first)?, bad.load(&(first..=last), first)?]);
        let jobs = load(0, u64::MAX)?;
        let folder = self.plots.folder(output::beside(&bad, "compare.plots"));
        let (comparison, runs) = Comparison::of(jobs, self.tolerance, load)?;
        let plots = folder.map(|folder| output::save(&output::drawn(plot::draw_both(&runs, &comparison)), &folder));
        let plots = plots.unwrap_or_default();
        print(&match self.format {
            Format::Text => present::comparison(&comparison, &plots),
            Format::Json => present::json::comparison(&comparison, &plots)?,
        })?;
        let differ = comparison.parting.first_difference.is_some() || comparison.crash().is_some();
        Ok(if differ { FOUND.into() } else { ExitCode::SUCCESS })
    }
}
