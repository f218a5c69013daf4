//! Hands PyTorch's CUDA tensors to the core's kernel.
//!
//! The GIL is released around each launch, as PyTorch does: a launch blocks while the device's queue is full.
#![allow(unsafe_code)]

use std::path::PathBuf;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use strum::IntoEnumIterator;
use traintape_core::cuda::{self, DType, Storage, Stream, Tensor};

use crate::measure::Reading;
use crate::strided::Strided;

struct Setup {
    driver: PathBuf,
    /// Gives the raw handle of a device's current stream.
    current_stream: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

static SETUP: PyOnceLock<Setup> = PyOnceLock::new();

/// Lets the kernel take CUDA tensors. It loads nothing yet. Only the first call counts.
#[pyfunction]
pub fn enable_cuda(py: Python<'_>, driver: Option<PathBuf>, current_stream: Py<PyAny>) -> PyResult<()> {
    let torch = py.import("torch")?;
    let known = |dtype: DType| Some((torch.getattr(<&str>::from(dtype)).ok()?.unbind(), dtype));
    let (driver, dtypes) = (driver.unwrap_or_else(|| cuda::DRIVER.into()), DType::iter().filter_map(known).collect());
    SETUP.get_or_init(py, || Setup { driver, current_stream, dtypes });
    Ok(())
}

/// `None` unless it is a plain, strided CUDA tensor. The caller must hold on to it while it uses the result.
pub fn locate(tensor: &Bound<'_, PyAny>) -> Option<Tensor> {
    let py = tensor.py();
    let setup = SETUP.get(py)?;
    let strided = Strided::new(tensor, intern!(py, "is_cuda"), &setup.dtypes)?;
    let device = tensor.call_method0(intern!(py, "get_device")).ok()?.extract().ok()?;
    let stream = Stream { device, handle: setup.current_stream.bind(py).call1((device,)).ok()?.extract().ok()? };
    let (address, bytes) = strided.storage(strided.dtype.size())?;
    let Strided { dtype, shape, strides, offset, .. } = strided;
    // SAFETY: the tensor and the stream are those that a torch op would use now, and PyTorch gives freed memory
    // only to later work on that stream.
    unsafe {
        Tensor::new(
            stream,
            Storage { address: address as u64, bytes },
            offset,
            dtype,
            shape.into_vec(),
            strides.into_vec(),
        )
    }
}

/// Whether all are plain, strided CUDA tensors that have their memory.
#[pyfunction]
pub fn are_on_cuda(tensors: Vec<Bound<'_, PyAny>>) -> bool {
    tensors.iter().all(|tensor| locate(tensor).is_some())
}

pub fn with_tensor<T: Send>(tensor: &Bound<'_, PyAny>, launch: impl FnOnce(&Tensor) -> Option<T> + Send) -> Option<T> {
    let located = locate(tensor)?;
    tensor.py().detach(|| launch(&located))
}

/// Fills the gaps in `found` that `locate` has something for.
pub fn fill<L: Sync, T: Send>(
    py: Python<'_>,
    found: &mut [Option<T>],
    locate: impl Fn(usize) -> Option<L>,
    launch: fn(&[Option<L>]) -> Vec<Option<T>>,
) {
    let located: Vec<_> = found.iter().enumerate().map(|(at, own)| own.is_none().then(|| locate(at))?).collect();
    if located.iter().any(Option::is_some) {
        for (gap, own) in found.iter_mut().zip(py.detach(|| launch(&located))) {
            *gap = gap.take().or(own);
        }
    }
}

/// If the kernel has not yet been used for this tensor's device and dtype, it is from now on. `expected` is what
/// torch ops find in the tensor.
#[pyfunction]
pub fn introduce_to_cuda(tensor: &Bound<'_, PyAny>, expected: Reading) {
    if let Some(setup) = SETUP.get(tensor.py()) {
        with_tensor(tensor, |tensor| {
            cuda::introduce(&setup.driver, tensor, expected.0);
            Some(())
        });
    }
}

/// Has each device send its results. With `waits`, it returns once they have arrived.
#[pyfunction]
pub fn send_from_cuda(py: Python<'_>, waits: bool) {
    if cuda::is_loaded() {
        py.detach(if waits { cuda::drain } else { cuda::send });
    }
}

#[pyfunction]
pub fn take_cuda_warning() -> Option<String> {
    cuda::take_warning()
}
