//! Spares frozen weights from being read at each step.

use std::collections::HashMap;

use tch::{Device, Kind, Tensor};
use traintape_core::Reading;
use traintape_schemas::Text;

use crate::libtorch::{self, Weak};

/// A weight that has stood still is read again at every this many steps.
const INTERVAL: u64 = 16;

type State = (Option<u64>, Option<Kind>, Device, Option<u64>);

fn state(weight: &Tensor) -> State {
    let address = libtorch::storage(weight).map(|(storage, _)| storage.address);
    (libtorch::version(weight), weight.f_kind().ok(), weight.device(), address)
}

struct Known {
    weight: Weak,
    state: State,
    reading: Reading,
    /// Two readings in that state, until their numbers have arrived from the device.
    to_compare: Option<[Reading; 2]>,
    /// A weight that changes through `data()`, as an average may, leaves no other sign than its readings.
    is_still: Option<bool>,
}

#[derive(Default)]
pub(crate) struct Frozen {
    known: HashMap<Text, Known>,
    steps: u64,
}

impl Frozen {
    pub fn begin_step(&mut self) {
        self.steps += 1;
    }

    fn unchanged(&mut self, name: &Text, weight: &Tensor) -> Option<&mut Known> {
        self.known.get_mut(name).filter(|known| known.weight.is(weight) && known.state == state(weight))
    }

    /// An earlier reading that still holds.
    pub fn reading(&mut self, name: &Text, weight: &Tensor) -> Option<Reading> {
        let is_due = weight.requires_grad() || self.steps.is_multiple_of(INTERVAL);
        let known = self.unchanged(name, weight)?;
        if let Some([Some(earlier), Some(later)]) =
            known.to_compare.as_ref().map(|two| two.each_ref().map(Reading::moments))
        {
            (known.to_compare, known.is_still) = (None, Some(earlier == later && known.is_still != Some(false)));
        }
        (!is_due && known.is_still == Some(true)).then(|| known.reading.clone())
    }

    /// Takes in a new reading.
    pub fn note(&mut self, name: &Text, weight: &Tensor, reading: Reading) {
        if let Some(known) = self.unchanged(name, weight) {
            let earlier = std::mem::replace(&mut known.reading, reading.clone());
            known.to_compare.get_or_insert([earlier, reading]);
        } else if let Some(weak) = Weak::to_tensor(weight).filter(|_| !weight.requires_grad()) {
            let known = Known { weight: weak, state: state(weight), reading, to_compare: None, is_still: None };
            self.known.insert(name.clone(), known);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::Meter;

    /// The steps at which a weight is read, when `change` gets it before each.
    fn steps_read(change: impl Fn(u64, &mut Tensor)) -> Vec<u64> {
        let (mut frozen, name, mut weight) = (Frozen::default(), Text::from("weight"), Tensor::from(1f32));
        let is_read = |&step: &u64| {
            change(step, &mut weight);
            frozen.begin_step();
            let is_read = frozen.reading(&name, &weight).is_none();
            if is_read {
                frozen.note(&name, &weight, Meter::default().tensor(&weight).unwrap());
            }
            is_read
        };
        (1..=20).filter(is_read).collect()
    }

    #[test]
    fn a_weight_is_read_again_only_when_it_may_have_changed() {
        assert_eq!(steps_read(|_, _| {}), [1, 2, 16]);
        assert_eq!(steps_read(|step, weight| drop((step == 7).then(|| weight.fill_(2)))), [1, 2, 7, 8, 16]);
        assert_eq!(steps_read(|step, weight| drop(weight.data().fill_(step as f64))).len(), 20);
        assert_eq!(
            steps_read(|step, weight| drop(weight.data().fill_(step.max(9) as f64))),
            [1, 2, 16, 17, 18, 19, 20]
        );
    }
}
