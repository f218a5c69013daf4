//! A step's loss and its components, summed over its backward passes.

use traintape_schemas::{Kind, Role, Row, Text, name};

use crate::Reading;
use crate::event::{Backward, Component, unscaling, with_value};

/// The sums over a step's backward passes.
#[derive(Default)]
pub(crate) struct Losses {
    pub backwards: u32,
    total: Option<f64>,
    components: Vec<(Text, f64)>,
    /// The root and the unscaling factor of the last backward, if it counts.
    last: Option<(f64, f64)>,
    /// The sum of the latest roots whose backward passes stopped short of the model.
    stopped_short: f64,
}

impl Losses {
    /// Returns the unscaled root.
    pub fn add(&mut self, backward: &Backward) -> Option<f64> {
        self.backwards += 1;
        self.last = None;
        let unscale = unscaling(backward.scale.as_ref())?;
        let root = backward.roots.iter().map(Reading::sum).reduce(|sum, root| Some(sum? + root?))??;
        let root = if backward.roots_are_scaled { root * unscale } else { root };
        let weight = backward.weight.unwrap_or(1.0);
        let (root, unscale) = (root * weight, unscale * weight);
        if !backward.is_repeat {
            *self.total.get_or_insert(0.0) += root;
            self.last = Some((root, unscale));
        }
        Some(root)
    }

    /// With gradient caching, a loss first goes back to the detached outputs, in parts. Then it comes once more, whole
    /// or divided by the batches in a step, and goes through the model.
    pub fn count_cached_loss_once(&mut self, has_reached_a_pass: bool) {
        let Some(((root, _), total)) = self.last.zip(self.total.as_mut()) else { return };
        let parts = std::mem::take(&mut self.stopped_short);
        let batches = (parts / root).round();
        if !has_reached_a_pass {
            self.stopped_short = parts + root;
        } else if batches >= 1.0 && (parts / root / batches - 1.0).abs() < 1e-5 {
            *total -= parts;
        }
    }

    pub fn add_components(&mut self, terms: Vec<Component>) -> Option<()> {
        let (root, unscale) = self.last?;
        let weighted = |term: &Component| {
            let weight = term.gradient.as_ref().map_or(Some(1.0), |gradient| Some(gradient.sum()? * unscale))?;
            Some(term.value.as_ref()?.sum()? * weight)
        };
        let rest = root - terms.iter().filter_map(weighted).sum::<f64>();
        for term in terms {
            let value = if term.value.is_some() { weighted(&term)? } else { rest };
            match self.components.iter_mut().find(|(name, _)| *name == term.name) {
                Some((_, sum)) => *sum += value,
                None => self.components.push((term.name, value)),
            }
        }
        Some(())
    }

    pub fn into_rows(self) -> impl Iterator<Item = Row> {
        let total = self.total.map(|total| with_value(Row::new(Kind::Scalar, name::LOSS), total));
        let component =
            |(name, value)| with_value(Row { role: Some(Role::Component), ..Row::new(Kind::Scalar, name) }, value);
        total.into_iter().chain(self.components.into_iter().map(component))
    }
}
