//! A bar on a terminal, once loading has taken a second.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const QUIET: Duration = Duration::from_secs(1);

/// It clears itself when dropped.
pub struct Progress {
    bar: ProgressBar,
    began: Option<Instant>,
}

impl Progress {
    pub fn new(rows: u64) -> Self {
        let style = ProgressStyle::with_template("reading {wide_bar} {percent}%")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(Some(rows), ProgressDrawTarget::hidden());
        Self { bar: bar.with_style(style).with_finish(ProgressFinish::AndClear), began: Some(Instant::now()) }
    }

    pub fn advance(&mut self, rows: usize) {
        if self.began.take_if(|began| began.elapsed() > QUIET).is_some() {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(rows as u64);
    }
}
