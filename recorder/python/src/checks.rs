//! The judge of the active checks, which Python shares with tch and the analyzer.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use traintape_core::checks;
use traintape_schemas::probe::Measurements;

#[pyfunction]
pub fn exceeds_tolerance(change: f64, dtype: &str, noise: f64) -> bool {
    checks::exceeds_tolerance(change.into(), dtype, noise.into())
}

/// The culprits and the notes, for measurements in the JSON of a `probe` row.
#[pyfunction]
pub fn judge_check(measurements: &str) -> PyResult<(Vec<String>, Vec<String>)> {
    let measurements: Measurements =
        serde_json::from_str(measurements).map_err(|error| PyValueError::new_err(error.to_string()))?;
    let verdict = measurements.verdict();
    Ok((verdict.culprits(), verdict.notes))
}
