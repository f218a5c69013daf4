//! What tch lacks of libtorch: hooks on gradients, the gradient mode, a tensor's identity and
//! layout, weak references, free memory, CUDA streams, and a wait for a device that does not panic.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};

use tch::{Device, TchError, Tensor};
use torch_sys::C_tensor;
use traintape_core::cuda::{Storage, Stream};
use traintape_core::room;

type Listener = Box<dyn Fn(&Tensor) + Send + Sync>;

unsafe extern "C" {
    safe fn traintape_is_grad_enabled() -> bool;
    fn traintape_identity(tensor: *const C_tensor) -> *const c_void;
    fn traintape_form(tensor: *const C_tensor) -> Form;
    fn traintape_weak(tensor: *const C_tensor, to_storage: bool) -> *mut c_void;
    fn traintape_release_weak(weak: *mut c_void);
    fn traintape_storage(tensor: *const C_tensor, found: &mut [u64; 3]);
    safe fn traintape_cuda_stream(index: i64, handle: &mut usize) -> bool;
    safe fn traintape_synchronize(cuda_index: i64) -> bool;
    safe fn traintape_free_bytes(is_cuda: bool, index: i64) -> i64;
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

/// How a tensor holds its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(dead_code, reason = "the C++ makes them")]
pub(crate) enum Form {
    Strided = 0,
    Mkldnn = 1,
    SparseCoordinates = 2,
    /// CSR and its like.
    SparseCompressed = 3,
    /// Undefined, nested, or without values.
    Unreadable = 4,
}

pub(crate) fn form(tensor: &Tensor) -> Form {
    // SAFETY: the pointer is to a live tensor, and the result is one of the enum's numbers.
    unsafe { traintape_form(tensor.as_ptr()) }
}

/// Recognises a tensor or its storage later on, without keeping its memory or its graph alive.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Weak(*mut c_void);

// SAFETY: libtorch counts references atomically, and nothing else is done with the pointer.
unsafe impl Send for Weak {}

impl Weak {
    pub fn to_tensor(tensor: &Tensor) -> Option<Self> {
        // SAFETY: the pointer is to a live, defined tensor.
        tensor.defined().then(|| Self(unsafe { traintape_weak(tensor.as_ptr(), false) }))
    }

    pub fn to_storage(tensor: &Tensor) -> Option<Self> {
        // SAFETY: the pointer is to a live tensor that has a storage.
        (form(tensor) == Form::Strided).then(|| Self(unsafe { traintape_weak(tensor.as_ptr(), true) }))
    }

    pub fn is(&self, tensor: &Tensor) -> bool {
        self.0.addr() == identity(tensor)
    }
}

impl Drop for Weak {
    fn drop(&mut self) {
        // SAFETY: it is a weak reference, and is released once.
        unsafe { traintape_release_weak(self.0) }
    }
}

/// A strided tensor's storage, and its offset there in elements.
pub(crate) fn storage(tensor: &Tensor) -> Option<(Storage, usize)> {
    let mut found = [0; 3];
    // SAFETY: the pointer is to a live tensor that has a storage.
    (form(tensor) == Form::Strided).then(|| unsafe { traintape_storage(tensor.as_ptr(), &mut found) })?;
    let [address, bytes, offset] = found;
    Some((Storage { address, bytes: bytes as usize }, offset as usize))
}

/// Where a CUDA device's next op would run.
pub(crate) fn current_stream(device: Device) -> Option<Stream> {
    let (Device::Cuda(device), mut handle) = (device, 0) else { return None };
    traintape_cuda_stream(device as i64, &mut handle).then_some(Stream { device, handle })
}

/// Waits for all the work on a CUDA device.
pub(crate) fn synchronize(cuda_index: usize) -> Result<(), TchError> {
    let is_sound = traintape_synchronize(cuda_index as i64);
    is_sound.then_some(()).ok_or_else(|| TchError::Torch("the CUDA device has failed".into()))
}

/// `None` if the system does not tell.
pub(crate) fn free_bytes(device: Device) -> Option<u64> {
    match device {
        Device::Cpu => room::free_host_bytes(),
        Device::Cuda(index) => traintape_free_bytes(true, index as i64).try_into().ok(),
        Device::Mps => traintape_free_bytes(false, 0).try_into().ok(),
        Device::Vulkan => None,
    }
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
