//! Which activations have been through the model's weights. Any other may be the data itself: the
//! batch, a slice of it or a scaled copy.

use super::HashSet;
use crate::{Kind, Row, Text};

/// Tells tensors with the same elements, in whatever shape.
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
    computed: HashSet<Site>,
    /// The pass under way, and what has been computed in it.
    pass: Option<u64>,
    computed_in_pass: HashSet<Signature>,
}

impl Provenance {
    /// Takes in what a row shows wherever it stands.
    pub fn note_weights(&mut self, row: &Row) {
        match row.kind {
            Kind::GradInput | Kind::GradOutput => _ = self.computed.insert(site(row)),
            Kind::InitialWeight => {
                let ends = row.name.match_indices('.').map(|(dot, _)| dot).chain([0]);
                self.weighted.extend(ends.map(|end| row.name[..end].into()));
            }
            _ => {}
        }
    }

    /// Whether a module's input or output, or a loss function's prediction, has been through weights.
    /// It follows tensors that get no gradient from one row to the next.
    pub fn is_computed(&mut self, row: &Row) -> bool {
        if std::mem::replace(&mut self.pass, row.pass) != row.pass {
            self.computed_in_pass.clear();
        }
        let was_seen = |own: &Self| signature(row).is_some_and(|signature| own.computed_in_pass.contains(&signature));
        if row.kind == Kind::Operand {
            return was_seen(self);
        }
        let site = site(row);
        if !self.computed.contains(&site) {
            let follows = match row.kind {
                Kind::Output => {
                    self.weighted.contains(&row.name)
                        || self.computed.contains(&(false, row.name.clone(), row.call, Some(0)))
                }
                _ => was_seen(self),
            };
            if !follows {
                return false;
            }
            self.computed.insert(site);
        }
        self.computed_in_pass.extend(signature(row));
        true
    }

    /// Whether the input that a `units` row is of has been through weights.
    pub fn is_of_a_computed_input(&self, row: &Row) -> bool {
        self.computed.contains(&site(row))
    }
}
