//! How two ranks relate to each other.

use std::collections::HashMap;

use traintape_schemas::Kind;
use traintape_schemas::roles::ModuleRole;

use crate::model::{Parameter, Pass, Point, Run, Site};

/// Replicas that run the same kernels agree to the bit; this allows for unlike hardware.
const ROUNDING: f64 = 1e-6;
/// One rank's part of a batch may look like another's by chance.
const STEPS_COMPARED: usize = 3;

/// How far two tensors are known to be apart, against their size.
pub fn distance(left: &Point, right: &Point) -> f64 {
    let apart = (left.l2 - right.l2).abs().max((left.mean - right.mean).abs() * (left.count() as f64).sqrt());
    Some(apart / left.l2.max(right.l2)).filter(|distance| *distance > ROUNDING).unwrap_or(0.0)
}

/// The parameters that both hold whole, under one name.
pub fn common<'a>(left: &'a Run, right: &'a Run) -> Vec<(&'a Parameter, &'a Parameter)> {
    let theirs: HashMap<&str, &Parameter> =
        right.parameters.iter().map(|parameter| (parameter.name.as_str(), parameter)).collect();
    let whole = left.parameters.iter().filter(|parameter| parameter.shard().is_none());
    whole.filter_map(|own| Some((own, *theirs.get(own.name.as_str())?))).collect()
}

pub fn begin_apart(left: &Parameter, right: &Parameter) -> bool {
    left.initial.zip(right.initial).is_some_and(|(left, right)| distance(&left, &right) > 0.0)
}

/// For each step that both trained in, whether on the same batch.
pub fn same_batches(left: &Run, right: &Run) -> Vec<(u64, bool)> {
    let of_step = |pass: &Pass| {
        let (own, mut theirs) =
            (pass.fingerprint()?, right.passes_of(pass.step).iter().filter_map(|pass| pass.fingerprint()).peekable());
        theirs.peek()?;
        Some((pass.step, theirs.any(|theirs| theirs == own)))
    };
    let mut steps: Vec<_> = left.training_passes().filter_map(of_step).collect();
    steps.dedup_by_key(|(step, _)| *step);
    steps
}

/// Whether both load a batch, and their models take different parts of it, as in context parallelism.
pub fn split_the_batch(left: &Run, right: &Run) -> bool {
    /// A half, and some padding.
    const LARGEST_PART: f64 = 0.6;
    let compared = |pass: &Pass| {
        let of_step = |site: &Site| site.at(pass.step).first().copied();
        let inputs = left.training_sites(Kind::Input).filter(|site| site.module == pass.module && site.call == 0);
        let (taken, loaded) = (inputs.clone().find_map(of_step)?.count(), pass.inputs.first()?.point.count());
        let differs = |own: &Site| {
            let is_alike =
                |theirs: &&Site| (&theirs.module, theirs.call, theirs.index) == (&own.module, own.call, own.index);
            let theirs = right.training_sites(own.kind).find(is_alike).and_then(of_step);
            of_step(own).zip(theirs).is_some_and(|(own, theirs)| distance(&own, &theirs) > 0.0)
        };
        // Without the private file, the inputs' statistics may be withheld, but those of a layer's output are not.
        let mut shown = inputs.chain(left.training_sites(Kind::Output).take(1));
        Some(taken as f64 <= LARGEST_PART * loaded as f64 && shown.any(differs))
    };
    left.training_passes().rev().filter_map(compared).take(STEPS_COMPARED).any(|is_split| is_split)
}

/// Whether they split the model between them rather than the data: as stages, or by its tensors.
pub fn split_the_model(left: &Run, right: &Run) -> bool {
    if left.stage() != right.stage() || left.is_an_earlier_stage() != right.is_an_earlier_stage() {
        return true;
    }
    if left.is_sharded() {
        return !left.has_flat_shards && !left.modules.values().any(|module| module.has_role(ModuleRole::FullySharded));
    }
    let (common, batches) = (common(left, right), same_batches(left, right));
    let have_same_data = batches.iter().all(|(_, is_same)| *is_same);
    let inputs = |run: &Run| {
        run.training_passes().next().and_then(|pass| pass.inputs.first()).map(|inputs| inputs.point.count())
    };
    let are_stages = 2 * common.len() < left.parameters.len()
        || (inputs(left) != inputs(right) && common.iter().any(|(own, theirs)| own.layout() != theirs.layout()));
    are_stages || (have_same_data && common.iter().any(|(own, theirs)| begin_apart(own, theirs)))
}
