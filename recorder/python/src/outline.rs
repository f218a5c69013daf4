//! Tells whether models and optimizers are still put together as they were. Programs replace layers,
//! freeze and cast parameters while they run, and a look at all that in Python at each step would
//! cost more than measuring them.

use std::hash::{BuildHasher, Hash, Hasher};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::objects::{attributes, entry};

type State = foldhash::quality::FixedState;
type Objects<'py> = Vec<Bound<'py, PyAny>>;

struct Outline<'py> {
    hasher: <State as BuildHasher>::Hasher,
    seen: std::collections::HashSet<usize, State>,
    tensors: Objects<'py>,
}

impl<'py> Outline<'py> {
    fn object(&mut self, object: &Bound<'_, PyAny>) {
        object.as_ptr().hash(&mut self.hasher);
    }

    fn tensor(&mut self, tensor: Bound<'py, PyAny>, is_parameter: bool) -> PyResult<()> {
        let py = tensor.py();
        self.object(&tensor);
        if is_parameter && !tensor.is_none() && self.seen.insert(tensor.as_ptr().addr()) {
            for name in
                [intern!(py, "requires_grad"), intern!(py, "dtype"), intern!(py, "device"), intern!(py, "shape")]
            {
                tensor.getattr(name)?.hash()?.hash(&mut self.hasher);
            }
        }
        self.tensors.push(tensor);
        Ok(())
    }

    /// The values of one of a module's dicts.
    fn entries(&mut self, entries: Bound<'py, PyAny>) -> PyResult<Objects<'py>> {
        let entries = entries.cast_into::<PyDict>()?;
        entries.len().hash(&mut self.hasher);
        entries.iter().map(|(key, value)| key.hash().map(|key| key.hash(&mut self.hasher)).map(|()| value)).collect()
    }

    fn modules(&mut self, mut waiting: Objects<'py>) -> PyResult<()> {
        while let Some(module) = waiting.pop() {
            let py = module.py();
            self.object(&module);
            if module.is_none() || !self.seen.insert(module.as_ptr().addr()) {
                continue;
            }
            let own = attributes(&module)?;
            self.object(&entry(&own, intern!(py, "training"))?);
            for (name, is_parameter) in [(intern!(py, "_parameters"), true), (intern!(py, "_buffers"), false)] {
                self.entries(entry(&own, name)?)?
                    .into_iter()
                    .try_for_each(|tensor| self.tensor(tensor, is_parameter))?;
            }
            waiting.extend(self.entries(entry(&own, intern!(py, "_modules"))?)?);
        }
        Ok(())
    }

    fn optimizer(&mut self, optimizer: &Bound<'py, PyAny>) -> PyResult<()> {
        let py = optimizer.py();
        self.object(optimizer);
        for group in entry(&attributes(optimizer)?, intern!(py, "param_groups"))?.cast_into::<PyList>()? {
            self.hasher.write_u8(0);
            for tensor in entry(group.cast()?, intern!(py, "params"))?.cast_into::<PyList>()? {
                self.tensor(tensor, true)?;
            }
        }
        Ok(())
    }
}

/// A hash of the modules and their modes, of which tensors they and the optimizers hold, and of the
/// parameters' layouts; and those tensors, whose order is the same for as long as the hash is. `None` for
/// what cannot be looked at this way, such as scripted modules and lazy parameters.
#[pyfunction]
pub fn outline<'py>(models: Objects<'py>, optimizers: Objects<'py>) -> Option<(u64, Objects<'py>)> {
    let mut outline = Outline { hasher: State::default().build_hasher(), seen: Default::default(), tensors: vec![] };
    outline.modules(models).ok()?;
    optimizers.iter().try_for_each(|optimizer| outline.optimizer(optimizer)).ok()?;
    Some((outline.hasher.finish(), outline.tensors))
}
