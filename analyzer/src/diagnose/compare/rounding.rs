//! Tells a change of the program from rounding errors that grow.
//!
//! No one tolerance can: Adam turns the rounding errors of a gradient that should be 0 into whole
//! updates, and a ReLU that switches makes a gradient jump. The loss feels neither at once. So a
//! difference counts if it is there in the first step's passes, or if the loss jumps with it.

use std::collections::{BTreeMap, HashMap, HashSet};

use traintape_schemas::{Kind, name};

use super::Cause;
use super::pairs::{Pair, Walk};
use crate::model::Run;

/// Other kernels on the same inputs differ by less than this in float32.
pub const ROUNDING: f64 = 1e-5;
pub const TOLERANCE: f64 = 1e-3;
/// Growing errors take several steps to grow by these factors, in the loss and in a tensor.
const LOSS_JUMP: f64 = 100.0;
const TENSOR_JUMP: f64 = 30.0;
/// One unit that switches changes a gradient, and the update after it, by less than this.
const SWITCH: f64 = 0.1;

pub fn is_loss(pair: &Pair) -> bool {
    (pair.kind, pair.name) == (Kind::Scalar, name::LOSS)
}

pub struct Growth<'a> {
    first_step: u64,
    /// The steps at which the loss jumps, and those whose updates led there.
    jumps: HashSet<u64>,
    /// The largest distance of each tensor before the first of those.
    before: HashMap<(Kind, &'a str), f64>,
}

impl<'a> Growth<'a> {
    /// `losses` has the distance of each step's loss; `None` if there is none.
    pub fn of(ranks: &[[&'a Run; 2]], losses: &BTreeMap<u64, Pair>) -> Option<Self> {
        let first_step = *losses.keys().next()?;
        let (mut jumps, mut largest) = (HashSet::new(), ROUNDING / LOSS_JUMP);
        for (step, loss) in losses {
            if loss.gap.distance > LOSS_JUMP * largest {
                jumps.extend([step.saturating_sub(1), *step]);
            }
            largest = largest.max(loss.gap.distance);
        }
        let mut before: HashMap<_, f64> = HashMap::new();
        if let Some(first_jump) = jumps.iter().min() {
            let mut add = |pair: Pair<'a>| {
                let largest = before.entry((pair.kind, pair.name)).or_default();
                *largest = largest.max(if pair.step < *first_jump { pair.gap.distance } else { 0.0 });
            };
            ranks.iter().for_each(|runs| Walk::over(*runs, &mut add));
        }
        Some(Self { first_step, jumps, before })
    }

    /// The largest distance that rounding explains.
    pub fn limit(&self, pair: &Pair) -> f64 {
        let is_forward = matches!(pair.kind, Kind::Batch | Kind::Input | Kind::Output | Kind::Criterion | Kind::Scalar);
        let least = if is_forward { TOLERANCE } else { SWITCH };
        let is_after_an_update = pair.is_evaluation || matches!(pair.kind, Kind::Weight | Kind::Update | Kind::Buffer);
        if pair.cause != Cause::Computation {
            TOLERANCE
        } else if pair.step == self.first_step && !is_after_an_update {
            least
        } else if self.jumps.contains(&pair.step) {
            least.max(TENSOR_JUMP * self.before.get(&(pair.kind, pair.name)).copied().unwrap_or(0.0))
        } else {
            f64::INFINITY
        }
    }
}
