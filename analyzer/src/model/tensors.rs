//! The series of parameters and of modules' inputs and outputs.

use traintape_schemas::Kind;
use traintape_schemas::detail::{self, Layout, ParameterState};
use traintape_schemas::roles::NameRole;

use super::{Point, Series, within};

/// The module that holds a parameter or a module; empty for the root.
pub fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// Whether a part of a name is the recorder's for a layer that the model does not list, as `<Linear>#2` is.
pub fn is_unlisted(part: &str) -> bool {
    let class = part.split('#').next().and_then(|part| part.strip_prefix('<')?.strip_suffix('>'));
    class.is_some_and(|class| class.chars().all(|letter| letter.is_alphanumeric() || letter == '_'))
}

/// The points of one step.
fn of_step(points: &[Point], step: u64) -> &[Point] {
    within(points, step..=step, |point| point.step)
}

fn norms(points: &[Point]) -> Series {
    points.iter().filter_map(|point| Some((point.step, point.norm()?))).collect()
}

/// A tensor's description, from the moment that it began to hold.
#[derive(Clone, Debug)]
pub struct Described {
    pub step: u64,
    pub order: u64,
    pub call: u32,
    pub tensor: detail::Tensor,
}

#[derive(Clone, Debug, Default)]
pub struct Parameter {
    pub name: String,
    pub descriptions: Vec<Described>,
    pub initial: Option<Point>,
    pub weights: Vec<Point>,
    pub grads: Vec<Point>,
    pub updates: Vec<Point>,
    /// Each update's mean absolute value.
    pub mean_changes: Vec<(u64, f64)>,
}

impl Parameter {
    pub fn module(&self) -> &str {
        parent(&self.name)
    }

    pub fn layout(&self) -> Option<&Layout> {
        self.descriptions.last().map(|described| &described.tensor.layout)
    }

    /// The latest that had an optimizer, since the optimizer may be gone before the run ends.
    pub fn state(&self) -> Option<&ParameterState> {
        let states = || self.descriptions.iter().rev().filter_map(|described| described.tensor.parameter.as_ref());
        states().find(|state| state.optimizer.is_some()).or(states().next())
    }

    pub fn shard(&self) -> Option<u32> {
        self.state()?.shard
    }

    /// Whether it has no element, as the shard of a rank that holds nothing of a parameter.
    pub fn is_empty(&self) -> bool {
        self.layout().is_some_and(|layout| layout.shape.contains(&0))
    }

    /// Whether it is a shard that has lost the axes of the whole.
    pub fn is_flattened(&self) -> bool {
        let whole = self.state().and_then(|state| state.whole_shape.as_ref());
        whole.zip(self.layout()).is_some_and(|(whole, own)| own.shape.len() < whole.len())
    }

    pub fn take_whole_shape(&mut self) {
        for tensor in self.descriptions.iter_mut().map(|described| &mut described.tensor) {
            if let Some(whole) = tensor.parameter.as_ref().and_then(|state| state.whole_shape.clone()) {
                tensor.layout.shape = whole;
            }
        }
    }

    /// Takes in another shard. Steps that it lacks are left out, as half a tensor would mislead.
    pub fn merge(&mut self, other: &Self) {
        let size = |parameter: &Self| parameter.updates.first().map_or(0.0, |update| update.count() as f64);
        let (left, right, theirs) = (size(self), size(other), Series(other.mean_changes.clone()));
        for (step, change) in &mut self.mean_changes {
            *change = theirs.at(*step).map_or(*change, |theirs| (*change * left + theirs * right) / (left + right));
        }
        if self.mean_changes.is_empty() {
            self.mean_changes = theirs.0;
        }
        self.initial = self.initial.zip(other.initial).map(|(own, other)| own.merged(other));
        for (own, theirs) in
            [(&mut self.weights, &other.weights), (&mut self.grads, &other.grads), (&mut self.updates, &other.updates)]
        {
            *own = own.iter().filter_map(|point| Some(point.merged(*of_step(theirs, point.step).last()?))).collect();
        }
    }

