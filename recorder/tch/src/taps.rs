//! Gradients at activations. tch has no hooks, so a leaf of zeros is added to the activation,
//! and the ordinary backward pass leaves the gradient on that leaf.

use tch::{TchError, Tensor};
use traintape_core::{Pass, Site};

/// Passes that may still await a backward. Older ones are given up, so that evaluating without
/// `no_grad` does not pile up leaves.
const MOST_OPEN_PASSES: u64 = 64;

/// The tensor plus a leaf, and that leaf. `None` if no gradient can reach the tensor, or if the sum
/// is laid out otherwise, which could send it to other kernels and change the result's bits.
pub(crate) fn with_leaf(tensor: &Tensor) -> Result<Option<(Tensor, Tensor)>, TchError> {
    if !tensor.requires_grad() || tensor.is_sparse() {
        return Ok(None);
    }
    // Negative zero, since adding it changes no number, not even a zero's sign. Expanded, so that
    // it takes no memory.
    let zero = Tensor::f_full([0; 0], -0.0, (tensor.kind(), tensor.device()))?;
    let leaf = zero.f_expand(tensor.size(), false)?.f_detach()?.f_set_requires_grad(true)?;
    let sum = tensor.f_add(&leaf)?;
    Ok((sum.requires_grad() && sum.stride() == tensor.stride()).then_some((sum, leaf)))
}

/// The gradient that has reached a leaf, if any has.
pub(crate) fn gradient(leaf: &Tensor) -> Option<Tensor> {
    Some(leaf.grad()).filter(Tensor::defined)
}

pub(crate) struct Tapped {
    pub leaf: Tensor,
    pub pass: Pass,
    pub sites: Vec<Site>,
}

#[derive(Default)]
pub(crate) struct Taps {
    open: Vec<Tapped>,
    /// What the last tap returned, which is often the next layer's input.
    last: Option<Tensor>,
}

impl Taps {
    /// The tensor to go on with, or `None` if it cannot be tapped.
    pub fn tap(&mut self, tensor: &Tensor, site: Site) -> Result<Option<Tensor>, TchError> {
        let Some((sum, leaf)) = with_leaf(tensor)? else { return Ok(None) };
        let stale = self.open.partition_point(|tapped| tapped.pass.id() + MOST_OPEN_PASSES < site.pass.id());
        self.open.drain(..stale);
        self.open.push(Tapped { leaf, pass: site.pass.clone(), sites: vec![site] });
        self.last = Some(sum.shallow_clone());
        Ok(Some(sum))
    }

    /// Adds the site to the last tap, if that tap made this very tensor.
    pub fn share(&mut self, tensor: &Tensor, site: &Site) -> bool {
        let is_last = |last: &Tensor| tensor.requires_grad() && crate::batch::is_same_view(last, tensor);
        let shared = self.open.last_mut().filter(|_| self.last.as_ref().is_some_and(is_last));
        shared.map(|tapped| tapped.sites.push(site.clone())).is_some()
    }

    /// The taps that a backward pass has reached, with their gradients, last layer first.
    pub fn take_reached(&mut self) -> Vec<(Tapped, Tensor)> {
        self.last = None;
        let reached: Vec<_> = self.open.extract_if(.., |tapped| gradient(&tapped.leaf).is_some()).collect();
        reached.into_iter().rev().filter_map(|tapped| gradient(&tapped.leaf).map(|found| (tapped, found))).collect()
    }
}
