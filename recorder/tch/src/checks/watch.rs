//! Runs a model for a check: its layers report here and not to their recorder, and its buffers
//! are put back afterwards.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};

use tch::nn::VarStore;
use tch::{TchError, Tensor};

pub(super) struct Call {
    pub layer: String,
    pub input: Tensor,
    pub output: Tensor,
}

thread_local! {
    static CALLS: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) };
}

pub(crate) fn is_on() -> bool {
    CALLS.with_borrow(Option::is_some)
}

pub(super) fn copy(tensor: &Tensor) -> Result<Tensor, TchError> {
    let mut copy = tensor.f_empty_like()?;
    copy.f_copy_(tensor).map(|()| copy)
}

/// A copy of a tensor that a later operation in place would change. With a graph, it is the
/// tensor itself that the gradient comes to.
pub(crate) fn keep(tensor: &Tensor) -> Tensor {
    let copy = (!tensor.requires_grad()).then(|| copy(tensor).ok());
    copy.flatten().unwrap_or_else(|| tensor.shallow_clone())
}

pub(crate) fn report(layer: &str, input: Tensor, output: &Tensor) {
    let call = Call { layer: layer.into(), input, output: keep(output) };
    CALLS.with_borrow_mut(|calls| calls.as_mut().map(|calls| calls.push(call)));
}

/// Ends the watch even if the model panics.
struct Watch;

impl Drop for Watch {
    fn drop(&mut self) {
        CALLS.set(None);
    }
}

/// What `forward` returns, and its layers' calls in the order in which they ended.
pub(super) fn calls_of<T>(forward: impl FnOnce() -> T) -> (T, Vec<Call>) {
    CALLS.set(Some(Vec::new()));
    let _watch = Watch;
    (forward(), CALLS.take().unwrap_or_default())
}

pub(super) fn keeping_buffers<T>(stores: &[&VarStore], run: impl FnOnce() -> T) -> Result<T, TchError> {
    let buffers =
        stores.iter().flat_map(|store| store.variables().into_values()).filter(|tensor| !tensor.requires_grad());
    let saved: Vec<_> = buffers.map(|buffer| Ok((copy(&buffer)?, buffer))).collect::<Result<_, TchError>>()?;
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    for (copy, mut buffer) in saved {
        // Only where needed, since writing to it would invalidate a graph that is still to be used.
        if !buffer.f_equal(&copy)? {
            buffer.f_copy_(&copy)?;
        }
    }
    Ok(result.unwrap_or_else(|panic| panic::resume_unwind(panic)))
}
