//! Whether the samples of a batch are independent. It replaces one sample, and then all the others,
//! and measures what changes with them. That needs no gradient, so it works for token ids.

use tch::nn::VarStore;
use tch::{Device, Kind, TchError, Tensor};
use traintape_schemas::probe::{CallChange, Changes, Measurements, OutputChange, TensorChange, Trial};

use super::{Check, PIECE, watch};
use crate::Error;
use crate::libtorch::{Form, form};
use crate::measure::dtype_name;
use crate::measure::pieces::{ranges, stretch};

/// One tensor in the four passes: twice on the batch as it is, with the sample replaced, and with
/// the other samples replaced.
type Passes<'a> = [&'a Tensor; 4];

/// The sample that is looked at.
#[derive(Clone, Copy)]
struct Sample {
    index: i64,
    batch_size: i64,
}

/// How much each element of a tensor changed, relative to the tensor's largest absolute value.
struct Comparison {
    dtype: String,
    noise: f64,
    with_sample: Tensor,
    with_others: Tensor,
}

fn largest(values: &Tensor) -> Result<f64, TchError> {
    values.f_max()?.f_double_value(&[])
}

impl Comparison {
    /// `None` for a tensor that cannot be compared element by element.
    fn of(passes @ [base, ..]: Passes) -> Option<Self> {
        let is_plain = |pass: &&Tensor| form(pass) == Form::Strided && pass.size() == base.size() && pass.numel() > 1;
        passes.iter().all(is_plain).then(|| Self::of_plain(passes).ok())?
    }

    fn of_plain([base, again, with_sample, with_others]: Passes) -> Result<Self, TchError> {
        let pieces = || ranges(0, base.numel() as i64, PIECE);
        let on_host = |pass: &Tensor, range| {
            stretch(pass, range)?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_nan_to_num(0.0, 0.0, 0.0)
        };
        let scale = pieces()
            .try_fold(0f64, |most, range| Ok::<_, TchError>(most.max(largest(&on_host(base, range)?.f_abs()?)?)))?;
        let scale = if scale > 0.0 { scale } else { 1.0 };
        // bfloat16 has the range and the two digits that are needed, in little memory.
        let changes = |pass| {
            let change = |range| on_host(pass, range)?.f_sub(&on_host(base, range)?)?.f_abs()?.f_div_scalar(scale);
            let parts: Result<Vec<_>, _> = pieces().map(|range| change(range)?.f_to_kind(Kind::BFloat16)).collect();
            Tensor::f_cat(&parts?, 0)?.f_reshape(base.size())
        };
        Ok(Self {
            dtype: dtype_name(base.f_kind()?),
            noise: largest(&changes(again)?)?,
            with_sample: changes(with_sample)?,
            with_others: changes(with_others)?,
        })
    }

    /// `None` unless the first axis has a part for each sample.
    fn of_output(self, name: String, sample: Sample) -> Option<OutputChange> {
        (self.with_sample.size()[0] % sample.batch_size == 0).then_some(())?;
        let (own, to_others) = sample.own_and_others(&self.with_sample).ok()?;
        let (from_others, _) = sample.own_and_others(&self.with_others).ok()?;
        let [noise, own, to_others, from_others] = [self.noise, own, to_others, from_others].map(Into::into);
        Some(OutputChange { name, dtype: self.dtype, noise, own, to_others, from_others })
    }

    /// `None` if there is no sign of mixing at all.
    fn of_activation(self, sample: Sample) -> Option<TensorChange> {
        let with_both = largest(&self.with_sample.f_minimum(&self.with_others).ok()?).ok()?;
        let axes = self.with_sample.size().into_iter().zip(0..).filter(|(length, _)| *length == sample.batch_size);
        let outside = |(_, axis)| Some(sample.own_and_others(&self.with_sample.f_transpose(0, axis).ok()?).ok()?.1);
        let mixing = with_both.max(axes.filter_map(outside).reduce(f64::min).unwrap_or(0.0));
        (mixing > 0.0).then(|| TensorChange { dtype: self.dtype, noise: self.noise.into(), mixing: mixing.into() })
    }
}

impl Sample {
    /// The largest change in its own part of the first axis, and in the other samples' parts.
    fn own_and_others(self, changes: &Tensor) -> Result<(f64, f64), TchError> {
        let by_sample = changes.f_reshape([self.batch_size, -1])?.f_amax(1, false)?.f_to_kind(Kind::Double)?;
        let mut by_sample = Vec::<f64>::try_from(by_sample)?;
        Ok((by_sample.swap_remove(self.index as usize), by_sample.into_iter().fold(0.0, f64::max)))
    }

