//! The `detail` of a `probe` row: what an active check measured. [`checks`](crate::checks) judges it.
//!
//! The probe runs on a few samples, so it stores only norms and relative changes, each rounded to
//! two digits.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::privacy::two_digits;

/// A measured number, rounded to two significant digits. JSON has no NaN or infinity, so those
/// are written as strings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rounded(f64);

impl Rounded {
    /// The number.
    pub fn get(self) -> f64 {
        self.0
    }
}

impl From<f64> for Rounded {
    fn from(exact: f64) -> Self {
        Self(two_digits(exact))
    }
}

impl Serialize for Rounded {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() { serializer.serialize_f64(self.0) } else { serializer.collect_str(&self.0) }
    }
}

impl<'de> Deserialize<'de> for Rounded {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Written {
            Number(f64),
            Text(String),
        }
        match Written::deserialize(deserializer)? {
            Written::Number(number) => Ok(number.into()),
            Written::Text(text) => text.parse::<f64>().map(Into::into).map_err(de::Error::custom),
        }
    }
}

/// One active check on one model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    /// `None` if the check could not run, and in format 1.
    #[serde(flatten)]
    pub measurements: Option<Measurements>,
    /// Why the check could not run. In format 1, also what it found.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// Format 1 has the recorder's verdict in place of measurements.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<bool>,
    /// In format 1, the modules or parameters at fault, the origin first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub culprits: Vec<String>,
}

impl Probe {
    /// A check that ran.
    pub fn measured(measurements: Measurements) -> Self {
        Self { measurements: Some(measurements), ..Self::default() }
    }

    /// A check that could not run.
    pub fn skipped(reason: impl Into<String>) -> Self {
        Self { notes: vec![reason.into()], ..Self::default() }
    }

    /// Visits every name that the user chose, outside the notes.
    pub fn rename(&mut self, mut module_or_parameter: impl FnMut(&mut String), input_or_output: impl Fn(&mut String)) {
        self.culprits.iter_mut().for_each(&mut module_or_parameter);
        match &mut self.measurements {
            Some(Measurements::WithoutGradient(parameters)) => parameters.iter_mut().for_each(module_or_parameter),
            Some(Measurements::Gradients(Gradients { tensors, modules })) => {
                tensors.iter_mut().for_each(|tensor| input_or_output(&mut tensor.name));
                modules.iter_mut().for_each(|module| module_or_parameter(&mut module.name));
            }
            Some(Measurements::Changes(changes)) => {
                module_or_parameter(&mut changes.model);
                for trial in &mut changes.trials {
                    trial.outputs.iter_mut().for_each(|output| input_or_output(&mut output.name));
                    trial.calls.iter_mut().for_each(|call| module_or_parameter(&mut call.module));
                }
            }
            None => {}
        }
    }
}

/// What each check measures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measurements {
    /// `differentiable`: the trainable parameters that got no gradient from the loss.
    WithoutGradient(Vec<String>),
    /// `gradient_flow`
    Gradients(Gradients),
    /// `batch_independence`
    Changes(Changes),
}

/// The gradients of a sum of the model's outputs, with arbitrary weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gradients {
    /// The float inputs, and the intermediate tensors that the model returns.
    pub tensors: Vec<TensorGradient>,
    /// The modules that ran, in the order in which they returned.
    pub modules: Vec<ModuleGradient>,
}

/// The gradient at one of the model's inputs or outputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TensorGradient {
    /// Such as `input['pixels']`.
    pub name: String,
    /// `None` if no gradient arrived.
    pub norm: Option<Rounded>,
}

/// The gradients of one module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModuleGradient {
    /// The module's path.
    pub name: String,
    /// At its output; `None` if no gradient arrived.
    pub norm: Option<Rounded>,
    /// Whether it has trainable parameters of its own.
    pub is_trainable: bool,
    /// Of those parameters together; `None` if none of them got a gradient.
    pub parameters_norm: Option<Rounded>,
}

/// How a model's tensors change when samples of the batch are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    /// The model's path, which is empty unless the run has several models.
    pub model: String,
    /// One for each axis of the input that was tried as the batch axis.
    pub trials: Vec<Trial>,
    /// Whether it is possible that none of those is the batch axis, as for the nodes of a graph.
    pub may_lack_batch_axis: bool,
}

/// Four forward passes: two on the batch as it is, one with one sample replaced, and one with all
/// the other samples replaced. Each change is the largest change of an element, divided by the
/// tensor's largest absolute value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    /// The axis of the input that was taken as the batch axis.
    pub axis: u32,
    /// The sample's index along it.
    pub sample: u64,
    /// The outputs that have a part for each sample.
    pub outputs: Vec<OutputChange>,
    /// The modules' calls, in the order in which they returned. They take a copy of every activation,
    /// so they are measured only if an output changed by more than the tolerance.
    pub calls: Vec<CallChange>,
}

/// How one of the model's outputs changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OutputChange {
    /// Such as `output['logits']`.
    pub name: String,
    /// As PyTorch spells it.
    pub dtype: String,
    /// The change between the two passes on the same batch.
    pub noise: Rounded,
    /// The change of the sample's part when the sample is replaced.
    pub own: Rounded,
    /// The change of the other samples' parts when the sample is replaced.
    pub to_others: Rounded,
    /// The change of the sample's part when the other samples are replaced.
    pub from_others: Rounded,
}

/// How the tensors of one call changed. Those whose `mixing` is 0 may be left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallChange {
    /// The module's path.
    pub module: String,
    /// Its inputs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<TensorChange>,
    /// Its outputs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<TensorChange>,
}

/// How a tensor inside the model changed. Its batch axis is not known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TensorChange {
    /// As PyTorch spells it.
    pub dtype: String,
    /// The change between the two passes on the same batch.
    pub noise: Rounded,
    /// The largest change that cannot be explained by samples that stay apart: that of an element which
    /// changes in both passes with replaced samples, or that which the sample causes outside its own
    /// index along every axis that is as long as the batch.
    pub mixing: Rounded,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_stored_with_two_digits_and_need_not_be_finite() {
        let tensor = |norm: Option<f64>| TensorGradient { name: "x".into(), norm: norm.map(Into::into) };
        let tensors = [Some(1.2345e-30), Some(f64::INFINITY), None].map(tensor).into();
        let probe = Probe::measured(Measurements::Gradients(Gradients { tensors, modules: Vec::new() }));
        let json = serde_json::to_string(&probe).unwrap();
        let tensors = r#"[{"name":"x","norm":1.2e-30},{"name":"x","norm":"inf"},{"name":"x","norm":null}]"#;
        assert_eq!(json, format!(r#"{{"gradients":{{"tensors":{tensors},"modules":[]}}}}"#));
        assert_eq!(serde_json::from_str::<Probe>(&json.replacen('{', r#"{"added":1,"#, 1)).unwrap(), probe);
        assert_eq!(serde_json::from_str::<Rounded>("0.98765").unwrap().get(), 0.99);
        assert!(serde_json::from_str::<Rounded>(r#""nan""#).unwrap().get().is_nan());
    }
}
