//! Roles: what a module, an optimizer or a name stands for, so that rules never match words themselves.
//!
//! A front end that knows a class stores its roles in the trace. This file has the only guesses from names, for
//! traces that hold no roles: those of format 1, those from tch, and a user's own classes.

use serde::{Deserialize, Serialize};
use strum::{EnumIter, EnumMessage, IntoEnumIterator, IntoStaticStr};

/// What a module does. It can have several roles, as a fused block or a sharded layer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, EnumMessage, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ModuleRole {
    /// An embedding table.
    Embedding,
    /// A linear layer.
    Linear,
    /// A convolution, transposed or not.
    Convolution,
    /// A plain RNN or a GRU, or a cell of one.
    Recurrent,
    /// An LSTM, or a cell of one.
    Lstm,
    /// An attention block.
    Attention,
    /// The router of a mixture of experts.
    Router,
    /// A normalization layer, such as batch norm, layer norm or RMS norm.
    Norm,
    /// A dropout layer.
    Dropout,
    /// A ReLU or a variant, such as a leaky ReLU.
    Relu,
    /// A tanh.
    Tanh,
    /// A sigmoid.
    Sigmoid,
    /// A plain softmax.
    Softmax,
    /// A variant of the softmax, such as a log-softmax.
    SoftmaxVariant,
    /// Holds parameters that its parent uses without calling it, as a `ParameterList` or attention's `out_proj` does.
    ParameterContainer,
    /// Is sharded by FSDP. This comes in addition to the module's other roles.
    FullySharded,
    /// A role from a later version of the format.
    #[serde(other)]
    #[strum(disabled)]
    Unknown,
}

impl ModuleRole {
    /// The roles that the name of a module's class suggests.
    pub fn guess(class: &str) -> impl Iterator<Item = Self> {
        Self::iter().filter(move |role| role.is_suggested_by(class))
    }

    /// Whether the name of a module's class suggests this role.
    pub fn is_suggested_by(self, class: &str) -> bool {
        let ends_with_any = |endings: &[&str]| endings.iter().any(|ending| class.ends_with(ending));
        match self {
            Self::Embedding => class.contains("Embedding"),
            Self::Linear => class.ends_with("Linear"),
            Self::Convolution => class.contains("Conv") && ends_with_any(&["Conv", "1d", "2d", "3d", "ND"]),
            Self::Recurrent => ["RNN", "GRU", "RNNCell", "GRUCell"].contains(&class),
            Self::Lstm => ["LSTM", "LSTMCell"].contains(&class),
            Self::Attention => class.ends_with("Attention"),
            Self::Router => class.ends_with("Router"),
            Self::Norm => class.contains("Norm"),
            Self::Dropout => class.contains("Dropout"),
            Self::Relu => class.contains("ReLU"),
            Self::Tanh => class.ends_with("Tanh"),
            Self::Sigmoid => class == "Sigmoid",
            Self::Softmax => class == "Softmax",
            Self::SoftmaxVariant => class.contains("Softmax") && class != "Softmax",
            Self::ParameterContainer => {
                class.starts_with("Parameter") || class.starts_with("NonDynamicallyQuantizable")
            }
            Self::FullySharded => class.starts_with("FSDP"),
            Self::Unknown => false,
        }
    }
}

/// Optimizers of one family turn a gradient into a weight update in about the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, EnumMessage, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OptimizerFamily {
    /// SGD, with or without momentum or averaging.
    Sgd,
    /// Adam and its variants, such as AdamW, NAdam and Adamax.
    Adam,
    /// RAdam, whose first steps are not normalized as Adam's are.
    Radam,
    /// RMSprop.
    Rmsprop,
    /// Lion.
    Lion,
    /// L-BFGS.
    Lbfgs,
    /// Any other optimizer.
    #[serde(other)]
    Other,
}