    /// The batch with another sample's values in place of this sample's, or with this sample's in place
    /// of all the others'. Those are valid values whatever they mean.
    fn replace(self, input: &Tensor, itself: bool) -> Tensor {
        let Self { index, batch_size } = self;
        if input.size().first() != Some(&batch_size) {
            return input.copy();
        }
        let different = (0..batch_size).find(|&other| !input.get(other).equal(&input.get(index))).unwrap_or(index);
        let source = |at: i64| match (itself, at == index) {
            (true, true) => different,
            (true, false) => at,
            (false, _) => index,
        };
        let sources: Vec<_> = (0..batch_size).map(source).collect();
        input.index_select(0, &Tensor::from_slice(&sources).to_device(input.device()))
    }
}

fn table(trial: &Trial) -> Vec<Vec<String>> {
    let heading =
        [&format!("sample {} of", trial.sample), "depends on its input", "depends on others", "changes others"];
    let row = |output: &OutputChange| {
        let answers =
            [output.depends_on_its_input(), output.counts(output.from_others), output.counts(output.to_others)];
        [output.name.clone()].into_iter().chain(answers.map(|yes| if yes { "yes" } else { "no" }.into())).collect()
    };
    [heading.map(String::from).to_vec()].into_iter().chain(trial.outputs.iter().map(row)).collect()
}

/// Checks that one sample's output depends on that sample's input and on no other's, and that its
/// input changes no other's output. Samples run along the first axis of the inputs, and of the
/// outputs that are looked at; `forward` can unpack or transpose whatever differs.
pub fn check_batch_independence(
    stores: &[&VarStore],
    forward: impl Fn(&[Tensor], bool) -> Vec<Tensor>,
    inputs: &[&Tensor],
    sample_idx: usize,
) -> Result<Check, Error> {
    let refuse = |reason: &str| Err(Error::Check(reason.into()));
    if inputs.iter().any(|input| form(input) != Form::Strided) {
        return refuse("an input is sparse or nested; give dense ones, and convert them in the closure");
    }
    let batch_size = inputs.first().and_then(|input| input.size().first().copied()).unwrap_or(0);
    let sample = Sample { index: sample_idx as i64, batch_size };
    if batch_size < 2 {
        return refuse("the batch has fewer than two samples, so nothing can mix; give a batch of at least two");
    } else if sample_idx >= batch_size as usize {
        let last = batch_size - 1;
        return refuse(&format!("sample_idx {sample_idx} is outside the batch of {batch_size}; use 0 to {last}"));
    } else if inputs.iter().all(|input| sample.replace(input, true).equal(input)) {
        return refuse("all samples of the batch are identical; give a batch whose samples differ");
    }
    let run = |replaced: Option<bool>| {
        let batch = |input: &&Tensor| {
            replaced.map_or_else(|| input.detach().copy(), |itself| sample.replace(&input.detach(), itself))
        };
        watch::keeping_buffers(stores, || {
            watch::calls_of(|| tch::no_grad(|| forward(&inputs.iter().map(batch).collect::<Vec<_>>(), false)))
        })
    };
    let passes = [run(None)?, run(None)?, run(Some(true))?, run(Some(false))?];

    let output = |at: usize| {
        Comparison::of(passes.each_ref().map(|(outputs, _)| &outputs[at]))?.of_output(format!("output[{at}]"), sample)
    };
    let outputs = (0..passes.iter().map(|(outputs, _)| outputs.len()).min().unwrap_or(0)).filter_map(output).collect();
    let mut trial = Trial { axis: 0, sample: sample_idx as u64, outputs, calls: Vec::new() };
    if trial.outputs.is_empty() {
        return refuse("no output has a part for each sample; return predictions, not a loss");
    }
    if trial.mixes() {
        let measure = |passes: Passes| Vec::from_iter(Comparison::of(passes).and_then(|own| own.of_activation(sample)));
        let call = |at: usize| {
            let calls = passes.each_ref().map(|(_, calls)| &calls[at]);
            let (inputs, outputs) = (measure(calls.map(|call| &call.input)), measure(calls.map(|call| &call.output)));
            CallChange { module: calls[0].layer.clone(), inputs, outputs }
        };
        trial.calls = (0..passes.iter().map(|(_, calls)| calls.len()).min().unwrap_or(0)).map(call).collect();
    }
    let rows = table(&trial);
    let changes = Changes { trials: vec![trial], ..Changes::default() };
    Ok(Check::judge("check_batch_independence", rows, Measurements::Changes(changes)))
}
