//! Chooses how each tensor is measured: in place by the CPU or the CUDA kernel, or with torch ops.

mod cuda;
mod host;
pub(crate) mod pieces;
mod reduce;
#[cfg(test)]
mod tests;
mod transfer;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tch::{Device, Kind, TchError, Tensor};
use traintape_core::device::Precision;
use traintape_core::kernel::{HostTensor, tally_classes};
use traintape_core::{Reading, Samples, cuda as kernel, say};
use traintape_schemas::detail::Layout;

pub(crate) use host::Snapshot;
use pieces::PieceSize;
use transfer::{Link, Outbox};

use crate::libtorch::{Form, current_stream, form};

#[derive(Default)]
pub(crate) struct Meter {
    outboxes: HashMap<Device, Outbox>,
    piece_size: PieceSize,
    /// Treats the CPU as a device behind this link, so that the device path can be tested.
    simulated: Option<Arc<dyn Link>>,
    /// Makes that device a CUDA device with this driver.
    simulated_driver: Option<PathBuf>,
}

/// As PyTorch spells it.
pub(crate) fn dtype_name(kind: Kind) -> String {
    match kind {
        Kind::ComplexHalf => "complex32".into(),
        Kind::ComplexFloat => "complex64".into(),
        Kind::ComplexDouble => "complex128".into(),
        _ => host::dtype(kind).map_or_else(
            || format!("{kind:?}").to_lowercase().replace("float8", "float8_"),
            |dtype| <&str>::from(dtype).into(),
        ),
    }
}

fn layout(tensor: &Tensor, kind: Kind) -> Layout {
    let device = match tensor.device() {
        Device::Cuda(index) => format!("cuda:{index}"),
        other => format!("{other:?}").to_lowercase(),
    };
    Layout {
        shape: tensor.size().into_iter().map(|size| size as usize).collect(),
        dtype: dtype_name(kind).into(),
        device: device.into(),
    }
}

/// A dense, real tensor without a graph, with all the elements that may not be zero.
pub(crate) fn values(tensor: &Tensor) -> Result<Tensor, TchError> {
    let dense = match form(tensor) {
        Form::Strided => tensor.f_detach()?,
        Form::Mkldnn => tensor.f_detach()?.f_to_dense(None, false)?,
        Form::SparseCoordinates => tensor.f_detach()?.f_coalesce()?.f_values()?,
        Form::SparseCompressed => tensor.f_detach()?.f_values()?,
        Form::Unreadable => return Err(TchError::Kind("a tensor is undefined, nested or without values".into())),
    };
    if dense.f_is_complex()? { dense.f_abs() } else { dense.f_resolve_neg() }
}

