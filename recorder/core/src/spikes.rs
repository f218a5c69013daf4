//! Notices when the loss or the gradient norm leaves its usual range, or when gradients go missing, so that
//! `every="auto"` records in full again.

use traintape_schemas::{Kind, Role, Row, Text, name, signals};

use crate::HashMap;

/// The averages follow about this many steps, and are trusted after as many.
const MEMORY_STEPS: u32 = 16;
/// A spike is this many mean deviations above the mean, and also this fraction of the mean.
const DEVIATIONS: f64 = 8.0;
const LEAST_RISE: f64 = 0.25;

#[derive(Default)]
struct Usual {
    count: u32,
    mean: f64,
    deviation: f64,
    last: f64,
}

impl Usual {
    /// Takes in a value, and says whether it is a spike.
    fn add(&mut self, value: f64) -> bool {
        let rise = value - self.mean;
        let is_spike =
            self.count == MEMORY_STEPS && rise > (DEVIATIONS * self.deviation).max(LEAST_RISE * self.mean.abs());
        self.count = MEMORY_STEPS.min(self.count + 1);
        if self.count > 1 {
            self.deviation += (rise.abs() - self.deviation) / f64::from(self.count);
        }
        (self.mean, self.last) = (self.mean + rise / f64::from(self.count), value);
        is_spike
    }
}

#[derive(Default)]
pub(crate) struct Spikes {
    /// By optimizer, and for its gradient norm or else its loss.
    usual: HashMap<(Option<Text>, bool), Usual>,
    /// By optimizer, and for detailed steps, which list frozen parameters too, or else for the others.
    most_missing: HashMap<(Option<Text>, bool), usize>,
}

impl Spikes {
    /// Whether more parameters lack a gradient than at any step before. Experts that take turns do that only at first.
    pub fn has_lost_gradients(&mut self, optimizer: Option<&Text>, is_detailed: bool, missing: usize) -> bool {
        let most = self.most_missing.entry((optimizer.cloned(), is_detailed)).or_insert(missing);
        missing > std::mem::replace(most, missing.max(*most))
    }

    /// Whether the row shows a spike, or a gradient that has just vanished.
    pub fn is_shown_by(&mut self, row: &Row) -> bool {
        let is_norm = row.kind == Kind::Signal && &*row.name == signals::GRAD_AFTER.name;
        let is_loss = row.kind == Kind::Scalar && &*row.name == name::LOSS && row.role != Some(Role::Logged);
        let Some(value) = row.value.filter(|value| (is_norm || is_loss) && value.is_finite()) else { return false };
        let usual = self.usual.entry((row.optimizer.clone(), is_norm)).or_default();
        let has_vanished = is_norm && value == 0.0 && usual.last > 0.0;
        usual.add(value) || has_vanished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spikes(kind: Kind, name: &str, value: impl Fn(u32) -> f64) -> Vec<u32> {
        let mut spikes = Spikes::default();
        let row = |step| Row { value: Some(value(step)), ..Row::new(kind, name) };
        (0..500).filter(|step| spikes.is_shown_by(&row(*step))).collect()
    }

    fn noisy_fall(step: u32) -> f64 {
        3.0 * (-f64::from(step) / 200.0).exp() * (1.0 + 0.2 * f64::from(step * step).sin())
    }

    #[test]
    fn a_jump_is_a_spike_and_noise_is_not() {
        assert!(spikes(Kind::Scalar, name::LOSS, noisy_fall).is_empty());
        let jumping = |step| noisy_fall(step) * if step == 300 { 3.0 } else { 1.0 };
        assert_eq!(spikes(Kind::Scalar, name::LOSS, jumping), [300]);
        assert_eq!(spikes(Kind::Signal, signals::GRAD_AFTER.name, jumping), [300]);
        assert!(spikes(Kind::Scalar, name::LR, jumping).is_empty());
    }

    #[test]
    fn a_gradient_that_vanishes_counts_once() {
        let dying = |step| if step < 200 { noisy_fall(step) } else { 0.0 };
        assert_eq!(spikes(Kind::Signal, signals::GRAD_AFTER.name, dying), [200]);
    }
}
