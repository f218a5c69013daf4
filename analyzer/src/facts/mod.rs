//! What several rules need to know of a run, worked out once.

mod chance;
mod flow;
mod optimizer;
mod track;
mod trend;

use std::cell::OnceCell;

pub use chance::Chance;
pub use flow::Flow;
pub use optimizer::Scaling;
pub use track::Track;
pub use trend::Trend;

use crate::run::{Parameter, Run};

/// The reason that a rule gives for not judging.
pub type Lacking = String;

pub struct Facts<'a> {
    pub run: &'a Run,
    pub tracks: Vec<Track<'a>>,
    flow: OnceCell<Flow<'a>>,
}

impl<'a> Facts<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self { run, tracks: Track::all(run), flow: OnceCell::new() }
    }

    pub fn flow(&self) -> &Flow<'a> {
        self.flow.get_or_init(|| Flow::of(self.run))
    }

    /// The track that trains a parameter.
    pub fn track_of(&self, parameter: &Parameter) -> Option<&Track<'a>> {
        self.tracks
            .iter()
            .find(|track| track.parameters.iter().any(|own| std::ptr::eq(*own, parameter)))
            .or(self.tracks.first())
    }

    pub fn need_steps(&self, least: usize) -> Result<(), Lacking> {
        let most = self.tracks.iter().map(|track| track.steps.len()).max().unwrap_or(0);
        if most < least { Err(format!("it needs at least {least} steps")) } else { Ok(()) }
    }

    pub fn need_loss(&self) -> Result<(), Lacking> {
        if self.run.loss.is_empty() {
            Err("the trace has no loss: no backward pass was recorded".into())
        } else {
            Ok(())
        }
    }

    pub fn need_gradients(&self) -> Result<(), Lacking> {
        if let Some(reason) = self.run.why_unseen("gradients") {
            return Err(reason.into());
        }
        let has_any = self.run.parameters.iter().any(|parameter| !parameter.grads.is_empty());
        if has_any { Ok(()) } else { Err("the trace has no gradients of parameters".into()) }
    }

    pub fn need_updates(&self) -> Result<(), Lacking> {
        if self.run.parameters.iter().any(|parameter| !parameter.updates.is_empty()) {
            Ok(())
        } else if self.run.start.options.get("updates") == Some(&false.into()) {
            Err("the trace has no weight updates; record with updates=True".into())
        } else {
            Err(self.run.why_unseen("updates").unwrap_or("the trace has no weight updates").into())
        }
    }
}