    /// Whether only an optimizer holds it, so that it is named after its place there.
    pub fn is_outside_the_model(&self) -> bool {
        self.name.contains(".param_groups.")
    }

    pub fn is_held(&self) -> bool {
        self.state().is_some_and(|state| state.optimizer.is_some())
    }

    pub fn optimizer(&self) -> Option<&str> {
        self.state()?.optimizer.as_deref()
    }

    pub fn state_at(&self, step: u64) -> Option<&ParameterState> {
        let earlier = self.descriptions.partition_point(|described| described.step <= step);
        self.descriptions.get(earlier.saturating_sub(1))?.tensor.parameter.as_ref()
    }

    pub fn is_trainable_at(&self, step: u64) -> bool {
        self.state_at(step).is_none_or(|state| state.requires_grad)
    }

    pub fn is_always_frozen(&self) -> bool {
        let is_trainable = |described: &Described| self.is_trainable_at(described.step);
        !(self.descriptions.is_empty()
            || self.descriptions.iter().any(is_trainable)
            || self.grads.iter().any(Point::exists))
    }

    /// Not so if it merely keeps its last gradient from earlier training.
    pub fn gets_gradients(&self) -> bool {
        let mut norms = self.grads.iter().filter(|own| own.exists()).map(|own| own.l2.to_bits());
        norms.next().is_some_and(|first| self.is_held() || self.grads.len() == 1 || norms.any(|own| own != first))
    }

    /// As an adapter or a class token does. Against such a weight, any gradient or update is large.
    pub fn starts_near_zero(&self) -> bool {
        const LARGEST: f64 = 2e-5;
        self.initial.is_some_and(|initial| initial.is_zero() || initial.rms() < LARGEST)
    }

    /// Not a bias, a gain or a scalar, whose sizes say little.
    pub fn is_matrix(&self) -> bool {
        self.layout().map_or(!NameRole::Bias.is_suggested_by(&self.name), |layout| layout.shape.len() > 1)
    }

    pub fn grad_at(&self, step: u64) -> Option<&Point> {
        of_step(&self.grads, step).last()
    }

    pub fn weight_at(&self, step: u64) -> Option<&Point> {
        of_step(&self.weights, step).last()
    }

    /// The weight as last seen before a step.
    pub fn weight_before(&self, step: u64) -> Option<&Point> {
        let earlier = &self.weights[..self.weights.partition_point(|point| point.step < step)];
        earlier.last().or(self.initial.as_ref()).or(self.weights.first())
    }

    pub fn grad_norms(&self) -> Series {
        norms(&self.grads)
    }

    pub fn weight_norms(&self) -> Series {
        norms(&self.weights)
    }

    /// Each norm of `points` over the norm of the weight before its step.
    fn against_weight(&self, points: &[Point]) -> Series {
        let ratio =
            |point: &Point| Some(point.norm()? / self.weight_before(point.step)?.norm().filter(|&norm| norm > 0.0)?);
        points.iter().filter_map(|point| Some((point.step, ratio(point)?))).collect()
    }

    pub fn update_ratios(&self) -> Series {
        self.against_weight(&self.updates)
    }

    pub fn grad_ratios(&self) -> Series {
        self.against_weight(&self.grads)
    }
}

/// One tensor of one call of a module, or the gradient there, over the run.
#[derive(Clone, Debug)]
pub struct Site {
    pub kind: Kind,
    pub module: String,
    pub call: u32,
    pub index: u32,
    pub is_training: bool,
    pub points: Vec<Point>,
}

impl Site {
    pub fn at(&self, step: u64) -> &[Point] {
        of_step(&self.points, step)
    }

    pub fn scales(&self) -> Series {
        self.points.iter().filter(|point| point.norm().is_some()).map(|point| (point.step, point.rms())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::is_unlisted;

    #[test]
    fn only_a_class_in_angle_brackets_is_unlisted() {
        let parts = ["<Linear>", "<Linear>#2", "linear", "<script>alert(1)</script>"];
        assert_eq!(parts.map(is_unlisted), [true, true, false, false]);
    }
}
