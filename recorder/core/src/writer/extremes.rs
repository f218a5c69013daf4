//! The least, the greatest and the first non-finite value of each scalar, among the steps that are left out.

use std::collections::BTreeMap;

use traintape_schemas::{Kind, Row, Text, name};

use crate::HashMap;

/// Bounds memory where a program makes up a new name at each step.
const MOST_SCALARS: usize = 10_000;

/// Whether it is the loss, which is to be written last and so shed last; its name, optimizer and index.
type Scalar = (bool, Text, Option<Text>, Option<u32>);

#[derive(Default)]
pub(super) struct Extremes {
    waiting: BTreeMap<Scalar, [Option<Row>; 3]>,
    /// The least and the greatest finite value so far.
    ranges: HashMap<Scalar, (f64, f64)>,
}

fn scalar(row: &Row) -> Option<(Scalar, f64)> {
    let value = row.value.filter(|_| row.kind == Kind::Scalar)?;
    Some(((&*row.name == name::LOSS, row.name.clone(), row.optimizer.clone(), row.index), value))
}

impl Extremes {
    /// Takes in any row. Says whether it is a scalar that lies far outside its range so far, and should not wait
    /// for a kill to lose it. Each such value doubles the range, so there are few.
    pub fn is_outlier(&mut self, row: &Row) -> bool {
        let Some((scalar, value)) = scalar(row).filter(|(_, value)| value.is_finite()) else { return false };
        if self.ranges.len() >= MOST_SCALARS && !self.ranges.contains_key(&scalar) {
            return false;
        }
        let (least, greatest) = self.ranges.entry(scalar).or_insert((value, value));
        let width = *greatest - *least;
        let is_outlier = value < *least - width || value > *greatest + width;
        (*least, *greatest) = (least.min(value), greatest.max(value));
        is_outlier
    }

    /// Takes in a row that is left out.
    pub fn add(&mut self, row: Row) {
        let Some((scalar, value)) = scalar(&row) else { return };
        if self.waiting.len() >= MOST_SCALARS && !self.waiting.contains_key(&scalar) {
            return;
        }
        let [least, greatest, spoilt] = self.waiting.entry(scalar).or_default();
        if !value.is_finite() {
            spoilt.get_or_insert(row);
            return;
        }
        if least.as_ref().is_none_or(|least| Some(value) < least.value) {
            *least = Some(row.clone());
        }
        if greatest.as_ref().is_none_or(|greatest| Some(value) > greatest.value) {
            *greatest = Some(row);
        }
    }

    /// Those since the last call.
    pub fn take(&mut self) -> impl Iterator<Item = Row> + use<> {
        std::mem::take(&mut self.waiting).into_values().flat_map(|[least, greatest, spoilt]| {
            let greatest = greatest.filter(|greatest| Some(greatest) != least.as_ref());
            [least, greatest, spoilt].into_iter().flatten()
        })
    }
}
