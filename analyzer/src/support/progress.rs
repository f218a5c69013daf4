//! A bar on a terminal, once the work has taken a second.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::guard;

const TICK: Duration = Duration::from_millis(100);
/// It counts from the start of the analysis, so that the stages of a long one follow on at once.
const DELAY: Duration = Duration::from_secs(1);

/// It clears itself when dropped.
pub struct Progress {
    bar: ProgressBar,
    /// The thread that draws it, which ends when the sender is dropped.
    painter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Progress {
    pub fn new(stage: &'static str, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%");
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_message(stage);
        let shown_from = guard::began().unwrap_or_else(Instant::now) + DELAY;
        let (painted, (sender, dropped)) = (bar.clone(), mpsc::channel());
        let paint = move || {
            let lasts = |time| dropped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if lasts(shown_from.saturating_duration_since(Instant::now())) {
                painted.set_draw_target(ProgressDrawTarget::stderr());
                painted.tick();
                while lasts(TICK) {
                    painted.tick();
                }
                painted.finish_and_clear();
            }
        };
        let painter = io::stderr().is_terminal().then(|| thread::Builder::new().spawn(paint).ok()).flatten();
        Self { bar, painter: painter.map(|painter| (sender, painter)) }
    }

    pub fn advance(&self, count: u64) {
        self.bar.inc(count);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((sender, painter)) = self.painter.take() {
            drop(sender);
            painter.join().ok();
        }
    }
}
