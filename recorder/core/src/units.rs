//! Which units of a rectified activation are ever on.

use traintape_schemas::Text;

use crate::{HashMap, Reading};

/// A unit counts as off once it has been so in this many calls in a row, or in all calls so far.
/// One batch would not do: a small one leaves most units of a healthy layer off.
const CALLS_OFF: u8 = 16;

/// Tells which layers' inputs look rectified, and so are worth a look at each unit.
#[derive(Default)]
pub(crate) struct Rectified {
    /// The oldest reading that has not been looked at, and what the one before it showed.
    layers: HashMap<Text, (Option<Reading>, bool)>,
}

impl Rectified {
    /// On a device, the answer comes from an earlier call's numbers.
    pub fn is(&mut self, layer: &Text, input: &Reading) -> bool {
        let (waiting, is_rectified) = self.layers.entry(layer.clone()).or_default();
        waiting.get_or_insert_with(|| input.clone());
        if let Some(arrived) = waiting.take_if(|reading| reading.cell().is_settled()) {
            *is_rectified |= arrived.moments().is_some_and(|moments| moments.min == 0.0 && moments.zeros > 0);
        }
        *is_rectified
    }
}

/// For each unit of each layer's input, the calls since it was last on.
#[derive(Default)]
pub(crate) struct Ages(HashMap<Text, Vec<u8>>);

impl Ages {
    /// Takes in a call, with a byte for each unit that is not 0 if it was on. Returns the share
    /// of units that count as off.
    pub fn inactive_fraction(&mut self, layer: &Text, on: &[u8]) -> f64 {
        let ages = self.0.entry(layer.clone()).or_default();
        if ages.len() != on.len() {
            *ages = vec![CALLS_OFF; on.len()];
        }
        for (age, &on) in ages.iter_mut().zip(on) {
            *age = if on == 0 { age.saturating_add(1) } else { 0 };
        }
        ages.iter().filter(|&&age| age >= CALLS_OFF).count() as f64 / ages.len().max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_that_is_on_now_and_then_is_not_off() {
        let (mut ages, layer) = (Ages::default(), Text::from("layer"));
        let shares: Vec<_> = (0..40)
            .map(|call| ages.inactive_fraction(&layer, &[1, u8::from(call % 10 == 0), u8::from(call == 0), 0]))
            .collect();
        assert_eq!((shares[0], shares[15], shares[16], shares[39]), (0.25, 0.25, 0.5, 0.5));
    }
}
