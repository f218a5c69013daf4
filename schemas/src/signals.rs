//! Signals: the numbers that a recorder measures for the analyzer, beyond the statistics of tensors.
//!
//! Each signal is declared once, in the list below. The recorder, the redactor, the loader, the anonymizer and
//! the table in `docs/format.md` all follow from the declaration.

use strum::IntoStaticStr;

/// What one measurement of a signal belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    /// One step of one optimizer.
    Step,
    /// One module at one step.
    Module,
    /// One backward pass, and the gradients of one optimizer.
    Backward,
    /// One forward pass. If the signal is measured several times in a pass, `call` numbers the measurements.
    Pass,
    /// One call of one module in a forward pass.
    Call,
}

/// Whether a signal's value may be in a trace or a bundle, which people post.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Sharing {
    /// The value says nothing about a single sample.
    Always,
    /// The value is a statistic of the targets. In a small batch it is rounded or withheld, as theirs are.
    LikeTargets,
    /// Only the private file holds the value.
    Never,
}

/// The declaration of a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signal {
    /// Its name in the trace.
    pub name: &'static str,
    /// What one measurement belongs to.
    pub scope: Scope,
    /// Whether its value may be posted.
    pub sharing: Sharing,
    /// What it measures, for `docs/format.md`.
    pub meaning: &'static str,
}

/// Stands between a signal's name and its module's in the `name` column.
const BEFORE_MODULE: char = '/';

impl Signal {
    /// The declared signal with this name.
    pub fn named(name: &str) -> Option<Self> {
        ALL.iter().copied().find(|signal| signal.name == name)
    }

    /// The declared signal that a row with this `name` column measures.
    pub fn of_row(row_name: &str) -> Option<Self> {
        Self::named(split_row_name(row_name).0)
    }
}

/// The `name` column of a row that measures `signal` at `module`.
pub fn row_name(signal: &str, module: Option<&str>) -> String {
    module.map_or_else(|| signal.into(), |module| format!("{signal}{BEFORE_MODULE}{module}"))
}

/// The signal and the module in a [`row_name`].
pub fn split_row_name(row_name: &str) -> (&str, Option<&str>) {
    row_name.split_once(BEFORE_MODULE).map_or((row_name, None), |(signal, module)| (signal, Some(module)))
}

/// Makes a constant of each declaration, and lists them all. The doc comment is the signal's meaning.
macro_rules! signals {
    ($($(#[doc = $meaning:literal])+ $constant:ident = $name:literal, $scope:ident, $sharing:ident;)*) => {
        $(
            $(#[doc = $meaning])+
            pub const $constant: Signal = Signal {
                name: $name,
                scope: Scope::$scope,
                sharing: Sharing::$sharing,
                meaning: concat!($($meaning),+).trim_ascii_start(),
            };
        )*

        /// Every declared signal.
        pub const ALL: &[Signal] = &[$($constant),*];
    };
}

signals! {
    /// The norm of all gradients that the optimizer holds, as the backward pass begins. NaN if any is not finite.
    GRAD_BEFORE = "grad_before", Backward, Always;
    /// The same norm as the backward pass ends, which is before any clipping.
    GRAD_AFTER = "grad_after", Backward, Always;
    /// The norm that the program clips the gradients to.
    CLIP_NORM = "clip_norm", Step, Always;
    /// The unscaled norm of all ranks' gradients before clipping, if the library that clips them computes it.
    UNCLIPPED_NORM = "unclipped_norm", Step, Always;
    /// The loss scaler's factor.
    LOSS_SCALE = "loss_scale", Step, Always;
    /// The number of steps that the optimizer's state has seen, if the optimizer keeps any state.
    OPTIMIZER_STEPS = "optimizer_steps", Step, Always;
    /// The process's resident memory, in bytes.
    MEMORY = "memory", Step, Always;
    /// The memory that is allocated on the GPU, in bytes.
    DEVICE_MEMORY = "device_memory", Step, Always;
    /// For each call of a classification loss, the number of targets that are not ignored.
    VALID_TARGETS = "valid_targets", Pass, Always;
    /// The number of distinct classes among those targets.
    DISTINCT_TARGETS = "distinct_targets", Pass, LikeTargets;
    /// The entropy of those targets' classes, in nats.
    TARGET_ENTROPY = "target_entropy", Pass, LikeTargets;
    /// In the first two training passes, for each classification loss with a target for each token: the fraction of the
    /// valid targets that equal the token at their own position.
    TARGETS_AS_SAME = "targets_as_same", Pass, LikeTargets;
    /// The fraction of them that equal the next token.
    TARGETS_AS_NEXT = "targets_as_next", Pass, LikeTargets;
    /// The fraction of them that equal the token after next.
    TARGETS_AS_AFTER_NEXT = "targets_as_after_next", Pass, LikeTargets;
    /// In the first eight training passes: the fraction of the samples that end with the padding token, and have no
    /// label for it.
    MASKED_ENDS = "masked_ends", Pass, LikeTargets;
    /// For each loss function before the first backward pass: the size of the axis that a softmax just before it runs
    /// over. 0 if there is no such softmax.
    SOFTMAX_SIZE = "softmax_size", Pass, Always;
    /// In some passes that return a vector for each of 8 samples or more: their standard deviation between the samples,
    /// once each is scaled to a length of 1.
    OUTPUT_SPREAD = "output_spread", Pass, Always;
    /// At a few steps: 1 if the graph of a loss term leads to a weight of the optimizer, otherwise 0. The term's name
    /// stands in place of a module's.
    TERM_REACHES = "term_reaches", Module, Always;
    /// In `fingerprint`, a hash of the random generators' state as a forward or a backward pass begins. With role
    /// `set`, it is the state that the program has just set, and belongs to no pass.
    GENERATOR = "generator", Pass, Always;
    /// N, if the first loss subtracts N predictions and N targets by broadcasting them to an N × N matrix.
    BROADCAST = "broadcast", Pass, Always;
    /// In the first training pass, if no loader is used: the most samples of its first input's shape that one of the
    /// program's variables holds.
    SAMPLES_AT_HAND = "samples_at_hand", Pass, Always;
    /// The number of the pipeline stage that runs the pass.
    PIPELINE_STAGE = "pipeline_stage", Pass, Always;
    /// A scalar with a graph that the program held when it ended, before the backward pass of that scalar.
    UNFINISHED_LOSS = "unfinished_loss", Pass, Always;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_signal_is_found_by_its_row_with_or_without_a_module() {
        for &signal in ALL {
            for module in [None, Some(""), Some("layers.0.a/b")] {
                let name = row_name(signal.name, module);
                assert_eq!((Signal::of_row(&name), split_row_name(&name).1), (Some(signal), module));
            }
        }
    }
}
