//! Which activations have been through the model's weights. Any other may be the data itself: the
//! batch, a slice of it or a scaled copy.

use super::HashSet;
use crate::{Kind, Row, Text};

/// Tells tensors with the same elements, in whatever shape: their number, and the bits of the least and the greatest.
pub(super) type Signature = [u64; 3];

pub(super) fn signature(row: &Row) -> Option<Signature> {
    // The mean and the norm would differ in their last bits between a device and the host.
    row.stats.filter(|stats| !stats.max.is_nan()).map(|stats| [stats.numel, stats.min.to_bits(), stats.max.to_bits()])
}

/// Whether it is an output, its module, its call and its index.
type Site = (bool, Text, Option<u32>, Option<u32>);

fn site(row: &Row) -> Site {
    (matches!(row.kind, Kind::Output | Kind::GradOutput), row.name.clone(), row.call, row.index)
}

/// It goes by rows alone, so that it serves for stored traces too. A row that is missing or comes
/// late only makes it more careful.
#[derive(Clone, Default)]
pub(super) struct Provenance {
    /// The modules that hold a parameter, at any depth.
    weighted: HashSet<Text>,
    with_gradient: HashSet<Site>,
    /// The pass under way, the tensors that have been computed in it, and the inputs that got those.
    pass: Option<u64>,
    computed: HashSet<Signature>,
    computed_inputs: HashSet<Site>,
}

impl Provenance {
    /// Takes in what a row shows wherever it stands.
    pub fn note_weights(&mut self, row: &Row) {
        match row.kind {
            Kind::GradInput | Kind::GradOutput => _ = self.with_gradient.insert(site(row)),
            Kind::InitialWeight => {
                let ends = row.name.match_indices('.').map(|(dot, _)| dot).chain([0]);
                self.weighted.extend(ends.map(|end| row.name[..end].into()));
            }
            _ => {}
        }
    }

    /// Whether a module's input or output, a loss function's prediction, or the input that a `units` row is of, has
    /// been through weights. It follows tensors from one row to the next. What a function makes between two modules
    /// is known only by its gradient, though it may be in part raw data, as after `cat`.
    pub fn is_computed(&mut self, row: &Row, goes_by_gradients: bool) -> bool {
        if std::mem::replace(&mut self.pass, row.pass) != row.pass {
            self.computed.clear();
            self.computed_inputs.clear();
        }
        let was_seen = || signature(row).is_some_and(|signature| self.computed.contains(&signature));
        let has_computed_input = |index| self.computed_inputs.contains(&(false, row.name.clone(), row.call, index));
        let has_gradient = || goes_by_gradients && self.with_gradient.contains(&site(row));
        let is_computed = match row.kind {
            Kind::Input => has_gradient() || was_seen(),
            Kind::Output => self.weighted.contains(&row.name) || has_gradient() || has_computed_input(Some(0)),
            Kind::Units => return has_computed_input(row.index),
            _ => return was_seen(),
        };
        if is_computed {
            self.computed.extend(signature(row));
            self.computed_inputs.extend((row.kind == Kind::Input).then(|| site(row)));
        }
        is_computed
    }
}
