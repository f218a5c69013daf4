//! What a bundle holds and reveals: for whoever made it, and for whoever opens it.

use std::path::{Path, PathBuf};

use traintape_schemas::name::LEFT_OUT;

use super::markdown::markdown;
use super::text::{BOLD, FAINT};
use crate::diagnose::report::Report;
use crate::support::words::{Bytes, counted, listed, printable};

/// What `analyze share` wrote.
pub struct Shared {
    pub size: u64,
    pub traces: usize,
    pub plots: usize,
    /// The report on what is in the bundle.
    pub report: Report,
    /// The file with the key to the names, if they were replaced.
    pub key: Option<PathBuf>,
    /// The rules of the whole run's leading findings, if the bundle's are others.
    pub original_rules: Option<Vec<&'static str>>,
}

fn list(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| format!("  - {}\n", printable(line.as_ref()))).collect()
}

fn contents(report: &Report, is_anonymized: bool) -> String {
    let names = if is_anonymized {
        "the model's structure, shapes and dtypes, and the names of PyTorch's own classes (your names are replaced)"
    } else {
        "the model's structure, shapes and dtypes, and the names of its modules, classes and logged scalars"
    };
    let revealed = [
        names,
        "the norm, mean, standard deviation, minimum and maximum of each gradient and weight",
        "the same statistics of activations and batches, with the minimum and maximum rounded",
        "for a small batch, only rounded statistics or none",
        "every loss, learning rate and logged scalar, and the optimizers' settings",
        "which batches are identical, and counts such as how many evaluation samples were also trained on",
        "library versions, devices, memory use, the duration of each step, and how the run ended",
    ];
    let caution = match report.run.has_single_samples {
        true => "Some batches have only one sample. Their losses, activations and gradients describe that sample.\n",
        false => "",
    };
    let left_out: Vec<_> =
        report.run.unseen.iter().filter(|own| own.signal == LEFT_OUT).map(|own| &own.reason).collect();
    let left_out = if left_out.is_empty() { String::new() } else { format!("\nLeft out:\n{}", list(left_out)) };
    format!(
        "The bundle reveals:\n{}It contains no samples or fingerprints of samples, and no weights, code, host \
         names or paths.\n{caution}{left_out}",
        list(revealed)
    )
}

/// The bundle's `README.txt`.
pub fn readme(report: &Report, is_anonymized: bool) -> String {
    format!(
        "A training run, recorded by traintape and packed by `analyze share`.\n\n\
         report.html  The report, for a browser. It works offline.\n\
         report.md    The same report as Markdown, with its plots in plots/.\n\
         *.parquet    The trace: one long table, for pandas, polars or DuckDB.\n\n\
         `analyze`, `analyze show` and `analyze compare` can read the zip without unpacking it.\n\n{}",
        contents(report, is_anonymized)
    )
}

pub fn shared(shared: &Shared, zip: &Path) -> String {
    let shown = |path: &Path| printable(&path.display().to_string());
    let (size, traces, plots) = (Bytes(shared.size), counted(shared.traces, "trace"), counted(shared.plots, "plot"));
    let mut text = format!("{BOLD}wrote {}{BOLD:#}: {size}, with {traces}, the report and {plots}\n", shown(zip));
    text += &match &shared.key {
        Some(key) => format!("wrote the original names to {}; keep that file private\n", shown(key)),
        None => "it contains the names that you gave to modules and scalars; use --anonymize to replace them\n".into(),
    };
    let caveat = shared.original_rules.as_ref().map(|rules| {
        let found = if rules.is_empty() { "no warning or error".into() } else { listed(rules) };
        format!("The bundle gives different findings than the whole run, which has {found}.")
    });
    text += &format!("\n{}", contents(&shared.report, shared.key.is_some()));
    text.extend(caveat.iter().map(|caveat| format!("\n{BOLD}{caveat}{BOLD:#} Raise --max-size to keep more steps.\n")));
    text += &format!(
        "\nAttach the zip to the issue, and paste the text below this line.\n{FAINT}{}{FAINT:#}\n",
        "-".repeat(72)
    );
    text += &markdown(&shared.report, &[]);
    text.extend(caveat.iter().map(|caveat| format!("\n{caveat}\n")));
    text + "\nThe trace and the plots are in the attached zip. `analyze` can read it without unpacking.\n"
}
