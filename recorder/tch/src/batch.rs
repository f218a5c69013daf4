//! Measures and fingerprints batches.

use std::collections::HashMap;

use tch::{TchError, Tensor};
use traintape_core::BatchTensor;
use traintape_schemas::Role;

use crate::libtorch::Weak;
use crate::measure::Meter;

/// A tensor's memory, and how it is seen. It does not keep that memory alive.
#[derive(PartialEq)]
pub(crate) struct View(Weak, usize, Vec<i64>, Vec<i64>);

impl View {
    /// `None` unless it is strided.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        Some(Self(Weak::to_storage(tensor)?, tensor.data_ptr().addr(), tensor.size(), tensor.stride()))
    }
}

/// Whether a tensor is cut from a larger one, as a mini-batch is from a data set.
fn is_slice(tensor: &Tensor) -> bool {
    tensor.f_as_strided([tensor.numel() as i64 + 1], [1], 0).is_ok()
}

#[derive(Default)]
pub(crate) struct Batches {
    last: HashMap<(&'static str, usize, bool), Option<View>>,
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
            let last = self.last.insert((part, index, training), View::of(tensor)).flatten();
            let is_reused = last.is_some() && last == View::of(tensor) && !is_slice(tensor);
            let role = if tensor.requires_grad() { Some(Role::Computed) } else { is_reused.then_some(Role::Reused) };
            measured.push(BatchTensor { reading: meter.tensor(tensor)?, samples: meter.samples(tensor)?, role });
        }
        Ok(measured)
    }
}
