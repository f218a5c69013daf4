//! Judges what the active checks measure. The checks for unit tests, in PyTorch and in tch, and the
//! analyzer all use this one judge, so they cannot disagree.

use crate::probe::{CallChange, Changes, Gradients, Measurements, OutputChange, Rounded, TensorChange, Trial};

/// A change must be this many times the difference between two passes on the same batch.
const NOISE_FACTOR: f64 = 4.0;

/// The relative change that rounding explains, for a dtype as PyTorch spells it.
///
/// Replacing a sample can change the shapes that kernels see, and so how the other samples' sums are
/// rounded: in a mixture of experts, with packed sequences, or when padding is trimmed. Measured on
/// a CPU with DistilGPT-2, MiniLM and small models, in units of the dtype's epsilon:
///
/// | dtype | Healthy, at most | Mixing, at least |
/// |---|---|---|
/// | float32 | 3.5 | 150,000 |
/// | float16 | 0.71 | 19 |
/// | bfloat16 | 0.92 | 4.8, except for one case of 36 at 2.3 |
///
/// So 16-bit floats get 4 epsilons, which is as far from the healthy models as bfloat16 allows. Wider
/// floats have room for 64, which covers longer sums.
fn rounding_error(dtype: &str) -> f64 {
    let narrow = |mantissa_bits: i32| 4.0 * 0.5f64.powi(mantissa_bits);
    match dtype {
        "float64" | "complex128" => 64.0 * f64::EPSILON,
        "float32" | "complex64" => 64.0 * f64::from(f32::EPSILON),
        "float16" | "complex32" => narrow(10),
        "bfloat16" => narrow(7),
        _ if dtype.starts_with("float8_e4m3") => narrow(3),
        _ if dtype.starts_with("float8_e5m2") => narrow(2),
        // Integers and booleans are exact.
        _ => 0.0,
    }
}

/// Whether a relative change is larger than rounding and the model's own noise explain.
pub fn exceeds_tolerance(change: Rounded, dtype: &str, noise: Rounded) -> bool {
    change.get() > rounding_error(dtype).max(NOISE_FACTOR * noise.get())
}

/// What a check found.
#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// The modules or parameters at fault, by their paths, the origin first.
    pub places: Vec<String>,
    /// The model's inputs or outputs that are at fault.
    pub tensors: Vec<String>,
    /// What was found, in words.
    pub notes: Vec<String>,
}

impl Verdict {
    /// Everything that is at fault, as it is shown. A check passes if there is nothing.
    pub fn culprits(&self) -> Vec<String> {
        self.places.iter().map(|place| shown(place).into()).chain(self.tensors.iter().cloned()).collect()
    }
}

/// The root module has no name.
fn shown(module: &str) -> &str {
    if module.is_empty() { "(model)" } else { module }
}

fn is_inside(inner: &str, outer: &str) -> bool {
    if outer.is_empty() {
        !inner.is_empty()
    } else {
        inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('.'))
    }
}

impl Measurements {
    /// Applies the thresholds.
    pub fn verdict(&self) -> Verdict {
        match self {
            Self::WithoutGradient(parameters) => Verdict { places: parameters.clone(), ..Verdict::default() },
            Self::Gradients(gradients) => gradients.verdict(),
            Self::Changes(changes) => changes.verdict(),
        }
    }
}

fn flows(norm: Option<Rounded>) -> bool {
    norm.is_some_and(|norm| norm.get() > 0.0 && norm.get().is_finite())
}

impl Gradients {
    fn verdict(&self) -> Verdict {
        let unreached = self.tensors.iter().filter(|tensor| !flows(tensor.norm));
        let tensors: Vec<_> = unreached.map(|tensor| tensor.name.clone()).collect();
        let mut notes: Vec<_> =
            tensors.iter().map(|name| format!("no finite, non-zero gradient reaches {name}")).collect();
        let mut at_fault: Vec<_> =
            self.modules.iter().rev().filter(|own| own.is_trainable && own.parameters_norm.is_none()).collect();
        // A zero gradient at a module can be meant, as before a layer that starts at zero. It counts
        // only if an input is cut off too.
        let blocked =
            self.modules.iter().rposition(|own| own.norm.is_none() || (!flows(own.norm) && !tensors.is_empty()));
        if let Some(at) = blocked.filter(|_| !(at_fault.is_empty() && tensors.is_empty())) {
            let last = &self.modules[at];
            let place = match self.modules.get(at + 1).filter(|next| !is_inside(&last.name, &next.name)) {
                Some(next) => format!("between {} and {}", shown(&last.name), next.name),
                None => format!("after {}", shown(&last.name)),
            };
            notes.insert(0, format!("the gradient stops {place}"));
            at_fault.insert(0, last);
        }
        let mut seen = std::collections::HashSet::new();
        let places = at_fault.into_iter().map(|own| &own.name).filter(|name| seen.insert(*name)).cloned().collect();
        Verdict { places, tensors, notes }
    }
}

impl OutputChange {
    /// Whether one of its changes is larger than the tolerance.
    pub fn counts(&self, change: Rounded) -> bool {
        exceeds_tolerance(change, &self.dtype, self.noise)
    }

    /// A change of any size counts here, since a fresh model's output may depend very little on its input.
    pub fn depends_on_its_input(&self) -> bool {
        self.own.get() > 0.0
    }
}

