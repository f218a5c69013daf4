//! What an optimizer makes of a gradient.

use traintape_schemas::roles::OptimizerFamily;

use crate::model::{Parameter, Point, Run};

/// The usual epsilon of adaptive optimizers. A user's own is not trusted: it may be the fault.
const EPSILON: f64 = 1e-8;

/// A gradient this many times its weight makes SGD overwrite the weight at an ordinary learning rate.
pub const OVERWRITING_GRADIENT: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// The update is the rate times the gradient, as in SGD or a loop by hand.
    Proportional,
    /// Each element moves by about the rate, whatever the gradient's size, as in Adam.
    Normalised,
    Unknown,
}

impl Scaling {
    pub fn of(run: &Run, parameter: &Parameter) -> Self {
        match run.family_of(parameter) {
            Some(OptimizerFamily::Sgd) => Self::Proportional,
            Some(OptimizerFamily::Adam | OptimizerFamily::Rmsprop | OptimizerFamily::Lion) => Self::Normalised,
            None if run.optimizers.is_empty() => Self::Proportional,
            _ => Self::Unknown,
        }
    }

    /// Roughly the norm of the update that a rate and a gradient should give.
    pub fn expected_update(self, rate: f64, gradient: &Point) -> Option<f64> {
        match self {
            Self::Proportional => Some(rate * gradient.l2),
            Self::Normalised => {
                let moving = gradient.count().saturating_sub(gradient.zeros) as f64;
                Some(rate * moving.sqrt() * gradient.rms() / (gradient.rms() + EPSILON))
            }
            Self::Unknown => None,
        }
    }
}
