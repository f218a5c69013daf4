//! Everything that the analyzer has to say about a run.

use std::path::PathBuf;

use serde::Serialize;

use crate::facts::Facts;
use crate::finding::{Finding, NotChecked};
use crate::run::Run;
use crate::summary::Summary;
use crate::{causes, rules};

#[derive(Debug, Serialize)]
pub struct Report {
    pub run: Summary,
    /// Each cause is followed by its symptoms.
    pub findings: Vec<Finding>,
    pub not_checked: Vec<NotChecked>,
    pub plots: Vec<PathBuf>,
}

impl Report {
    pub fn of(run: &Run) -> Self {
        let facts = Facts::new(run);
        let (findings, not_checked) = rules::check_all(&facts);
        Self { run: Summary::of(&facts), findings: causes::arrange(findings), not_checked, plots: Vec::new() }
    }
}