impl OptimizerFamily {
    /// The family that the name of an optimizer's class suggests.
    pub fn guess(class: &str) -> Self {
        match class.to_lowercase().as_str() {
            "radam" => Self::Radam,
            class if class.contains("sgd") => Self::Sgd,
            class if class.contains("adam") => Self::Adam,
            class if class.contains("rmsprop") => Self::Rmsprop,
            class if class.contains("lion") => Self::Lion,
            class if class.contains("lbfgs") => Self::Lbfgs,
            _ => Self::Other,
        }
    }
}

/// The fan-in that the shape of a layer's weight suggests: PyTorch puts the outputs on the first axis.
pub fn guess_fan_in(weight_shape: &[usize]) -> f64 {
    weight_shape.iter().skip(1).map(|&size| size as f64).product()
}

/// What a tensor, a logged scalar or a loss function is. Only its name tells, so the trace stores no such role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameRole {
    /// A buffer such as batch norm's `running_mean`.
    RunningStatistic,
    /// A layer's weight.
    Weight,
    /// A layer's bias.
    Bias,
    /// A logged loss on held-out data.
    ValidationLoss,
    /// A logged reward or return.
    Reward,
    /// The logged standard deviation of rewards.
    RewardSpread,
    /// The logged fraction of the groups whose rewards are all equal.
    EqualRewards,
    /// The logged stage of a curriculum.
    Stage,
    /// A logged measure of quality, such as an accuracy.
    Metric,
    /// A loss function for binary targets.
    BinaryLoss,
    /// A cross-entropy, binary or not.
    CrossEntropy,
}

/// Other statistics of the rewards, and the implicit rewards of preference training, which fall in healthy runs.
const NOT_THE_REWARD: &str = "\
    std var variance min max loss error scale norm count accuracy accuracies margin margins chosen rejected kl \
    intrinsic penalty";
const METRICS: &str = "\
    acc accuracy accuracies auc auroc bleu cer dice em f fid iou mae map metric miou mrr ndcg pearson perplexity ppl \
    precision psnr recall rmse rouge score spearman ssim success top wer";

impl NameRole {
    /// The roles that a parameter or a buffer can have.
    pub const OF_TENSORS: &[Self] = &[Self::RunningStatistic, Self::Weight, Self::Bias];
    /// The roles that a logged scalar can have.
    pub const OF_SCALARS: &[Self] =
        &[Self::ValidationLoss, Self::Reward, Self::RewardSpread, Self::EqualRewards, Self::Stage, Self::Metric];
    /// The roles that a loss function can have.
    pub const OF_LOSS_FUNCTIONS: &[Self] = &[Self::BinaryLoss, Self::CrossEntropy];

    /// Whether a name suggests this role. Of a tensor's path, only the last part counts.
    pub fn is_suggested_by(self, name: &str) -> bool {
        let last_part = name.rsplit('.').next().unwrap_or_default();
        let has_any = |words: &str| {
            let mut own = name.split(|letter: char| !letter.is_alphabetic());
            own.any(|own| words.split(' ').any(|word| own.eq_ignore_ascii_case(word)))
        };
        let is_of_rewards = || has_any("reward rewards rew return returns");
        match self {
            Self::RunningStatistic => last_part.contains("running_"),
            Self::Weight => last_part.contains("weight"),
            Self::Bias => last_part.ends_with("bias"),
            Self::ValidationLoss => {
                name.to_lowercase().contains("loss") && has_any("val valid validation eval test dev")
            }
            Self::Reward => is_of_rewards() && !has_any(NOT_THE_REWARD),
            Self::RewardSpread => is_of_rewards() && has_any("std") && !has_any("zero"),
            Self::EqualRewards => is_of_rewards() && has_any("std") && has_any("zero"),
            Self::Stage => has_any("stage level difficulty curriculum"),
            Self::Metric => has_any(METRICS),
            Self::BinaryLoss => name.starts_with("binary"),
            Self::CrossEntropy => name.contains("cross_entropy"),
        }
    }