impl Meter {
    fn on_host<'a>(&self, tensor: &'a Tensor) -> Option<HostTensor<'a>> {
        host::view(tensor).filter(|_| self.simulated.is_none())
    }

    fn on_cuda(&self, tensor: &Tensor) -> Option<kernel::Tensor> {
        let simulated = self.simulated_driver.as_ref().map(|_| kernel::Stream { device: 0, handle: 0 });
        cuda::view(tensor, simulated.or_else(|| current_stream(tensor.defined().then(|| tensor.device())?))?)
    }

    fn outbox(&mut self, device: Device) -> Result<&mut Outbox, TchError> {
        Ok(match self.outboxes.entry(device) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Outbox::new(self.simulated.clone().unwrap_or_else(|| Arc::new(device)))?),
        })
    }

    pub fn tensor(&mut self, tensor: &Tensor) -> Result<Reading, TchError> {
        if let Some(view) = self.on_host(tensor) {
            return Ok(Reading::of_tensor(&view));
        }
        let on_cuda = self.on_cuda(tensor);
        if let Some(reading) = on_cuda.as_ref().and_then(kernel::measure) {
            return Ok(reading);
        }
        let values = values(tensor)?;
        let reading = self.reduce(layout(tensor, tensor.f_kind()?), &values, None)?;
        if let Some(view) = on_cuda {
            let driver = self.simulated_driver.as_deref().unwrap_or(Path::new(kernel::DRIVER));
            kernel::introduce(driver, &view, reading.clone());
        }
        Ok(reading)
    }

    fn reduce(&mut self, layout: Layout, values: &Tensor, minus: Option<&Tensor>) -> Result<Reading, TchError> {
        let precision =
            if reduce::working_kind(values) == Kind::Double { Precision::Double } else { Precision::Single };
        let parts = self.piece_size.fit(|most| reduce::moments(values, minus, most))?;
        self.outbox(values.device())?.add(parts, |manifest| manifest.expect_moments(layout, values.numel(), precision))
    }

    /// Like [`tensor`](Self::tensor) for each, with the threads woken once, or in one launch.
    pub fn tensors(&mut self, tensors: &[&Tensor]) -> Result<Vec<Reading>, TchError> {
        let on_host = Reading::of_tensors(&tensors.iter().map(|tensor| self.on_host(tensor)).collect::<Vec<_>>());
        let on_cuda = kernel::measure_all(&tensors.iter().map(|tensor| self.on_cuda(tensor)).collect::<Vec<_>>());
        let found = on_host.into_iter().zip(on_cuda).map(|(on_host, on_cuda)| on_host.or(on_cuda));
        found.zip(tensors).map(|(reading, tensor)| reading.map_or_else(|| self.tensor(tensor), Ok)).collect()
    }

    pub fn samples(&mut self, tensor: &Tensor) -> Result<Samples, TchError> {
        if let Some(view) = self.on_host(tensor) {
            return Ok(Samples::of_tensor(&view));
        }
        if let Some(samples) = self.on_cuda(tensor).and_then(|view| kernel::samples(&view)) {
            return Ok(samples);
        }
        let parts = if let form @ (Form::SparseCoordinates | Form::SparseCompressed) = form(tensor) {
            let sparse = tensor.f_detach()?;
            let sparse =
                if form == Form::SparseCompressed { sparse.f_to_sparse(None, None::<&[i64]>, None)? } else { sparse };
            let sparse = sparse.f_coalesce()?;
            vec![reduce::sparse_fingerprints(&sparse.size(), &sparse.f_indices()?, &values(&sparse)?)?]
        } else {
            let values = values(tensor)?;
            self.piece_size.fit(|most| reduce::fingerprints(&values, most))?
        };
        self.outbox(tensor.device())?
            .add(parts, |manifest| manifest.expect_samples(reduce::sample_count(tensor) as usize))
    }

    /// Which units along an axis are on for any sample.
    pub fn units(&mut self, tensor: &Tensor, axis: usize) -> Result<Samples, TchError> {
        let on_host = self.on_host(tensor).and_then(|view| Samples::of_units(&view, axis));
        if let Some(on) = on_host.or_else(|| kernel::units(&self.on_cuda(tensor)?, axis)) {
            return Ok(on);
        }
        let values = values(tensor)?;
        let words = self.piece_size.fit(|most| reduce::units_on(&values, axis as i64, most))?;
        let count = words.numel();
        self.outbox(tensor.device())?.add(vec![words], |manifest| manifest.expect_samples(count))
    }

    /// The count of valid targets, the classes among them, and their entropy.
    pub fn classes(&mut self, targets: &Tensor, classes: i64, ignored: i64) -> Result<Vec<Reading>, TchError> {
        let on_host = self.on_host(targets).and_then(|view| tally_classes(&view, Some(ignored)));
        let on_cuda = || kernel::classes(&self.on_cuda(targets)?, classes.try_into().ok()?, Some(ignored));
        match on_host.map(|tally| tally.map(Reading::of_number)).or_else(on_cuda) {
            Some(tally) => Ok(tally.into()),
            None => reduce::tally_classes(targets, classes, ignored)?.iter().map(|part| self.tensor(part)).collect(),
        }
    }

    /// Each weight and its change since its snapshot, which becomes a copy of it.
    pub fn updates(&mut self, mut weights: Vec<(&Tensor, &mut Snapshot)>) -> Result<Vec<(Reading, Reading)>, TchError> {
        let views = weights.iter_mut().map(|(weight, snapshot)| self.on_host(weight).zip(snapshot.bytes(weight)));
        let on_host = Reading::of_updates(views.collect());
        let views =
            weights.iter().map(|(weight, snapshot)| Some((self.on_cuda(weight)?, self.on_cuda(snapshot.tensor())?)));
        let on_cuda = kernel::measure_updates(&views.collect::<Vec<_>>());
        let found = on_host.into_iter().zip(on_cuda).map(|(on_host, on_cuda)| on_host.or(on_cuda));
        found
            .zip(weights)
            .map(|(both, (weight, snapshot))| both.map_or_else(|| self.update(weight, snapshot), Ok))
            .collect()
    }

    fn update(&mut self, weight: &Tensor, snapshot: &mut Snapshot) -> Result<(Reading, Reading), TchError> {
        let change = if weight.f_is_complex()? {
            self.tensor(&weight.f_detach()?.f_sub(snapshot.tensor())?)
        } else {
            self.reduce(layout(weight, reduce::working_kind(weight)), &values(weight)?, Some(snapshot.tensor()))
        };
        snapshot.refresh(weight)?;
        Ok((self.tensor(weight)?, change?))
    }

    /// Starts each device's copy to the host.
    pub fn send(&mut self) -> Result<(), TchError> {
        kernel::send();
        warn_of_kernel();
        self.outboxes.values_mut().try_for_each(Outbox::send)
    }

    pub fn drain(&mut self) -> Result<(), TchError> {
        kernel::drain();
        let drained = self.outboxes.drain().map(|(_, outbox)| outbox.drain()).fold(Ok(()), Result::and);
        warn_of_kernel();
        drained
    }
}

fn warn_of_kernel() {
    if let Some(warning) = kernel::take_warning() {
        say(format_args!("traintape: {warning}"));
    }
}
