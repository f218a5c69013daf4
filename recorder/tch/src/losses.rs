//! Loss functions that say what they were given. tch's own have no hook.

use tch::{Reduction, TchError, Tensor};
use traintape_core::Place;
use traintape_schemas::detail;
use traintape_schemas::signals::{DISTINCT_TARGETS, TARGET_ENTROPY, VALID_TARGETS};

use crate::Recorder;
use crate::libtorch::{Form, form, is_grad_enabled};
use crate::session::State;

/// The target that tch's classification losses ignore.
const IGNORED: i64 = -100;

impl Recorder {
    /// `logits.cross_entropy_for_logits(targets)`, recorded.
    pub fn cross_entropy_for_logits(&self, logits: &Tensor, targets: &Tensor) -> Tensor {
        self.criterion("cross_entropy", logits.cross_entropy_for_logits(targets), [logits, targets], Reduction::Mean)
    }

    /// `log_probabilities.nll_loss(targets)`, recorded.
    pub fn nll_loss(&self, log_probabilities: &Tensor, targets: &Tensor) -> Tensor {
        self.criterion("nll_loss", log_probabilities.nll_loss(targets), [log_probabilities, targets], Reduction::Mean)
    }

    /// `predictions.mse_loss(targets, reduction)`, recorded.
    pub fn mse_loss(&self, predictions: &Tensor, targets: &Tensor, reduction: Reduction) -> Tensor {
        self.criterion("mse_loss", predictions.mse_loss(targets, reduction), [predictions, targets], reduction)
    }

    /// `logits.binary_cross_entropy_with_logits(targets, None, None, reduction)`, recorded.
    pub fn binary_cross_entropy_with_logits(&self, logits: &Tensor, targets: &Tensor, reduction: Reduction) -> Tensor {
        let loss = logits.binary_cross_entropy_with_logits::<Tensor>(targets, None, None, reduction);
        self.criterion("binary_cross_entropy_with_logits", loss, [logits, targets], reduction)
    }

    /// Records any other loss function's result with its prediction and target, and returns it.
    /// `function` is PyTorch's name for it, such as `huber_loss`.
    pub fn criterion(
        &self,
        function: &str,
        loss: Tensor,
        [prediction, target]: [&Tensor; 2],
        reduction: Reduction,
    ) -> Tensor {
        let session = &self.session;
        let is_over_classes =
            ["cross_entropy", "nll_loss"].contains(&function) && matches!(target.f_kind(), Ok(tch::Kind::Int64));
        let observe = |state: &mut State| -> Result<(), TchError> {
            let pass = session.pass_of_loss(state, is_grad_enabled())?;
            let how = detail::Criterion {
                reduction: Some(format!("{reduction:?}").to_lowercase()),
                ignore_index: is_over_classes.then_some(IGNORED),
                ..detail::Criterion::default()
            };
            let operands = [
                pass.is_detailed().then(|| state.meter.tensor(prediction)).transpose()?,
                Some(state.meter.tensor(target)?),
            ];
            session.core.criterion(&pass, function, &how, state.meter.tensor(&loss)?, operands);
            state.has_seen_criterion = true;
            if is_over_classes
                && form(prediction) == Form::Strided
                && let Some(&classes) = prediction.size().get(1)
            {
                let tally = state.meter.classes(target, classes, IGNORED)?;
                for (signal, reading) in [VALID_TARGETS, DISTINCT_TARGETS, TARGET_ENTROPY].into_iter().zip(tally) {
                    session.core.signal(signal, Place::Pass(&pass), reading).expect("it is a signal of passes");
                }
            }
            Ok(())
        };
        session.observe(observe);
        loss
    }
}
