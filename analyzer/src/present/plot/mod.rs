//! The PNG plots.

mod axis;
mod batches;
mod canvas;
mod chart;
mod depth;
mod heat_map;
mod loss;
mod marks;
mod overlay;
mod timeline;
mod updates;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use strum::IntoEnumIterator;

use crate::diagnose::finding::Finding;
use crate::diagnose::rules;
use crate::model::Run;
use crate::support::guard;
use canvas::Canvas;
use marks::Marks;
pub use overlay::draw_both;

/// Follows a rule's id in the name of a picture of steps that a rollback discarded.
const DISCARDED: &str = "-discarded";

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

/// A plot as a PNG.
pub struct Picture {
    /// A plot's or a rule's, and never a name from a trace.
    pub name: String,
    pub png: Vec<u8>,
}

impl Picture {
    pub fn file_name(&self) -> String {
        format!("{}.png", self.name)
    }
}

type Sketch<'a> = (String, Box<dyn Fn(&Canvas) -> Result<()> + Send + 'a>);

fn paint_all(sketches: Vec<Sketch>) -> Result<Vec<Picture>> {
    std::thread::scope(|scope| {
        let paint = |(name, draw): Sketch| {
            let png = guard::caught(|| canvas::paint(draw)).with_context(|| format!("drawing {name} broke off"))?;
            Ok(Picture { name, png: png? })
        };
        let painting: Vec<_> = sketches.into_iter().map(|sketch| scope.spawn(move || paint(sketch))).collect();
        painting.into_iter().map(|thread| thread.join().ok().context("drawing broke off")?).collect()
    })
}

fn draw_discarded(abandoned: &Run, finding: &Finding, canvas: &Canvas) -> Result<()> {
    let marks = &Marks::new(abandoned, [finding]);
    match rules::by_id(finding.rule).filter(|_| finding.chart.is_none()) {
        Some(rule) => rule.plot.draw()(abandoned, marks, canvas),
        None => chart::draw(abandoned, finding, marks, canvas),
    }
}

/// Draws every plot, and points each cause to the one that shows its evidence. One that lacks its
/// data says so, so that no stale picture stays behind.
pub fn draw_all(run: &Run, findings: &mut [Finding]) -> Result<Vec<Picture>> {
    let mut own_names = HashSet::new();
    for finding in findings.iter_mut().filter(|finding| finding.caused_by.is_none()) {
        finding.picture = match &finding.discarded {
            // The usual plots are of the steps that were kept.
            Some(_) => Some(format!("{}{DISCARDED}", finding.rule)).filter(|name| own_names.insert(name.clone())),
            None if finding.chart.is_some() && own_names.insert(finding.rule.into()) => Some(finding.rule.into()),
            None => rules::by_id(finding.rule).map(|rule| rule.plot.to_string()),
        };
    }
    let marks = &Marks::new(run, findings.iter().filter(|finding| finding.discarded.is_none()));
    let own = findings.iter().filter_map(|finding| -> Option<Sketch> {
        let name = finding.picture.clone().filter(|name| own_names.contains(name))?;
        let draw = move |canvas: &Canvas| match &finding.discarded {
            Some(discarded) => draw_discarded(&discarded.run, finding, canvas),
            None => chart::draw(run, finding, marks, canvas),
        };
        Some((name, Box::new(draw)))
    });
    let usual = Plot::iter()
        .map(|plot| -> Sketch { (plot.to_string(), Box::new(move |canvas| plot.draw()(run, marks, canvas))) });
    paint_all(own.chain(usual).collect())
}

/// Writes the pictures into a folder, and returns their files.
pub fn save(pictures: &[Picture], folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::create_dir_all(folder)?;
    // An earlier report's evidence would pass for this one's.
    for rule in rules::ALL {
        for suffix in ["", DISCARDED] {
            fs::remove_file(folder.join(format!("{}{suffix}.png", rule.id))).ok();
        }
    }
    let save = |picture: &Picture| {
        let path = folder.join(picture.file_name());
        fs::write(&path, &picture.png).map(|()| path)
    };
    pictures.iter().map(save).collect()
}
