//! The active checks, made for unit tests.
//!
//! A model is given as a closure of its inputs and of `train`, which the checks set to false: tch
//! cannot save its generator's state, so dropout must not draw from it.

mod gradients;
mod independence;
mod probe;
pub(crate) mod watch;

use std::fmt;

use traintape_schemas::probe::Measurements;

pub use gradients::{check_differentiable, check_gradient_flow};
pub use independence::check_batch_independence;

/// The number of elements that are copied to the host at once.
const PIECE: i64 = 1 << 18;

/// What a check found. It displays as a table.
#[derive(Clone, Debug)]
#[must_use = "look at the result, or call assert_passed()"]
pub struct Check {
    title: &'static str,
    /// The first row is the heading.
    rows: Vec<Vec<String>>,
    measurements: Measurements,
    culprits: Vec<String>,
    notes: Vec<String>,
}

impl Check {
    fn judge(title: &'static str, rows: Vec<Vec<String>>, measurements: Measurements) -> Self {
        let verdict = measurements.verdict();
        Self { title, rows, measurements, culprits: verdict.culprits(), notes: verdict.notes }
    }

    /// Whether nothing is at fault.
    pub fn passed(&self) -> bool {
        self.culprits.is_empty()
    }

    /// The variables, layers, inputs or outputs at fault, the origin first.
    pub fn culprits(&self) -> &[String] {
        &self.culprits
    }

    /// What else there is to say, in words.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Panics with the culprits and the table, if there are any.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(self.passed(), "{} failed at {}\n\n{self}", self.title, self.culprits.join(", "));
    }
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.title, if self.passed() { "passed" } else { "FAILED" })?;
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.rows[0].len()).map(width).collect();
        for row in &self.rows {
            let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
            write!(out, "\n{}", cells.trim_end())?;
        }
        self.notes.iter().try_for_each(|note| write!(out, "\n{note}"))
    }
}
