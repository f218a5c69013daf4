//! Where a gradient comes to. These checks ask autograd for gradients, and fill no `.grad()`.

use std::collections::BTreeMap;

use tch::nn::VarStore;
use tch::{Kind, TchError, Tensor};

use super::{Check, watch};
use crate::measure::values;
use crate::{Error, taps};

/// The norm of the gradient at each tensor, where there is one.
fn norms_at(root: &Tensor, tensors: &[&Tensor]) -> Result<Vec<Option<f64>>, TchError> {
    let wanted: Vec<&Tensor> = tensors.iter().copied().filter(|tensor| tensor.requires_grad()).collect();
    let is_possible = root.requires_grad() && !wanted.is_empty();
    let mut gradients =
        if is_possible { Tensor::f_run_backward(&[root], &wanted, true, false)? } else { Vec::new() }.into_iter();
    let norm = |tensor: &&Tensor| {
        let gradient = tensor.requires_grad().then(|| gradients.next()).flatten().filter(Tensor::defined);
        gradient.map(|gradient| values(&gradient)?.f_to_kind(Kind::Float)?.f_norm()?.f_double_value(&[])).transpose()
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
    let culprits = results().filter(|(_, norm)| norm.is_none()).map(|(name, _)| name.clone()).collect();
    Ok(Check { title: "check_differentiable", rows: rows.collect(), culprits, notes })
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

    let flows = |norm: &Option<f64>| norm.is_some_and(|norm| norm > 0.0 && norm.is_finite());
    let unreached: Vec<_> =
        ends.iter().zip(at_ends).filter(|(_, norm)| !flows(norm)).map(|(name, _)| name.clone()).collect();
    let is_starved = |layer: &&String| {
        variables
            .keys()
            .zip(at_variables)
            .any(|(name, norm)| norm.is_none() && name.rsplit_once('.').is_some_and(|(own, _)| own == *layer))
    };
    let mut culprits: Vec<String> = layers.iter().rev().filter(is_starved).cloned().collect();
    let mut notes: Vec<_> =
        unreached.iter().map(|name| format!("no finite, non-zero gradient reaches {name}")).collect();
    let blocked = at_layers.iter().rposition(|norm| !flows(norm) && (norm.is_none() || !unreached.is_empty()));
    if let Some(at) = blocked.filter(|_| !(culprits.is_empty() && unreached.is_empty())) {
        let place = layers
            .get(at + 1)
            .map_or(format!("after {}", layers[at]), |next| format!("between {} and {next}", layers[at]));
        notes.insert(0, format!("the gradient stops {place}"));
        culprits.retain(|layer| *layer != layers[at]);
        culprits.insert(0, layers[at].clone());
    }
    culprits.extend(unreached);
    let rows = ends.iter().chain(&layers).zip(&norms).map(|(name, norm)| vec![name.clone(), cell(*norm)]);
    Ok(Check {
        title: "check_gradient_flow",
        rows: [vec!["at".into(), "gradient norm".into()]].into_iter().chain(rows).collect(),
        culprits,
        notes,
    })
}
