//! Which tensors a gradient reaches. These checks ask autograd for gradients, and fill no `.grad()`.

use std::collections::BTreeMap;

use tch::nn::VarStore;
use tch::{Device, Kind, TchError, Tensor};
use traintape_schemas::probe::{Gradients, Measurements, ModuleGradient, TensorGradient};

use super::{Check, PIECE, watch};
use crate::measure::pieces::{ranges, stretch};
use crate::measure::values;
use crate::{Error, taps};

/// In double precision, where the squares of a tiny or a huge gradient neither vanish nor overflow.
fn norm_of(gradient: &Tensor) -> Result<f64, TchError> {
    let values = values(gradient)?;
    ranges(0, values.numel() as i64, PIECE).try_fold(0f64, |norm, range| {
        let piece = stretch(&values, range)?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?;
        Ok(norm.hypot(piece.f_norm()?.f_double_value(&[])?))
    })
}

/// The norm of the gradient at each tensor, where there is one.
fn norms_at(root: &Tensor, tensors: &[&Tensor]) -> Result<Vec<Option<f64>>, TchError> {
    let wanted: Vec<&Tensor> = tensors.iter().copied().filter(|tensor| tensor.requires_grad()).collect();
    let is_possible = root.requires_grad() && !wanted.is_empty();
    let mut gradients =
        if is_possible { Tensor::f_run_backward(&[root], &wanted, true, false)? } else { Vec::new() }.into_iter();
    let norm = |tensor: &&Tensor| {
        let gradient = tensor.requires_grad().then(|| gradients.next()).flatten().filter(Tensor::defined);
        gradient.as_ref().map(norm_of).transpose()
    };
    tensors.iter().map(norm).collect()
}

fn cell(norm: Option<f64>) -> String {
    norm.map_or("none".into(), |norm| format!("{norm:.2e}"))
}

/// By name. Those of several stores go by their store's number too.
fn trainable(stores: &[&VarStore]) -> BTreeMap<String, Tensor> {
    let named = |(store, number): (&&VarStore, usize)| {
        let prefix = if stores.len() > 1 { format!("store{number}.") } else { String::new() };
        store.variables().into_iter().map(move |(name, tensor)| (format!("{prefix}{name}"), tensor))
    };
    stores.iter().zip(0..).flat_map(named).filter(|(_, tensor)| tensor.requires_grad()).collect()
}

/// Checks that every trainable variable of these stores gets a gradient from `loss`. Call it
/// before the backward pass, which still works afterwards.
pub fn check_differentiable(loss: &Tensor, stores: &[&VarStore]) -> Result<Check, Error> {
    let variables = trainable(stores);
    if variables.is_empty() {
        return Err(Error::Check("the stores have no trainable variable; build the model, or unfreeze it".into()));
    }
    let norms = norms_at(loss, &variables.values().collect::<Vec<_>>())?;
    let has_gradient =
        |tensor: &&Tensor| taps::gradient(tensor).is_some_and(|gradient| gradient.norm().double_value(&[]) != 0.0);
    let mut notes = Vec::from_iter(
        (!loss.requires_grad()).then(|| "the loss has no graph: it was detached, or computed under no_grad".into()),
    );
    if let earlier @ 1.. = variables.values().filter(has_gradient).count() {
        notes.push(format!(
            "{earlier} of {} variables had gradients already; those are kept, and not counted here",
            variables.len()
        ));
    }
    let results = || variables.keys().zip(&norms);
    let rows = [vec!["variable".into(), "gradient norm".into()]]
        .into_iter()
        .chain(results().map(|(name, norm)| vec![name.clone(), cell(*norm)]));
    let missing = results().filter(|(_, norm)| norm.is_none()).map(|(name, _)| name.clone()).collect();
    Ok(Check { notes, ..Check::judge("check_differentiable", rows.collect(), Measurements::WithoutGradient(missing)) })
}

/// A sum with uneven weights, since a plain one has no gradient behind a softmax or a norm layer.
fn weighted_sum(output: &Tensor) -> Result<Tensor, TchError> {
    let weights = Tensor::f_arange_start(1, output.numel() as i64 + 1, (Kind::Float, output.device()))?.f_sin()?;
    output.f_reshape([-1])?.f_mul(&weights)?.f_sum(Kind::Float)
}

/// Checks that a gradient comes back from the first tensor that `forward` returns to every
/// trainable layer that runs, to every float input, and to every further tensor that it returns.
pub fn check_gradient_flow(
    stores: &[&VarStore],
    forward: impl Fn(&[Tensor], bool) -> Vec<Tensor>,
    inputs: &[&Tensor],
) -> Result<Check, Error> {
    let leaves: Vec<_> =
        inputs.iter().map(|input| input.detach().copy().set_requires_grad(input.is_floating_point())).collect();
    // Copies, which the model may change in place.
    let run =
        || watch::calls_of(|| tch::with_grad(|| forward(&leaves.iter().map(Tensor::copy).collect::<Vec<_>>(), false)));
    let variables = trainable(stores);
    let measure = || {
        let (outputs, calls) = run();
        let (main, inner) = outputs.split_first().filter(|(main, _)| main.is_floating_point())?;
        let floats = leaves.iter().zip(0..).map(|(leaf, at)| (format!("input[{at}]"), leaf));
        let ends: Vec<_> = floats
            .chain(inner.iter().zip(1..).map(|(output, at)| (format!("output[{at}]"), output)))
            .filter(|(_, tensor)| tensor.is_floating_point())
            .collect();
        let tensors: Vec<_> = ends
            .iter()
            .map(|(_, tensor)| *tensor)
            .chain(calls.iter().map(|call| &call.output))
            .chain(variables.values())
            .collect();
        let norms = tch::with_grad(|| weighted_sum(main)).and_then(|root| norms_at(&root, &tensors));
        let layers: Vec<_> = calls.iter().map(|call| call.layer.clone()).collect();
        Some(norms.map(|norms| (ends.into_iter().map(|(name, _)| name).collect::<Vec<_>>(), layers, norms)))
    };
    let no_output =
        || Error::Check("the model's first output is no float tensor; return its logits or its loss first".into());
    let (ends, layers, norms) = watch::keeping_buffers(stores, measure)?.ok_or_else(no_output)??;
    let (at_ends, rest) = norms.split_at(ends.len());
    let (at_layers, at_variables) = rest.split_at(layers.len());

    let module = |(layer, norm): (&String, &Option<f64>)| {
        let is_own = |name: &str| name.rsplit_once('.').is_some_and(|(owner, _)| owner == layer);
        let own: Vec<_> = variables.keys().zip(at_variables).filter(|(name, _)| is_own(name)).collect();
        ModuleGradient {
            name: layer.clone(),
            norm: norm.map(Into::into),
            is_trainable: !own.is_empty(),
            parameters_norm: own.iter().filter_map(|(_, norm)| **norm).reduce(f64::hypot).map(Into::into),
        }
    };
    let tensor =
        |(name, norm): (&String, &Option<f64>)| TensorGradient { name: name.clone(), norm: norm.map(Into::into) };
    let gradients = Gradients {
        tensors: ends.iter().zip(at_ends).map(tensor).collect(),
        modules: layers.iter().zip(at_layers).map(module).collect(),
    };
    let rows = ends.iter().chain(&layers).zip(&norms).map(|(name, norm)| vec![name.clone(), cell(*norm)]);
    let rows = [vec!["at".into(), "gradient norm".into()]].into_iter().chain(rows).collect();
    Ok(Check::judge("check_gradient_flow", rows, Measurements::Gradients(gradients)))
}
