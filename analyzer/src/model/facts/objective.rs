//! How the training loss follows from the loss functions' results, so that an evaluation's can be given alike.

use crate::model::{Criterion, Pass, Run, Series, quantile};

/// The steps that are looked at, from all over the run.
const SAMPLED: usize = 32;
/// A term's weight is the same at each step to within this fraction.
const EXACT: f64 = 1e-3;
/// Micro-batches may be weighted by their numbers of targets.
const ROUGH: f64 = 0.1;

#[derive(Clone)]
struct Term {
    function: String,
    call: u32,
    weight: f64,
}

impl Term {
    fn of(call: &Criterion) -> Self {
        Self { function: call.function.clone(), call: call.call, weight: 1.0 }
    }

    fn result_in(&self, pass: &Pass) -> Option<f64> {
        pass.criteria.iter().find(|own| (&own.function, own.call) == (&self.function, self.call)).map(Criterion::mean)
    }
}

/// A weighted sum of loss functions.
#[derive(Clone, Default)]
pub struct Objective {
    terms: Vec<Term>,
    /// False if the training loss has further terms, or is another function of these.
    is_whole: bool,
}

/// Their usual ratio, if it hardly varies.
fn constant_ratio(above: &Series, below: &Series, tolerance: f64) -> Option<f64> {
    let ratios: Vec<_> = below.iter().filter_map(|(step, own)| Some(above.at(step)? / own)).collect();
    let [low, middle, high] = [0.1, 0.5, 0.9].map(|fraction| quantile(ratios.iter().copied(), fraction));
    middle.filter(|middle| high.zip(low).is_some_and(|(high, low)| high - low <= tolerance * middle.abs()))
}

impl Objective {
    pub fn of_training(run: &Run) -> Self {
        let passes: Vec<_> = run.training_passes().filter(|pass| !pass.criteria.is_empty()).collect();
        let steps: Vec<_> = passes.chunk_by(|left, right| left.step == right.step).collect();
        let sampled = || steps.iter().step_by(steps.len().div_ceil(SAMPLED).max(1)).copied().flatten();
        let series = |value: &dyn Fn(&Pass) -> Option<f64>| {
            Series::averaging(sampled().filter_map(|pass| Some((pass.step, value(pass)?))))
        };
        let Some(first) = passes.first() else { return Self { terms: Vec::new(), is_whole: run.loss.is_empty() } };
        let mut own = Self { terms: first.criteria.iter().map(Term::of).collect(), is_whole: false };
        for term in own.terms.iter_mut().filter(|_| first.criteria.len() > 1) {
            let results = series(&|pass| term.result_in(pass));
            term.weight = run.components.values().find_map(|own| constant_ratio(own, &results, EXACT)).unwrap_or(1.0);
        }
        let as_returned = series(&|pass| pass.criteria.first().map(|call| call.value));
        let fits = |results: &Series| constant_ratio(&run.loss, results, ROUGH).is_some();
        own.is_whole = fits(&series(&|pass| own.value_in(pass))) || (own.terms.len() == 1 && fits(&as_returned));
        own
    }

    /// What an evaluation's pass computes: one objective, or the same for each of several splits.
    pub fn as_evaluated_in(&self, pass: &Pass) -> Vec<Self> {
        let alone = |call: &Criterion, is_whole| Self { terms: vec![Term::of(call)], is_whole };
        if let [only] = &self.terms[..]
            && only.result_in(pass).is_some()
        {
            let alike = pass.criteria.iter().filter(|call| call.function == only.function);
            return alike.map(|call| alone(call, self.is_whole)).collect();
        }
        if !self.terms.is_empty() && self.value_in(pass).is_some() {
            return vec![self.clone()];
        }
        Vec::from_iter(pass.criteria.first().map(|call| alone(call, self.terms.is_empty() && self.is_whole)))
    }

    pub fn value_in(&self, pass: &Pass) -> Option<f64> {
        self.terms.iter().map(|term| Some(term.weight * term.result_in(pass)?)).sum()
    }

    /// Its functions, if it is something else than the training loss.
    pub fn name_unless_whole(&self) -> Option<String> {
        let mut functions: Vec<_> = self.terms.iter().map(|term| term.function.as_str()).collect();
        functions.dedup();
        (!self.is_whole && !functions.is_empty()).then(|| functions.join(" + "))
    }
}
