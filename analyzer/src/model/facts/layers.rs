//! The layers that multiply by a matrix, in the order in which they run.

use traintape_schemas::Kind;
use traintape_schemas::roles::{ModuleRole, NameRole};

use super::Flow;
use crate::model::{Parameter, Run, Site};

pub struct Layer<'a> {
    pub module: &'a str,
    /// Its first matrix.
    pub weight: &'a Parameter,
    pub input: Option<&'a Site>,
    pub output: Option<&'a Site>,
    /// The leaves that run just before and just after it.
    pub previous: Option<&'a str>,
    pub next: Option<&'a str>,
    /// The inputs that one unit sums over.
    pub fan_in: Option<f64>,
}

pub fn is_norm(run: &Run, module: &str) -> bool {
    run.has_role(module, ModuleRole::Norm)
}

impl<'a> Layer<'a> {
    pub fn all(run: &'a Run, flow: &Flow<'a>) -> Vec<Self> {
        let is_weight = |parameter: &&Parameter| {
            parameter.is_matrix()
                && NameRole::Weight.is_suggested_by(&parameter.name)
                && !is_norm(run, parameter.module())
        };
        let mut weights: Vec<_> = run.parameters.iter().filter(is_weight).collect();
        weights.dedup_by_key(|weight| weight.module());
        // A norm layer inside a compiled graph shows no calls. Its parameters stay after those defined before them.
        let unseen_norm_after = |module: &str| {
            let mut from_it = run.parameters.iter().map(Parameter::module).skip_while(|own| *own != module);
            let next = from_it.find(|own| *own != module)?;
            (is_norm(run, next) && flow.of_module(next).is_none()).then_some(next)
        };
        let has_unseen_calls = run.why_unseen("activations").is_some();
        let layer = |weight: &'a Parameter| {
            let (module, place) = (weight.module(), flow.place(weight.module()));
            let site = |kind| flow.of_module(module)?.sites(kind).next();
            let neighbour = |by| flow.leaves.get(place?.checked_add_signed(by)?).copied();
            Self {
                module,
                weight,
                input: site(Kind::Input),
                output: site(Kind::Output),
                previous: neighbour(-1),
                next: has_unseen_calls.then(|| unseen_norm_after(module)).flatten().or_else(|| neighbour(1)),
                fan_in: run.fan_in_of(weight),
            }
        };
        weights.into_iter().map(layer).collect()
    }

    pub fn is_table(&self, run: &Run) -> bool {
        run.has_role(self.module, ModuleRole::Embedding)
    }
}
