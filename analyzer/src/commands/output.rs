//! Where the commands' results go: the terminal, and the folder of plots.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, ValueHint};

use crate::present::plot::{self, Picture, PlotFile};
use crate::support::words::printable;
use crate::trace::Traces;

/// Colours pass on a terminal only. A closed pipe, as from `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match anstream::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

pub fn print_to_stderr(message: &str) {
    writeln!(io::stderr(), "analyze: {}", printable(message)).ok();
}

/// `trace.EXTENSION` beside `trace.parquet`, and also beside `trace.rank0.parquet` if other ranks are with it.
pub fn beside(traces: &Traces, extension: &str) -> PathBuf {
    let origins: BTreeSet<_> = traces.files.iter().map(|trace| &trace.origin).collect();
    let first = origins.first().map(|first| first.with_extension("")).unwrap_or_default();
    let is_rank = origins.len() > 1 && first.extension().is_some_and(|part| part.to_string_lossy().starts_with("rank"));
    if is_rank { first.with_extension(extension) } else { first.with_added_extension(extension) }
}

#[derive(Args)]
pub struct Plots {
    /// Where to write the plots [default: in a folder beside the trace]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    plots: Option<PathBuf>,
    /// Do not write a folder of plots
    #[arg(long, conflicts_with = "plots")]
    no_plots: bool,
}

impl Plots {
    pub fn folder(&self, default: PathBuf) -> Option<PathBuf> {
        (!self.no_plots).then(|| self.plots.clone().unwrap_or(default))
    }
}

/// A failure costs the plots, and not the report.
pub fn drawn(pictures: Result<Vec<Picture>>) -> Vec<Picture> {
    pictures.inspect_err(|error| print_to_stderr(&format!("cannot draw the plots: {error}"))).unwrap_or_default()
}

/// Likewise. Returns the files.
pub fn save(pictures: &[Picture], folder: &Path) -> Vec<PlotFile> {
    plot::save(pictures, folder).unwrap_or_else(|error| {
        print_to_stderr(&format!(
            "cannot write plots to {}: {error}; choose another folder with --plots",
            folder.display()
        ));
        Vec::new()
    })
}
