//! A module call inside a compiled graph. Its tensors are not autograd's, so Python measures them and says what they are.

use pyo3::prelude::*;
use traintape_core::{self as core, Site};
use traintape_schemas::Kind;
use traintape_schemas::detail::Layout;

use crate::measure::{Reading, Samples};
use crate::recorder::{Pass, Recorder};

#[pyclass(frozen)]
pub struct CompiledCall {
    core: Py<Recorder>,
    input: Site,
    output: Site,
}

impl CompiledCall {
    fn core(&self) -> &core::Recorder {
        &self.core.get().0
    }
}

#[pymethods]
impl CompiledCall {
    /// Takes the module's next call number in this pass.
    #[new]
    fn new(core: Py<Recorder>, pass: &Pass, name: &str, is_recomputed: bool) -> Self {
        let (pass, name) = (pass.0.clone(), name.into());
        let call = pass.count_call(&name, is_recomputed);
        let input = Site { pass, side: Kind::Input, name, call, index: 0 };
        Self { core, output: Site { side: Kind::Output, ..input.clone() }, input }
    }

    fn input(&self, reading: Reading) {
        self.core().activation(&self.input, reading.0);
    }

    /// Says that the module reads token ids, which makes the trace withhold more.
    fn token_input(&self, shape: Vec<usize>, device: String) {
        self.core().describe_input(&self.input, &Layout { shape, dtype: "int64".into(), device: device.into() });
    }

    fn is_rectified(&self, input: Reading) -> bool {
        self.core().is_rectified(&self.input, &input.0)
    }

    fn units(&self, on: Samples, count: usize) {
        self.core().units(&self.input, on.0, count);
    }

    fn output(&self, reading: Reading) {
        self.core().activation(&self.output, reading.0);
    }

    /// The gradient at the output.
    fn gradient(&self, reading: Reading) {
        self.core().gradient(&self.output, reading.0);
    }
}
