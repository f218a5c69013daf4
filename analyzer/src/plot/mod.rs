//! The PNG plots.

mod axis;
mod batches;
mod canvas;
mod depth;
mod heat_map;
mod loss;
mod marks;
mod timeline;
mod updates;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::finding::Finding;
use crate::run::Run;
use canvas::Canvas;
use marks::Marks;

type Draw = fn(&Run, &Marks, &Canvas) -> Result<()>;

const PLOTS: [(&str, Draw); 6] = [
    ("loss.png", loss::draw),
    ("gradient-by-depth.png", depth::gradients),
    ("gradient-heat-map.png", heat_map::draw),
    ("update-ratio.png", updates::draw),
    ("activation-by-depth.png", depth::activations),
    ("batch-repeats.png", batches::draw),
];

/// Draws every plot. One that lacks its data says so, so that no stale picture stays behind.
pub fn draw_all(run: &Run, findings: &[Finding], folder: &Path) -> Result<Vec<PathBuf>> {
    fs::create_dir_all(folder)?;
    let marks = Marks::new(run, findings);
    let draw = |&(name, draw): &(&str, Draw)| {
        let path = folder.join(name);
        canvas::paint(&path, |canvas| draw(run, &marks, canvas)).map(|()| path)
    };
    std::thread::scope(|scope| {
        let drawing: Vec<_> = PLOTS.iter().map(|plot| scope.spawn(|| draw(plot))).collect();
        drawing
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| anyhow::bail!("a plot could not be drawn")))
            .collect()
    })
}
