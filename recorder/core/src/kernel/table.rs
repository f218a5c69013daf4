//! The moments of a large table of which each step changes a few rows, such as an embedding with sparse gradients.
//!
//! They are kept for each block of the table, and merged in a tree. So a step costs what its rows cost, and the
//! result is as exact as a new read would be, the minimum and the maximum included.

use super::measure::dense_moments;
use super::{HostTensor, Isa};
use crate::Moments;

const BLOCK_ELEMENTS: usize = 512;
const BRANCHES: usize = 8;
/// Changed blocks lie far apart and in no cache. So many are touched at once, so that the waits for memory overlap.
const FETCHED_TOGETHER: usize = 16;
const CACHE_LINE: usize = 64;
/// The blocks of each kind that [`Table::seems_unchanged`] reads.
const SPOT_CHECKS: usize = 16;

/// The moments of a contiguous tensor on the host, by parts.
#[derive(Debug)]
pub struct Table {
    /// The blocks come first, and the whole table last.
    levels: Vec<Vec<Moments>>,
    bytes: usize,
    lately_changed: Vec<usize>,
    next_in_turn: usize,
}

/// Merging in pairs takes five square roots for each part, so that is left to unusual numbers.
fn merged(parts: &[Moments]) -> Moments {
    let finite: u64 = parts.iter().map(|part| part.finite).sum();
    let share = 1.0 / finite as f64;
    let average = |value: &dyn Fn(&Moments) -> f64| -> f64 {
        parts.iter().map(|part| part.finite as f64 * share * value(part)).sum()
    };
    let mean = average(&|part| part.mean);
    let variance = average(&|part| part.std.powi(2) + (part.mean - mean).powi(2));
    let is_finite = |part: &Moments| part.finite > 0 && part.nans + part.positive_infs + part.negative_infs == 0;
    if !(parts.iter().all(is_finite) && (1e-280..1e280).contains(&variance)) {
        return parts.iter().copied().fold(Moments::default(), Moments::merge);
    }
    Moments {
        finite,
        zeros: parts.iter().map(|part| part.zeros).sum(),
        mean,
        std: variance.sqrt(),
        mean_abs: average(&|part| part.mean_abs),
        min: parts.iter().map(|part| part.min).fold(f64::INFINITY, f64::min),
        max: parts.iter().map(|part| part.max).fold(f64::NEG_INFINITY, f64::max),
        ..Moments::default()
    }
}

fn blocks<'a>(table: &HostTensor<'a>) -> Option<(&'a [u8], impl Fn(usize) -> Moments + use<'a>)> {
    let (dtype, bytes) = (table.dtype(), table.dense().filter(|_| table.is_contiguous())?);
    let size = BLOCK_ELEMENTS * dtype.size();
    Some((bytes, move |at: usize| dense_moments(dtype, &bytes[at * size..bytes.len().min((at + 1) * size)], Isa::Best)))
}

impl Table {
    /// Reads all of it. `None` if it is empty or not contiguous.
    pub fn of(table: &HostTensor) -> Option<Self> {
        let (bytes, read) = blocks(table).filter(|(bytes, _)| !bytes.is_empty())?;
        let first = Vec::from_iter((0..table.numel().div_ceil(BLOCK_ELEMENTS)).map(read));
        let above = |level: &Vec<Moments>| (level.len() > 1).then(|| level.chunks(BRANCHES).map(merged).collect());
        let levels = std::iter::successors(Some(first), above).collect();
        Some(Self { levels, bytes: bytes.len(), lately_changed: Vec::new(), next_in_turn: 0 })
    }

    /// Reads these rows again, and gives the moments of the whole table. `None` if it has another layout by now.
    pub fn refresh(&mut self, table: &HostTensor, rows: &HostTensor) -> Option<Moments> {
        let (bytes, read) = blocks(table).filter(|(bytes, _)| bytes.len() == self.bytes)?;
        let count = table.shape().next()?;
        let width = table.numel() / count;
        let rows = rows.contiguous::<i64>()?;
        let rows = rows.iter().filter_map(|row| usize::try_from(*row).ok());
        let blocks_of = |row: usize| row * width / BLOCK_ELEMENTS..((row + 1) * width).div_ceil(BLOCK_ELEMENTS);
        let mut changed = Vec::from_iter(rows.filter(|row| *row < count).flat_map(blocks_of));
        changed.sort_unstable();
        changed.dedup();
        self.lately_changed = changed.iter().copied().step_by(1 + changed.len() / SPOT_CHECKS).collect();
        let block_bytes = BLOCK_ELEMENTS * table.dtype().size();
        for group in changed.chunks(FETCHED_TOGETHER) {
            let lines = (0..block_bytes).step_by(CACHE_LINE);
            let places = lines.flat_map(|line| group.iter().map(move |at| at * block_bytes + line));
            std::hint::black_box(places.filter_map(|place| bytes.get(place)).fold(0, |all, byte| all ^ byte));
            group.iter().for_each(|at| self.levels[0][*at] = read(*at));
        }
        for level in 1..self.levels.len() {
            changed.iter_mut().for_each(|at| *at /= BRANCHES);
            changed.dedup();
            for at in &changed {
                self.levels[level][*at] = merged(self.levels[level - 1].chunks(BRANCHES).nth(*at)?);
            }
        }
        self.levels.last()?.first().copied()
    }

    /// Looks for a change that it was not told of, in some of the rows that changed last and in others in turn.
    pub fn seems_unchanged(&mut self, table: &HostTensor) -> bool {
        let Some((_, read)) = blocks(table).filter(|(bytes, _)| bytes.len() == self.bytes) else { return false };
        let known = &self.levels[0];
        self.next_in_turn += SPOT_CHECKS;
        let in_turn = (self.next_in_turn - SPOT_CHECKS..self.next_in_turn).map(|at| at % known.len());
        in_turn.chain(self.lately_changed.iter().copied()).all(|at| read(at) == known[at])
    }
}