fn any_is_mixed(tensors: &[TensorChange]) -> bool {
    tensors.iter().any(|tensor| exceeds_tolerance(tensor.mixing, &tensor.dtype, tensor.noise))
}

impl Trial {
    /// Whether any output of one sample depends on another sample.
    pub fn mixes(&self) -> bool {
        self.outputs.iter().any(|output| output.counts(output.to_others) || output.counts(output.from_others))
    }

    /// The innermost module around a call that was itself called.
    fn caller_of(&self, call: &CallChange) -> Option<&str> {
        let outer = self.calls.iter().map(|other| other.module.as_str()).filter(|outer| is_inside(&call.module, outer));
        outer.max_by_key(|outer| outer.len())
    }

    /// The first module whose own code mixes samples, and where in that code.
    fn first_mixer(&self) -> Option<(&str, String)> {
        let call = self.calls.iter().find(|call| any_is_mixed(&call.inputs) || any_is_mixed(&call.outputs))?;
        let name = call.module.as_str();
        Some(match (any_is_mixed(&call.inputs), self.caller_of(call)) {
            _ if name.is_empty() => (name, "in the model's own code".into()),
            (true, Some("")) => ("", format!("in the model's own code, just before module {name}")),
            (true, Some(caller)) => (caller, format!("in the code of {caller}, just before module {name}")),
            (true, None) => (name, format!("just before module {name}")),
            (false, _) => (name, format!("in module {name}")),
        })
    }
}

impl Changes {
    /// The samples stay apart if they do so along any of the axes that were tried.
    fn verdict(&self) -> Verdict {
        let Some(trial) = self.trials.iter().find(|trial| !trial.mixes()).or(self.trials.first()) else {
            return Verdict::default();
        };
        if trial.mixes() {
            let (module, place) = trial.first_mixer().unwrap_or((&self.model, "in the model's own code".into()));
            let notes = vec![format!("samples first mix {place}")];
            Verdict { places: vec![module.into()], tensors: Vec::new(), notes }
        } else if trial.outputs.iter().any(OutputChange::depends_on_its_input) {
            Verdict::default()
        } else {
            let tensors = trial.outputs.iter().map(|output| output.name.clone()).collect();
            let notes = vec![format!("no output of sample {} depends on its input", trial.sample)];
            Verdict { places: Vec::new(), tensors, notes }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn verdict(measurements: Value) -> (Vec<String>, Vec<String>) {
        let verdict = serde_json::from_value::<Measurements>(measurements).unwrap().verdict();
        (verdict.culprits(), verdict.notes)
    }

    #[test]
    fn the_tolerance_follows_the_dtype_and_the_noise() {
        let exceeds = |change: f64, dtype, noise: f64| exceeds_tolerance(change.into(), dtype, noise.into());
        let limits = [
            ("float32", 7.6e-6, 7.7e-6),
            ("float16", 0.0039, 0.004),
            ("bfloat16", 0.031, 0.032),
            ("int64", 0.0, 1e-18),
        ];
        for (dtype, within, beyond) in limits {
            assert!(!exceeds(within, dtype, 0.0) && exceeds(beyond, dtype, 0.0), "{dtype}");
        }
        assert!(!exceeds(0.4, "float32", 0.1) && exceeds(0.41, "float32", 0.1));
    }

    #[test]
    fn mixing_before_a_module_is_blamed_on_its_caller() {
        let mixed = json!([{"dtype": "float32", "mixing": 0.5}]);
        let judged = |modules: &[&str]| {
            let mut calls: Vec<_> = modules.iter().map(|module| json!({"module": module})).collect();
            calls[0]["inputs"] = mixed.clone();
            let outputs = [json!({"dtype": "float32", "own": 1, "to_others": 0.5})];
            verdict(json!({"changes": {"trials": [{"outputs": outputs, "calls": calls}]}}))
        };
        let (culprits, notes) = judged(&["block.layers.0", "blo", "block", ""]);
        assert_eq!(culprits, ["block"]);
        assert_eq!(notes, ["samples first mix in the code of block, just before module block.layers.0"]);
        assert_eq!(judged(&["head", ""]).0, ["(model)"]);
        assert_eq!(judged(&["head"]).0, ["head"]);
    }

    #[test]
    fn one_axis_that_keeps_the_samples_apart_is_enough() {
        let trial = |from_others: f64| json!({"outputs": [{"dtype": "float16", "own": 1, "from_others": from_others}]});
        assert_eq!(verdict(json!({"changes": {"trials": [trial(0.5), trial(0.001)]}})), Default::default());
        assert_eq!(verdict(json!({"changes": {"model": "actor", "trials": [trial(0.5), trial(0.01)]}})).0, ["actor"]);
    }

    #[test]
    fn a_zero_gradient_counts_only_if_it_cuts_off_an_input() {
        let modules = json!([
            {"name": "body", "norm": 0, "is_trainable": true, "parameters_norm": 0},
            {"name": "head", "norm": 1, "is_trainable": true, "parameters_norm": 1},
        ]);
        assert_eq!(verdict(json!({"gradients": {"modules": modules}})), Default::default());
        let (culprits, notes) =
            verdict(json!({"gradients": {"modules": modules, "tensors": [{"name": "input", "norm": 0}]}}));
        assert_eq!(culprits, ["body", "input"]);
        assert_eq!(notes, ["the gradient stops between body and head", "no finite, non-zero gradient reaches input"]);
    }
}
