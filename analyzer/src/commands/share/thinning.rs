//! Chooses the rows of a run that fit in a bundle. Scalars, steps' ends and descriptions of the run always stay.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;
use traintape_schemas::{Kind, Role, Row, Text};

use crate::support::words::some_of;
use crate::trace::Traces;

/// An estimate, which the size of each try corrects.
const BYTES_OF_A_ROW: u64 = 18;
/// The steps at each end, and on each side of a finding's ends, that always stay.
const ESSENTIAL: usize = 2;
/// Further findings' steps get no room of their own.
const MOST_ANCHORS: usize = 16;
/// The rules on data need every batch, and the others cope with few tensors. So each class may take
/// this fraction of the room that those before it left.
const FIRST_CLAIM: f64 = 0.6;

/// What can be left out of a step, in the order of its claim to the room.
#[derive(Clone, Copy)]
enum Class {
    Passes,
    Tensors,
}

const CLASSES: [(Class, &str); 2] =
    [(Class::Passes, "the batches, loss functions and signals"), (Class::Tensors, "the tensors")];

fn class_of(kind: Kind) -> Option<Class> {
    match kind {
        Kind::Scalar | Kind::Step => None,
        _ if kind.is_description() => None,
        _ if kind.is_of_a_tensor() || kind == Kind::Units => Some(Class::Tensors),
        _ => Some(Class::Passes),
    }
}

/// How the kept steps are divided, as fractions.
#[derive(Clone, Copy)]
pub struct Spread {
    each_end: f64,
    findings: f64,
    regular: f64,
}

/// Tried in turn: some rules need unbroken stretches, and others an even sample.
pub const SPREADS: [Spread; 3] = [
    Spread { each_end: 0.15, findings: 0.2, regular: 0.5 },
    Spread { each_end: 0.02, findings: 0.06, regular: 0.9 },
    Spread { each_end: 0.3, findings: 0.39, regular: 0.01 },
];

/// For each of some steps, how many must be kept for it to be among them; 0 for the essential ones.
fn priorities(steps: &[u64], anchors: &[u64], spread: Spread) -> Vec<f64> {
    let anchors: Vec<_> =
        anchors.iter().take(MOST_ANCHORS).map(|anchor| steps.partition_point(|step| step < anchor)).collect();
    let unused_bits = (steps.len() / 2).leading_zeros();
    let priority = |at: usize| {
        let from_an_end = at.min(steps.len() - 1 - at);
        let from_a_finding = anchors.iter().map(|anchor| anchor.abs_diff(at)).min().unwrap_or(usize::MAX);
        if from_an_end.min(from_a_finding) < ESSENTIAL {
            return 0.0;
        }
        // Reversed bits halve the gaps again and again. In pairs, so that optimizers that take turns are both seen.
        let in_grid = (at / 2).reverse_bits().checked_shr(unused_bits).unwrap_or(0);
        let near_finding = from_a_finding as f64 * (2 * anchors.len().max(1)) as f64 / spread.findings;
        (from_an_end as f64 / spread.each_end).min(near_finding).min((2 * in_grid + 1) as f64 / spread.regular)
    };
    (0..steps.len()).map(priority).collect()
}

/// The steps of a class that stay, of so many.
struct Kept {
    steps: BTreeSet<u64>,
    all: usize,
}

/// The default keeps everything.
#[derive(Default)]
pub struct Plan {
    /// By class; `None` where all stay.
    kept: [Option<Kept>; 2],
    /// The descriptions of activations that hold at a kept step, by rank, step and order.
    descriptions: HashSet<(u32, u64, u64)>,
    bytes: u64,
    has_spare_steps: bool,
}

impl Plan {
    fn keeps(&self, class: Class, step: u64) -> bool {
        self.kept[class as usize].as_ref().is_none_or(|kept| kept.steps.contains(&step))
    }

    pub fn takes(&self, step: u64, kind: Kind) -> bool {
        class_of(kind).is_none_or(|class| self.keeps(class, step))
    }

    /// What stays of a row that it [takes](Self::takes).
    pub fn trimmed(&self, rank: u32, row: Row) -> Option<Row> {
        let is_thinned = row.describes_an_activation() && self.kept[Class::Tensors as usize].is_some();
        (!is_thinned || self.descriptions.contains(&(rank, row.step, row.order))).then_some(row)
    }

    pub fn is_whole(&self) -> bool {
        self.kept.iter().all(Option::is_none)
    }

    /// Whether it has the essential steps alone.
    pub fn is_least(&self) -> bool {
        !self.has_spare_steps
    }

    /// The estimate for the rows that it chose.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn left_out(&self) -> Vec<String> {
        let line = |&(class, what): &(Class, &str)| {
            let kept = self.kept[class as usize].as_ref()?;
            Some(format!(
                "{what} of {}, to keep the bundle within its size limit",
                some_of(kept.all - kept.steps.len(), kept.all, "step")
            ))
        };
        CLASSES.iter().rev().filter_map(line).collect()
    }
}

type DescriptionKey = (u32, Option<Role>, Text, Option<u32>, Option<u32>);

/// What the rows of a run would take.
#[derive(Default)]
pub struct Survey {
    /// By class and step, over all ranks.
    bytes: [BTreeMap<u64, u64>; 2],
    fixed_bytes: u64,
    /// For each activation, the steps and orders of its descriptions.
    descriptions: HashMap<DescriptionKey, Vec<(u64, u64)>>,
}