    /// Extends a neutral `alias`, so that it suggests the same of these `roles` as the `original` name does.
    pub fn carry_over(roles: &[Self], original: &str, alias: String) -> String {
        roles.iter().filter(|role| role.is_suggested_by(original)).fold(alias, |alias, role| match role {
            Self::RunningStatistic => alias + "_running_stat",
            Self::Weight => alias + "_weight",
            Self::Bias => alias + "_bias",
            Self::ValidationLoss => alias + "_val_loss",
            Self::Reward => alias + "_reward",
            Self::RewardSpread => alias + "_reward_std",
            Self::EqualRewards => alias + "_reward_zero_std",
            Self::Stage => alias + "_stage",
            Self::Metric => alias + "_metric",
            Self::BinaryLoss => format!("binary_{alias}"),
            Self::CrossEntropy => alias + "_cross_entropy",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::ModuleRole::*;
    use super::*;
    use crate::detail;

    #[test]
    fn a_modules_roles_are_guessed_from_its_class() {
        let cases: [(&str, &[ModuleRole]); 12] = [
            ("LlamaRMSNorm", &[Norm]),
            ("FSDPEmbedding", &[Embedding, FullySharded]),
            ("NonDynamicallyQuantizableLinear", &[Linear, ParameterContainer]),
            ("ConvTranspose2d", &[Convolution]),
            ("ConvNeXtBlock", &[]),
            ("GRUCell", &[Recurrent]),
            ("LSTM", &[Lstm]),
            ("LeakyReLU", &[Relu]),
            ("Hardtanh", &[]),
            ("LogSigmoid", &[]),
            ("Softmax", &[Softmax]),
            ("LogSoftmax", &[SoftmaxVariant]),
        ];
        for (class, roles) in cases {
            assert_eq!(Vec::from_iter(ModuleRole::guess(class)), roles, "{class}");
        }
    }

    #[test]
    fn an_optimizers_family_is_guessed_from_its_class() {
        use OptimizerFamily::*;
        let classes = ["Sgd", "DeepSpeedCPUAdam", "RAdam", "RmsProp", "Lion8bit", "LBFGS", "Adafactor"];
        assert_eq!(classes.map(OptimizerFamily::guess), [Sgd, Adam, Radam, Rmsprop, Lion, Lbfgs, Other]);
    }

    #[test]
    fn stored_roles_overrule_the_guess_and_unknown_ones_do_no_harm() {
        let module = |json| serde_json::from_str::<detail::Module>(json).unwrap();
        assert!(module(r#"{"class": "NormedLinear"}"#).has_role(Norm));
        let stored = module(r#"{"class": "NormedLinear", "roles": ["linear", "from_the_future"]}"#);
        assert!(stored.has_role(Linear) && !stored.has_role(Norm));
        let family = |json| serde_json::from_str::<detail::Optimizer>(json).unwrap().family();
        assert_eq!(family(r#"{"class": "Madam"}"#), OptimizerFamily::Adam);
        assert_eq!(family(r#"{"class": "Madam", "family": "from_the_future"}"#), OptimizerFamily::Other);
    }

    #[test]
    fn an_alias_suggests_the_same_roles_as_its_original() {
        let cases = [
            (NameRole::OF_TENSORS, ["running_weight_bias", "gate_weight", "bias_scale", "tower"]),
            (NameRole::OF_SCALARS, ["mine/Dev_Loss", "interval_loss", "val_accuracy", "reward"]),
            (NameRole::OF_SCALARS, ["ep_rew_mean", "reward_std", "frac_reward_zero_std", "rewards/chosen"]),
            (NameRole::OF_LOSS_FUNCTIONS, ["binary_cross_entropy_2", "binary_focal", "my_cross_entropy", "dice"]),
        ];
        for (roles, originals) in cases {
            for original in originals {
                let alias = NameRole::carry_over(roles, original, "alias1".into());
                let agree = |role: &NameRole| role.is_suggested_by(&alias) == role.is_suggested_by(original);
                assert!(roles.iter().all(agree), "{original} became {alias}");
            }
        }
    }
}
