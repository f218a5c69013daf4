//! Keeps a trace within its size, by writing tensor rows for ever fewer steps.

use std::collections::{BTreeMap, VecDeque};

use traintape_schemas::{Kind, Role, Row, Text, detail, name};

use crate::schedule::STEPS_AFTER_HARM;

/// The latest steps whose tensor rows wait in the ring, and the most rows that it holds.
const RING_STEPS: usize = 16;
const RING_ROWS: usize = 100_000;
/// A little more than a row takes, to judge the size between two writes.
const ROW_BYTES: u64 = 24;
/// Beyond this, the trace is full.
const LAST_LEVEL: u32 = 12;

/// Whether it is an output, its module, its call and its index.
type Activation = (bool, Text, Option<u32>, Option<u32>);

pub(super) struct Thinning {
    max_size: u64,
    /// How often the room that is left has halved.
    level: u32,
    /// The latest step with tensor rows, how many such steps came before, and whether it is kept.
    current: Option<(u64, u64, bool)>,
    ring: VecDeque<Vec<Row>>,
    /// The latest unwritten description of each activation. With varying shapes, each step has new ones.
    shapes: BTreeMap<Activation, Row>,
    in_full_until: Option<u64>,
    last_step: u64,
}

impl Thinning {
    pub fn new(max_size: u64) -> Self {
        Self {
            max_size,
            level: 0,
            current: None,
            ring: VecDeque::new(),
            shapes: BTreeMap::new(),
            in_full_until: None,
            last_step: 0,
        }
    }

    /// Four times sparser at each level, so that each half of the room lasts twice as long as the one before.
    fn every(&self) -> Option<u64> {
        (self.level < LAST_LEVEL).then(|| 4u64.pow(self.level))
    }

    fn keeps(&mut self, step: u64) -> bool {
        if let Some((_, _, is_kept)) = self.current.filter(|current| current.0 == step) {
            return is_kept;
        }
        let number = self.current.map_or(0, |(_, number, _)| number + 1);
        // In pairs, so that optimizers that take turns are both seen.
        let is_kept =
            self.every().is_some_and(|every| (number / 2).is_multiple_of(every)) || Some(step) <= self.in_full_until;
        self.current = Some((step, number, is_kept));
        self.ring.push_back(Vec::new());
        while self.ring.len() > RING_STEPS
            || (self.ring.len() > 2 && self.ring.iter().map(Vec::len).sum::<usize>() > RING_ROWS)
        {
            self.ring.pop_front();
        }
        is_kept
    }

    /// Thins further if `size` calls for it, and returns the row that says so.
    fn adapt(&mut self, size: u64, at: &Row) -> Option<Row> {
        let left = self.max_size.saturating_sub(size);
        let level = self.max_size.checked_div(left).map_or(LAST_LEVEL, |parts| parts.ilog2().min(LAST_LEVEL));
        (level > self.level).then(|| {
            self.level = level;
            let notice = Row::new(Kind::Run, name::THINNED).with_detail(&detail::Thinned { every: self.every() });
            Row { step: at.step, order: at.order, ..notice }
        })
    }

    /// The rows to write now, with `size` bytes written so far.
    pub fn admit(&mut self, rows: Vec<Row>, size: u64) -> Vec<Row> {
        let mut admitted = Vec::with_capacity(rows.len() + 1);
        for row in rows {
            if std::mem::replace(&mut self.last_step, row.step) != row.step {
                admitted.extend(self.adapt(size + admitted.len() as u64 * ROW_BYTES, &row));
            }
            let is_shape = row.describes_an_activation();
            if !(row.kind.is_of_a_tensor() || row.kind == Kind::Units || is_shape) {
                admitted.push(row);
            } else if self.keeps(row.step) {
                if !self.shapes.is_empty() {
                    admitted.extend(std::mem::take(&mut self.shapes).into_values());
                }
                admitted.push(row);
            } else if is_shape {
                self.shapes.insert((row.role == Some(Role::Output), row.name.clone(), row.call, row.index), row);
            } else if let Some(waiting) = self.ring.back_mut().filter(|waiting| waiting.len() < RING_ROWS) {
                waiting.push(row);
            }
        }
        admitted
    }

    /// The rows that wait, for the run's end or its first NaN or Inf. The next steps are kept whole.
    pub fn release(&mut self) -> Vec<Row> {
        self.in_full_until = Some(self.last_step + STEPS_AFTER_HARM);
        self.current = self.current.map(|(step, number, _)| (step, number, true));
        self.ring.drain(..).flatten().chain(std::mem::take(&mut self.shapes).into_values()).collect()
    }
}
