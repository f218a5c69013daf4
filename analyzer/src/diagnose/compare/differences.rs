//! Finds the first observation in which two runs differ.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use traintape_schemas::Kind;

use super::pairs::{Pair, Values, Walk};
use super::rounding::{self, Growth, ROUNDING};
use super::{Cause, Change, evidence};
use crate::diagnose::finding::one_per_line;
use crate::model::{Run, Series};

#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    pub step: u64,
    /// The row's, as in the trace.
    pub kind: &'static str,
    pub name: String,
    pub cause: Cause,
    pub rank: u32,
    /// Relative to the tensor's size; `None` for a difference that has no degree.
    pub distance: Option<f64>,
    /// A headline, and then a line for each piece of evidence.
    #[serde(serialize_with = "one_per_line")]
    pub message: Vec<String>,
}

impl Difference {
    fn of(pair: &Pair, has_ranks: bool, is_first: bool) -> Self {
        Self {
            step: pair.step,
            kind: pair.kind.into(),
            name: pair.name.into(),
            cause: pair.cause,
            rank: pair.runs[0].rank,
            distance: Some(pair.gap.distance).filter(|distance| distance.is_finite() && *distance > 0.0),
            message: evidence::message(pair, has_ranks, is_first),
        }
    }
}

/// What one walk over all pairs finds.
#[derive(Default)]
struct Scan<'a> {
    /// For each cause, in evaluations and outside them: the first beyond the tolerance, and the first suspect.
    beyond: BTreeMap<(bool, Cause), Pair<'a>>,
    suspects: BTreeMap<(bool, Cause), Pair<'a>>,
    /// The largest of each step that has any pair.
    distances: BTreeMap<u64, f64>,
    /// By step, the loss of the rank on which it differs most.
    losses: BTreeMap<u64, Pair<'a>>,
    steps_with_tensors: BTreeSet<u64>,
}

