//! Whether a trace has what a rule needs, and how to get it if not.

use serde::Serialize;
use serde::de::DeserializeOwned;
use traintape_schemas::column::{DETAIL, INDEX, ROLE, SAMPLES};

use super::Facts;
use crate::support::words::{counted, listed};

/// The reason that a rule gives for not judging.
pub type Lacking = String;

pub const NO_BATCHES: &str = "the trace has no batches; say what they are with tape.batch(inputs, targets)";

pub const NO_PRIVATE_FILE: &str = "it needs the trace's .private file, which stays where the run was recorded; run `analyze` or `analyze share` there";

impl Facts<'_> {
    pub fn need_steps(&self, least: usize) -> Result<(), Lacking> {
        let most = self.tracks.iter().map(|track| track.steps.len()).max().unwrap_or(0);
        if most < least { Err(format!("it needs at least {}", counted(least, "step"))) } else { Ok(()) }
    }

    fn need(&self, is_there: bool, reason: &str, with_tch: &str) -> Result<(), Lacking> {
        if is_there { Ok(()) } else { Err(if self.run.is_from_tch() { with_tch } else { reason }.into()) }
    }

    pub fn need_columns<'c>(&self, columns: impl IntoIterator<Item = &'c &'c str>) -> Result<(), Lacking> {
        let columns: Vec<_> = columns.into_iter().collect();
        match &self.run.absent_columns.iter().filter(|name| columns.contains(name)).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [name] => Err(format!("the trace lacks the column {name}")),
            names => Err(format!("the trace lacks the columns {}", listed(names))),
        }
    }

    /// They are written once, so a trace that was cut down to later steps has none.
    pub fn need_descriptions(&self) -> Result<(), Lacking> {
        let parameters = &self.run.parameters;
        let has_any = parameters.iter().any(|parameter| !parameter.descriptions.is_empty())
            || (parameters.is_empty() && !self.run.descriptions.is_empty());
        let reason = "the trace lacks the `tensor` rows that describe its tensors at their first step";
        self.need(has_any, reason, reason)
    }

    /// The level of chance rests on the shapes of a loss function's operands, or on the targets' type.
    pub fn need_columns_for_chance(&self) -> Result<(), Lacking> {
        let could_have_one = self.run.passes.iter().any(|pass| !pass.criteria.is_empty() || !pass.targets.is_empty());
        if could_have_one { self.need_columns(&[INDEX, ROLE, DETAIL]) } else { Ok(()) }
    }

    pub fn need_ranks(&self) -> Result<(), Lacking> {
        let reason = "the trace is of one rank; give all files of a distributed run, or their folder";
        self.need(self.ranks.len() > 1, reason, reason)
    }

    pub fn need_batches(&self) -> Result<(), Lacking> {
        let has_any = self.run.training_passes().any(|pass| !pass.inputs.is_empty());
        self.need(has_any, NO_BATCHES, "the trace has no batches; say what they are with recorder.batch(...)")
    }

    /// What `count` finds in the samples' fingerprints, or what a bundle says that it found.
    pub fn counted<T: Serialize + DeserializeOwned>(&self, of: &str, count: impl FnOnce() -> T) -> Result<T, Lacking> {
        self.run.notes.counted(of, count).ok_or_else(|| self.why_no_samples())
    }

    pub fn why_no_samples(&self) -> Lacking {
        let is_keyed = self.run.passes.iter().flat_map(|pass| &pass.inputs).any(|tensor| tensor.is_keyed);
        let otherwise =
            || self.need_columns(&[SAMPLES]).err().unwrap_or("the trace has no samples' fingerprints".into());
        if is_keyed { NO_PRIVATE_FILE.into() } else { otherwise() }
    }

    pub fn need_criteria(&self) -> Result<(), Lacking> {
        let has_any = self.run.training_passes().flat_map(|pass| &pass.criteria).any(|call| call.prediction.is_some());
        let reason = "no loss function was seen; use one of torch.nn or torch.nn.functional, outside compiled code";
        self.need(
            has_any,
            reason,
            "no loss function was seen; use the recorder's, such as recorder.cross_entropy_for_logits(...)",
        )
    }

    pub fn need_activations(&self) -> Result<(), Lacking> {
        let has_any = self.flow().leaves.iter().any(|leaf| !leaf.is_empty())
            || (self.run.modules.len() == 1 && !self.run.sites.is_empty());
        let reason = self.run.why_unseen("activations").unwrap_or("the trace has no activations of layers");
        self.need(has_any, reason, "the trace has no activations; wrap layers with recorder.layer(...)")
    }

    pub fn need_backward_norms(&self) -> Result<(), Lacking> {
        self.need_gradients()?;
        let reason = "the trace has no gradient norms around backward passes";
        self.need(
            self.run.backwards.iter().any(|backward| !backward.norms.is_empty()),
            reason,
            "no backward pass was seen; use optimizer.backward(&loss)",
        )
    }

    pub fn need_loss(&self) -> Result<(), Lacking> {
        if self.run.loss.is_empty() {
            Err("the trace has no loss: no backward pass was recorded".into())
        } else {
            Ok(())
        }
    }

    pub fn need_gradients(&self) -> Result<(), Lacking> {
        if let Some(reason) = self.run.why_unseen("parameters") {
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
            Err(self
                .run
                .why_unseen("updates")
                .or(self.run.why_unseen("parameters"))
                .unwrap_or("the trace has no weight updates")
                .into())
        }
    }
}
