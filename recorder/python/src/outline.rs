//! Tells whether models and optimizers are still put together as they were. Programs replace layers,
//! freeze and cast parameters while they run, and a look at all that in Python at each step would
//! cost more than measuring them.

use std::hash::{BuildHasher, Hash, Hasher};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

type State = foldhash::quality::FixedState;

struct Outline {
    hasher: <State as BuildHasher>::Hasher,
    seen: std::collections::HashSet<usize, State>,
}

impl Outline {
    fn object(&mut self, object: &Bound<'_, PyAny>) {
        object.as_ptr().hash(&mut self.hasher);
    }

    fn tensor(&mut self, tensor: &Bound<'_, PyAny>, is_parameter: bool) -> PyResult<()> {
        let py = tensor.py();
        self.object(tensor);
        if is_parameter && !tensor.is_none() && self.seen.insert(tensor.as_ptr().addr()) {
            for name in
                [intern!(py, "requires_grad"), intern!(py, "dtype"), intern!(py, "device"), intern!(py, "shape")]
            {
                tensor.getattr(name)?.hash()?.hash(&mut self.hasher);
            }
        }
        Ok(())
    }

    /// The values of one of a module's dicts.
    fn entries<'py>(
        &mut self,
        module: &Bound<'py, PyAny>,
        name: &Bound<'py, PyString>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let entries = module.getattr(name)?.cast_into::<PyDict>()?;
        entries.len().hash(&mut self.hasher);
        entries.iter().map(|(key, value)| key.hash().map(|key| key.hash(&mut self.hasher)).map(|()| value)).collect()
    }

    fn modules(&mut self, mut waiting: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        while let Some(module) = waiting.pop() {
            let py = module.py();
            self.object(&module);
            if module.is_none() || !self.seen.insert(module.as_ptr().addr()) {
                continue;
            }
            self.object(&module.getattr(intern!(py, "training"))?);
            for (name, is_parameter) in [(intern!(py, "_parameters"), true), (intern!(py, "_buffers"), false)] {
                self.entries(&module, name)?.iter().try_for_each(|tensor| self.tensor(tensor, is_parameter))?;
            }
            waiting.extend(self.entries(&module, intern!(py, "_modules"))?);
        }
        Ok(())
    }

    fn optimizer(&mut self, optimizer: &Bound<'_, PyAny>) -> PyResult<()> {
        let py = optimizer.py();
        self.object(optimizer);
        for group in optimizer.getattr(intern!(py, "param_groups"))?.try_iter()? {
            self.hasher.write_u8(0);
            for tensor in group?.get_item(intern!(py, "params"))?.try_iter()? {
                self.tensor(&tensor?, true)?;
            }
        }
        Ok(())
    }
}

/// A hash of the modules and their modes, of which tensors they and the optimizers hold, and of the
/// parameters' layouts. It goes by addresses, so it holds only while those objects live. `None` for
/// what cannot be looked at this way, such as scripted modules and lazy parameters.
#[pyfunction]
pub fn outline(models: Vec<Bound<'_, PyAny>>, optimizers: Vec<Bound<'_, PyAny>>) -> Option<u64> {
    let mut outline = Outline { hasher: State::default().build_hasher(), seen: Default::default() };
    outline.modules(models).ok()?;
    optimizers.iter().try_for_each(|optimizer| outline.optimizer(optimizer)).ok()?;
    Some(outline.hasher.finish())
}