impl Survey {
    pub fn of(traces: &Traces) -> Result<Self> {
        let mut survey = Self::default();
        for trace in &traces.files {
            trace.rows(
                |_, _| true,
                |_, rank, row| -> Result<()> {
                    survey.add(rank, row);
                    Ok(())
                },
            )?;
        }
        survey.descriptions.values_mut().for_each(|history| history.sort_unstable());
        Ok(survey)
    }

    fn add(&mut self, rank: u32, row: Row) {
        match class_of(row.kind) {
            Some(class) => *self.bytes[class as usize].entry(row.step).or_default() += BYTES_OF_A_ROW,
            None if row.describes_an_activation() => {
                let key = (rank, row.role, row.name, row.call, row.index);
                self.descriptions.entry(key).or_default().push((row.step, row.order));
            }
            None => self.fixed_bytes += BYTES_OF_A_ROW,
        }
    }

    /// Of the rows that always stay.
    pub fn fixed_bytes(&self) -> u64 {
        self.fixed_bytes
    }

    fn descriptions_for(&self, kept: &BTreeSet<u64>) -> HashSet<(u32, u64, u64)> {
        let mut needed = HashSet::new();
        for ((rank, ..), history) in &self.descriptions {
            let untils = history.iter().skip(1).map(|(step, _)| *step).chain([u64::MAX]);
            let holding =
                history.iter().zip(untils).filter(|((step, _), until)| kept.range(*step..=*until).next().is_some());
            needed.extend(holding.map(|((step, order), _)| (*rank, *step, *order)));
        }
        needed
    }

    /// Fills `room` bytes with the ends of the run, the steps around the `anchors`, and a regular sample.
    pub fn plan(&self, room: u64, anchors: &[u64], spread: Spread) -> Plan {
        let mut plan = Plan::default();
        let total = |class: Class| self.bytes[class as usize].values().sum::<u64>();
        for (at, (class, _)) in CLASSES.into_iter().enumerate() {
            let (bytes, left) = (&self.bytes[class as usize], room.saturating_sub(plan.bytes));
            let later: u64 = CLASSES[at + 1..].iter().map(|(class, _)| total(*class)).sum();
            let mut own_room = left.saturating_sub(later).max((left as f64 * FIRST_CLAIM) as u64);
            let steps: Vec<u64> = bytes.keys().copied().collect();
            let mut ranked: Vec<_> = priorities(&steps, anchors, spread).into_iter().zip(bytes).collect();
            ranked.sort_by(|left, right| left.0.total_cmp(&right.0));
            let mut kept = BTreeSet::new();
            for (priority, (step, bytes)) in ranked {
                if priority > 0.0 && *bytes > own_room {
                    break;
                }
                (own_room, plan.bytes) = (own_room.saturating_sub(*bytes), plan.bytes + bytes);
                plan.has_spare_steps |= priority > 0.0;
                kept.insert(*step);
            }
            plan.kept[class as usize] = (kept.len() < steps.len()).then_some(Kept { steps: kept, all: steps.len() });
        }
        // Tensors mean nothing without their passes.
        if let [Some(passes), tensors] = &mut plan.kept {
            let is_kept = |step: &&u64| tensors.as_ref().is_none_or(|kept| kept.steps.contains(step));
            passes.steps.extend(self.bytes[Class::Tensors as usize].keys().filter(is_kept));
        }
        plan.kept[Class::Passes as usize].take_if(|passes| passes.steps.len() >= passes.all);
        plan.descriptions =
            plan.kept[Class::Tensors as usize].iter().flat_map(|kept| self.descriptions_for(&kept.steps)).collect();
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(bytes_of_a_step: [u64; 2]) -> Survey {
        Survey {
            bytes: bytes_of_a_step.map(|bytes| (0..10_000).map(|step| (step, bytes)).collect()),
            ..Survey::default()
        }
    }

    #[test]
    fn tensors_go_first_and_stay_at_the_ends_and_around_a_finding() {
        for spread in SPREADS {
            let plan = survey([300, 10_000]).plan(10_000_000, &[4321], spread);
            assert!((9_900_000..=10_000_000).contains(&plan.bytes()));
            assert!([0, 1, 4319, 4321, 4323, 9998, 9999].iter().all(|step| plan.takes(*step, Kind::Grad)));
            assert_eq!(
                plan.left_out(),
                ["the tensors of 9,300 of 10,000 steps, to keep the bundle within its size limit"]
            );
        }
    }

    #[test]
    fn no_long_stretch_is_left_without_tensors() {
        let plan = survey([0, 1]).plan(400, &[], SPREADS[0]);
        assert!((0..100).all(|part| (100 * part..100 * part + 200).any(|step| plan.takes(step, Kind::Grad))));
    }

    #[test]
    fn scalars_and_the_essential_steps_stay_without_any_room() {
        let plan = survey([300, 10_000]).plan(0, &[4321], SPREADS[0]);
        assert!(plan.is_least() && plan.takes(77, Kind::Scalar) && !plan.takes(77, Kind::Batch));
        assert!(
            [0, 4320, 4321, 9999].iter().all(|step| plan.takes(*step, Kind::Grad) && plan.takes(*step, Kind::Batch))
        );
    }
}