impl<'a> Scan<'a> {
    fn of(ranks: &[[&'a Run; 2]], tolerance: impl Fn(&Pair) -> f64) -> Self {
        let mut scan = Self::default();
        ranks.iter().for_each(|runs| Walk::over(*runs, |pair| scan.add(pair, tolerance(&pair))));
        scan
    }

    fn add(&mut self, pair: Pair<'a>, tolerance: f64) {
        let largest = self.distances.entry(pair.step).or_default();
        *largest = largest.max(pair.gap.distance);
        if pair.kind.is_of_a_tensor() {
            self.steps_with_tensors.insert(pair.step);
        }
        if rounding::is_loss(&pair)
            && self.losses.get(&pair.step).is_none_or(|known| known.gap.distance < pair.gap.distance)
        {
            self.losses.insert(pair.step, pair);
        }
        let firsts = match pair.gap.distance > tolerance {
            true => &mut self.beyond,
            false if pair.is_suspect => &mut self.suspects,
            false => return,
        };
        let first = firsts.entry((pair.is_evaluation, pair.cause)).or_insert(pair);
        if pair.when() < first.when() {
            *first = pair;
        }
    }

    /// A suspect counts if the numbers go on to differ in its step.
    fn is_confirmed(&self, suspect: &Pair) -> bool {
        let follows = |pair: &Pair| {
            pair.step == suspect.step
                && matches!(pair.cause, Cause::Computation | Cause::InitialWeights | Cause::Structure)
        };
        // Batches that were the same to the bit are not computed on unlike hardware.
        let was_exact = self.distances.keys().next().is_some_and(|first| *first < suspect.step);
        let is_other_data = |both| (was_exact && !suspect.is_evaluation) || evidence::is_permuted(both);
        self.beyond.values().any(follows) || matches!(suspect.values, Values::Batches(both) if is_other_data(both))
    }

    /// The first difference, and the first of each other cause that does not follow from it.
    fn differences(&self) -> Vec<Pair<'a>> {
        let suspects = self.suspects.values().filter(|suspect| self.is_confirmed(suspect));
        let mut found: Vec<Pair> = self.beyond.values().chain(suspects).copied().collect();
        found.sort_by_key(|pair| (pair.when(), pair.cause, pair.is_suspect));
        let mut kept: Vec<Pair> = Vec::new();
        for pair in found {
            let follows_from = |earlier: &Pair| match (earlier.is_evaluation, pair.is_evaluation) {
                (true, false) => false,
                (_, true) => true,
                (false, false) => {
                    [Cause::Computation, earlier.cause].contains(&pair.cause)
                        || (earlier.cause, pair.cause) == (Cause::Structure, Cause::InitialWeights)
                }
            };
            if !kept.iter().any(follows_from) {
                kept.push(pair);
            }
        }
        kept
    }
}

#[derive(Default, Serialize)]
pub struct Differences {
    pub first_difference: Option<Difference>,
    /// Later ones that do not follow from it.
    pub other_differences: Vec<Difference>,
    /// Where the runs first differ at all, if that is within the tolerance.
    pub first_within_tolerance: Option<Difference>,
    pub tolerance: f64,
    /// Whether the runs first differ by rounding, and the tolerance allowed for its growth.
    #[serde(skip)]
    pub allows_for_growth: bool,
    /// The largest of each step, and the loss's.
    #[serde(skip)]
    pub distances: Series,
    #[serde(skip)]
    pub loss_distances: Series,
    #[serde(skip)]
    steps_with_tensors: BTreeSet<u64>,
}

impl Differences {
    /// `None` if the runs have nothing in common.
    pub fn of(ranks: &[[&Run; 2]], given: Option<f64>, changes: &[Change]) -> Option<Self> {
        let exact = Scan::of(ranks, |_| 0.0);
        exact.distances.first_key_value()?;
        let first_inexact = exact.beyond.values().min_by_key(|pair| pair.when()).copied();
        // A changed setting of the optimizer may move the weights by very little at first.
        let is_set_otherwise = changes.iter().any(Change::alters_updates);
        let is_rounding = |pair: &Pair| {
            pair.gap.distance <= ROUNDING && !(is_set_otherwise && matches!(pair.kind, Kind::Weight | Kind::Update))
        };
        let is_rounded = given.is_none() && first_inexact.as_ref().is_some_and(is_rounding);
        let tolerance = given.unwrap_or(if is_rounded { rounding::TOLERANCE } else { 0.0 });
        let growth = (is_rounded && !is_set_otherwise).then(|| Growth::of(ranks, &exact.losses)).flatten();
        let scan = match &growth {
            Some(growth) => Scan::of(ranks, |pair| growth.limit(pair)),
            None if tolerance > 0.0 && first_inexact.is_some() => Scan::of(ranks, |_| tolerance),
            None => exact,
        };

        let mut found = scan.differences();
        if found.is_empty() {
            let drifted = scan.losses.values().find(|loss| loss.gap.distance > tolerance);
            found.extend(drifted.map(|loss| Pair { cause: Cause::Drift, ..*loss }));
        }
        let is_tolerated = |pair: &Pair| {
            pair.gap.distance <= tolerance && found.first().is_none_or(|first| pair.when() < first.when())
        };
        let first = |pair: &Pair| Difference::of(pair, ranks.len() > 1, true);
        Some(Self {
            first_difference: found.first().map(first),
            other_differences: found.iter().skip(1).map(|pair| Difference::of(pair, ranks.len() > 1, false)).collect(),
            first_within_tolerance: first_inexact.filter(is_tolerated).as_ref().map(first),
            tolerance,
            allows_for_growth: growth.is_some(),
            distances: scan.distances.into_iter().collect(),
            loss_distances: scan.losses.iter().map(|(step, loss)| (*step, loss.gap.distance)).collect(),
            steps_with_tensors: scan.steps_with_tensors,
        })
    }

    /// The steps up to the first difference whose tensors were not compared.
    pub fn unseen_steps(&self) -> Option<(u64, u64)> {
        let last = self
            .first_difference
            .as_ref()
            .filter(|first| first.cause == Cause::Computation && !self.allows_for_growth)?
            .step;
        let seen = *self.steps_with_tensors.range(..last).next_back()?;
        (seen + 1 < last || !self.steps_with_tensors.contains(&last)).then_some((seen, last))
    }

    /// Takes the first difference from those steps, loaded whole.
    pub fn look_closer(&mut self, ranks: &[[&Run; 2]]) {
        if let Some(pair) = Scan::of(ranks, |_| self.tolerance).differences().first() {
            self.first_difference = Some(Difference::of(pair, ranks.len() > 1, true));
        }
    }
}
