//! Whether the samples of a batch stay apart. It changes one sample, and then all the others, and
//! looks at what changes with them. That needs no gradient, so it works for token ids.

use tch::nn::VarStore;
use tch::{Device, Kind, TchError, Tensor};

use super::{Check, watch};
use crate::Error;
use crate::libtorch::{Form, form};
use crate::measure::pieces::{ranges, stretch};

/// The elements that are compared at once.
const PIECE: i64 = 1 << 18;

/// A tensor as it is; again; with the sample changed; and with the others changed.
type Four<'a> = [&'a Tensor; 4];

/// The elements that changed with the sample, and those that changed with the others.
fn changes(runs: Four) -> Option<[Tensor; 2]> {
    runs.iter()
        .all(|run| form(run) == Form::Strided && run.size() == runs[0].size() && run.numel() > 1)
        .then_some(())?;
    let rounding = match runs[0].kind() {
        Kind::Half | Kind::BFloat16 => 0.03,
        Kind::Float => 1e-5,
        _ => 1e-13,
    };
    let pieces = || ranges(0, runs[0].numel() as i64, PIECE);
    let on_host = |run: &Tensor, range| {
        stretch(run, range)?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_nan_to_num(0.0, 0.0, 0.0)
    };
    let distance = |run, range| on_host(run, range)?.f_sub(&on_host(runs[0], range)?)?.f_abs();
    let largest = |values: Tensor| values.f_abs()?.f_max()?.f_double_value(&[]);
    let tolerance = pieces()
        .try_fold(0f64, |most, range| {
            Ok::<_, TchError>(
                most.max(4.0 * largest(distance(runs[1], range)?)?).max(rounding * largest(on_host(runs[0], range)?)?),
            )
        })
        .ok()?;
    let flags = |run| {
        let parts: Result<Vec<_>, _> = pieces().map(|range| distance(run, range)?.f_gt(tolerance)).collect();
        Tensor::f_cat(&parts?, 0)?.f_reshape(runs[0].size())
    };
    Some([flags(runs[2]).ok()?, flags(runs[3]).ok()?])
}

fn count(flags: &Tensor) -> i64 {
    flags.count_nonzero(None).int64_value(&[])
}

/// The batch with other samples' values in place of one sample's, or of all others'. Those are
/// valid whatever they mean.
fn changed(input: &Tensor, size: i64, sample: i64, the_sample: bool) -> Tensor {
    if input.size().first() != Some(&size) {
        return input.copy();
    }
    let unlike = (0..size).find(|&other| !input.get(other).equal(&input.get(sample))).unwrap_or(sample);
    let source = |at: i64| {
        if !the_sample {
            sample
        } else if at == sample {
            unlike
        } else {
            at
        }
    };
    input.index_select(0, &Tensor::from_slice(&(0..size).map(source).collect::<Vec<_>>()).to_device(input.device()))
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
    let (size, sample) =
        (inputs.first().and_then(|input| input.size().first().copied()).unwrap_or(0), sample_idx as i64);
    if size < 2 {
        return refuse("the batch has fewer than two samples, so nothing can mix; give a batch of at least two");
    } else if sample >= size {
        return refuse(&format!("sample_idx {sample} is outside the batch of {size}; use 0 to {}", size - 1));
    } else if inputs.iter().all(|input| changed(input, size, sample, true).equal(input)) {
        return refuse("all samples of the batch are alike; give a batch whose samples differ");
    }
    let run = |change: Option<bool>| {
        let batch = |input: &&Tensor| {
            change
                .map_or_else(|| input.detach().copy(), |the_sample| changed(&input.detach(), size, sample, the_sample))
        };
        watch::keeping_buffers(stores, || {
            watch::calls_of(|| tch::no_grad(|| forward(&inputs.iter().map(batch).collect::<Vec<_>>(), false)))
        })
    };
    let runs = [run(None)?, run(None)?, run(Some(true))?, run(Some(false))?];

    let mut rows = vec![
        [&format!("sample {sample} of"), "depends on its input", "depends on others", "changes others"]
            .map(String::from)
            .to_vec(),
    ];
    let (mut is_mixed, mut is_alive) = (false, false);
    for at in 0..runs.iter().map(|(outputs, _)| outputs.len()).min().unwrap_or(0) {
        let by_sample = |flags: &[Tensor; 2]| flags[0].size()[0] % size == 0;
        let Some(flags) = changes(runs.each_ref().map(|(outputs, _)| &outputs[at])).filter(by_sample) else { continue };
        let [with_sample, with_others] = flags.map(|flags| flags.reshape([size, -1]));
        let own = count(&with_sample.get(sample));
        let answers = [own > 0, count(&with_others.get(sample)) > 0, count(&with_sample) > own];
        (is_alive, is_mixed) = (is_alive || answers[0], is_mixed || answers[1] || answers[2]);
        rows.push(
            [format!("output[{at}]")]
                .into_iter()
                .chain(answers.map(|answer| if answer { "yes" } else { "no" }.into()))
                .collect(),
        );
    }
    if rows.len() == 1 {
        return refuse("no output has a part for each sample; return predictions, not a loss");
    }
    let mixes = |runs: Four| {
        let Some([with_sample, with_others]) = changes(runs) else { return false };
        let mut axes = with_sample.size().into_iter().zip(0..).filter(|(length, _)| *length == size).peekable();
        let strays = axes.peek().is_some()
            && axes.all(|(_, axis)| count(&with_sample) > count(&with_sample.select(axis, sample)));
        strays || count(&with_sample.logical_and(&with_others)) > 0
    };
    let first_mixer = |at: usize| {
        let calls = runs.each_ref().map(|(_, calls)| &calls[at]);
        let before = mixes(calls.map(|call| &call.input)).then_some("just before");
        Some((calls[0].layer.clone(), before.or_else(|| mixes(calls.map(|call| &call.output)).then_some("in"))?))
    };
    let (culprits, notes) = if is_mixed {
        let found = (0..runs.iter().map(|(_, calls)| calls.len()).min().unwrap_or(0)).find_map(first_mixer);
        let (layer, place) = found.unwrap_or(("(model)".into(), "after the named layers of"));
        (vec![layer.clone()], vec![format!("samples first mix {place} {layer}")])
    } else if is_alive {
        Default::default()
    } else {
        (vec!["output[0]".into()], vec![format!("no output of sample {sample} depends on its input")])
    };
    Ok(Check { title: "check_batch_independence", rows, culprits, notes })
}
