//! The core's moments of a table with sparse gradients.

use pyo3::prelude::*;
use traintape_core::{self as core, kernel};

use crate::host::Located;
use crate::measure::Reading;

#[pyclass]
#[derive(Default)]
pub struct TableMoments(Option<kernel::Table>);

#[pymethods]
impl TableMoments {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Makes the next call of `after` read the whole table, if that has changed in a way that it was not told of.
    fn check(&mut self, table: &Bound<'_, PyAny>, is_known_to_differ: bool) {
        let located = Located::new(table).filter(|_| !is_known_to_differ);
        let view = located.as_ref().and_then(Located::view);
        self.0.take_if(|known| !view.is_some_and(|view| known.seems_unchanged(&view)));
    }

    /// The table's reading after these rows have changed. `None` unless it is contiguous and on the host.
    fn after(&mut self, table: &Bound<'_, PyAny>, rows: &Bound<'_, PyAny>) -> Option<Reading> {
        let (table, rows) = (Located::new(table)?, Located::new(rows)?);
        let (table, rows) = (table.view()?, rows.view()?);
        let mut known = self.0.take().or_else(|| kernel::Table::of(&table))?;
        let moments = known.refresh(&table, &rows)?;
        self.0 = Some(known);
        Some(Reading(core::Reading::on_host(&table, moments)))
    }
}
