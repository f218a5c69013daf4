//! Measures and fingerprints batches.

use std::collections::HashMap;

use tch::{TchError, Tensor};
use traintape_core::BatchTensor;
use traintape_schemas::Role;

use crate::measure::Meter;

/// tch shows no tensor's identity; the same memory, seen the same way, comes closest.
pub(crate) fn is_same_view(left: &Tensor, right: &Tensor) -> bool {
    !left.is_sparse()
        && !right.is_sparse()
        && (left.data_ptr(), left.size(), left.stride()) == (right.data_ptr(), right.size(), right.stride())
}

/// Whether a tensor is cut from a larger one, as a mini-batch is from a data set.
fn is_slice(tensor: &Tensor) -> bool {
    tensor.f_as_strided([tensor.numel() as i64 + 1], [1], 0).is_ok()
}

#[derive(Default)]
pub(crate) struct Batches {
    /// Held so that their memory cannot be handed to a new batch, which would then look reused.
    last: HashMap<(&'static str, usize, bool), Tensor>,
}

impl Batches {
    /// `training` keeps an evaluation's batches from hiding that the training batch is reused.
    pub fn measure(
        &mut self,
        meter: &mut Meter,
        part: &'static str,
        tensors: &[&Tensor],
        training: bool,
    ) -> Result<Vec<BatchTensor>, TchError> {
        let mut measured = Vec::new();
        for (index, &tensor) in tensors.iter().enumerate() {
            let last = self.last.insert((part, index, training), tensor.f_detach()?);
            let is_reused = last.is_some_and(|last| is_same_view(&last, tensor) && !is_slice(tensor));
            let role = if tensor.requires_grad() { Some(Role::Computed) } else { is_reused.then_some(Role::Reused) };
            measured.push(BatchTensor { reading: meter.tensor(tensor)?, samples: meter.samples(tensor)?, role });
        }
        Ok(measured)
    }
}
