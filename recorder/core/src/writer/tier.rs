//! The order in which rows give way, as a trace nears its largest size.

use std::ops::Range;

use traintape_schemas::{Kind, Row, name};

use super::budget::Fill;

/// Beyond this, a tier's room is used up.
const LAST_LEVEL: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    /// The rows of the private file.
    Samples,
    Tensors,
    /// With all else about passes, and the descriptions, which some runs have anew at each step.
    Batches,
    /// With the ends of steps.
    Scalars,
}

/// How often the room that is left within `thinned` has halved, counting its start; `None` from its end on.
fn level(fill: f64, thinned: Range<f64>) -> Option<u32> {
    let parts = (thinned.end - thinned.start) / (thinned.end - fill);
    match fill {
        _ if fill < thinned.start => Some(0),
        _ if fill >= thinned.end => None,
        _ => Some(1 + parts.log2() as u32).filter(|level| *level < LAST_LEVEL),
    }
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Samples, Self::Tensors, Self::Batches, Self::Scalars];

    /// `None` for the rows about the run as a whole, which always stay.
    pub fn of(row: &Row) -> Option<Self> {
        match row.kind {
            Kind::Run => None,
            kind if kind.is_of_a_tensor() || kind == Kind::Units || row.describes_an_activation() => {
                Some(Self::Tensors)
            }
            Kind::Scalar | Kind::Step => Some(Self::Scalars),
            _ => Some(Self::Batches),
        }
    }

    /// The name of the row that says that it is thinned.
    pub fn notice(self) -> &'static str {
        match self {
            Self::Samples => name::THINNED_SAMPLES,
            Self::Tensors => name::THINNED,
            Self::Batches => name::THINNED_BATCHES,
            Self::Scalars => name::THINNED_SCALARS,
        }
    }

    /// One in so many steps is kept, or none. It is four times sparser at each level, so that each half of the
    /// room lasts twice as long as the one before.
    pub fn every(self, fill: Fill) -> Option<u64> {
        let level = match self {
            Self::Samples => level(fill.trace, 0.35..0.6)?.max(level(fill.private, 0.5..1.0)?),
            Self::Tensors => level(fill.trace, 0.4..0.6)?,
            Self::Batches => level(fill.trace, 0.6..0.7)?,
            Self::Scalars => level(fill.trace, 0.85..1.0)?,
        };
        Some(4u64.pow(level))
    }
}

/// Makes rows fewer that do not fit: the earlier half of the first tier among them goes.
pub(super) fn shed(rows: &mut Vec<Row>) {
    let Some(tier) = rows.iter().filter_map(Tier::of).min() else { return rows.truncate(rows.len() / 2) };
    let is_of_tier = |row: &Row| Tier::of(row) == Some(tier);
    let steps: Vec<_> = rows.iter().filter(|row| is_of_tier(row)).map(|row| row.step).collect();
    let (mut left, middle) = (steps.len().div_ceil(2), steps[(steps.len() - 1) / 2]);
    if tier == Tier::Tensors {
        // A part of a step's tensors would look like a cut in the graph.
        left = steps.iter().rposition(|step| *step == middle).map_or(left, |last| last + 1);
    }
    rows.extract_if(.., |row| is_of_tier(row)).take(left).for_each(drop);
}
