//! What tch lacks of libtorch: hooks on gradients, the gradient mode, and a tensor's identity.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

type Listener = Box<dyn Fn(&Tensor) + Send + Sync>;

unsafe extern "C" {
    safe fn traintape_is_grad_enabled() -> bool;
    fn traintape_identity(tensor: *const C_tensor) -> *const c_void;
    fn traintape_version(tensor: *const C_tensor) -> i64;
    fn traintape_on_gradient(
        tensor: *const C_tensor,
        listener: *mut c_void,
        call: unsafe extern "C" fn(*mut c_void, *const C_tensor),
        release: unsafe extern "C" fn(*mut c_void),
    ) -> bool;
}

pub(crate) fn is_grad_enabled() -> bool {
    traintape_is_grad_enabled()
}

/// The same for a tensor and its shallow clones, for as long as one of them lives.
pub(crate) fn identity(tensor: &Tensor) -> usize {
    // SAFETY: the pointer is to a live tensor.
    unsafe { traintape_identity(tensor.as_ptr()) }.addr()
}

/// Counts a tensor's changes in place. Inference tensors keep no count.
pub(crate) fn version(tensor: &Tensor) -> Option<u64> {
    // SAFETY: the pointer is to a live tensor.
    unsafe { traintape_version(tensor.as_ptr()) }.try_into().ok()
}

/// Calls `listener` with the gradient at a computed tensor, in each backward pass that reaches it,
/// on whichever thread that runs.
pub(crate) fn on_gradient(tensor: &Tensor, listener: impl Fn(&Tensor) + Send + Sync + 'static) -> Result<(), TchError> {
    unsafe extern "C" fn call(listener: *mut c_void, gradient: *const C_tensor) {
        // SAFETY: the listener has not been released, and the gradient lives for the whole call.
        let (listener, gradient) =
            unsafe { (&*listener.cast::<Listener>(), Tensor::clone_from_ptr(gradient.cast_mut())) };
        // A panic must not cross into C++.
        panic::catch_unwind(AssertUnwindSafe(|| listener(&gradient))).ok();
    }
    unsafe extern "C" fn release(listener: *mut c_void) {
        // SAFETY: it is the box below, and is released once.
        drop(unsafe { Box::from_raw(listener.cast::<Listener>()) });
    }
    let listener: Box<Listener> = Box::new(Box::new(listener));
    // SAFETY: the pointer is to a live tensor, and the two functions read the listener as what it is.
    let is_hooked = unsafe { traintape_on_gradient(tensor.as_ptr(), Box::into_raw(listener).cast(), call, release) };
    is_hooked.then_some(()).ok_or_else(|| TchError::Torch("this tensor takes no hook".into()))
}
