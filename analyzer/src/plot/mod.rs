//! The PNG plots.

mod axis;
mod batches;
mod canvas;
mod chart;
mod depth;
mod heat_map;
mod loss;
mod marks;
mod timeline;
mod updates;

use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use strum::IntoEnumIterator;

use crate::finding::Finding;
use crate::rules;
use crate::run::Run;
use canvas::Canvas;
use marks::Marks;

type Draw = fn(&Run, &Marks, &Canvas) -> Result<()>;

/// The plots that every run gets.
#[derive(Clone, Copy, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub enum Plot {
    Loss,
    GradientByDepth,
    GradientHeatMap,
    UpdateRatio,
    ActivationByDepth,
    BatchRepeats,
}

impl Plot {
    fn draw(self) -> Draw {
        match self {
            Self::Loss => loss::draw,
            Self::GradientByDepth => depth::gradients,
            Self::GradientHeatMap => heat_map::draw,
            Self::UpdateRatio => updates::draw,
            Self::ActivationByDepth => depth::activations,
            Self::BatchRepeats => batches::draw,
        }
    }
}

/// Draws every plot, and points each cause to the one that shows its evidence. One that lacks its
/// data says so, so that no stale picture stays behind.
pub fn draw_all(run: &Run, findings: &mut [Finding], folder: &Path) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder)?;
    let file = |name: &dyn Display| folder.join(format!("{name}.png"));
    for rule in rules::ALL {
        fs::remove_file(file(&rule.id)).ok();
    }
    let mut charts: BTreeMap<&str, &Finding> = BTreeMap::new();
    for finding in findings.iter().filter(|finding| finding.caused_by.is_none() && finding.chart.is_some()) {
        charts.entry(finding.rule).or_insert(finding);
    }
    let marks = &Marks::new(run, findings);
    let paint = |path: PathBuf, draw: &dyn Fn(&Canvas) -> Result<()>| canvas::paint(&path, draw).map(|()| path);
    let paths = std::thread::scope(|scope| {
        let own = charts.iter().map(|(rule, finding)| {
            scope.spawn(move || paint(file(rule), &|canvas| chart::draw(run, finding, marks, canvas)))
        });
        let usual =
            Plot::iter().map(|plot| scope.spawn(move || paint(file(&plot), &|canvas| plot.draw()(run, marks, canvas))));
        let drawing: Vec<_> = own.chain(usual).collect();
        drawing
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| anyhow::bail!("a plot could not be drawn")))
            .collect::<Result<_>>()
    })?;
    let mut shown = HashSet::new();
    for finding in findings.iter_mut().filter(|finding| finding.caused_by.is_none()) {
        let has_own = finding.chart.is_some() && shown.insert(finding.rule);
        finding.plot =
            if has_own { Some(file(&finding.rule)) } else { rules::by_id(finding.rule).map(|rule| file(&rule.plot)) };
    }
    Ok(paths)
}
