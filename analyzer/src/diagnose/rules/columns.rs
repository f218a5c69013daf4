//! The columns that rules cannot do without. A trace that was cut down may lack any of them.

use traintape_schemas::column::*;

pub type Group = &'static [&'static str];

pub const VALUES: Group = &[VALUE];
pub const NORMS: Group = &[L2];
/// Whether there was a tensor.
pub const PRESENCE: Group = &[NUMEL];
pub const SIZES: Group = &[NUMEL, ZERO_COUNT];
pub const MOMENTS: Group = &[MEAN, STD, MIN, MAX];
pub const DESCRIPTIONS: Group = &[ROLE, DETAIL];
/// Which pass, call and tensor a row is of.
pub const PASSES: Group = &[PASS, PHASE, CALL, INDEX];
pub const BATCHES: Group = &[PASS, PHASE, INDEX, FINGERPRINT];
pub const BACKWARDS: Group = &[BACKWARD, OPTIMIZER, ROLE];
/// Which optimizer and group a rate is of.
pub const RATES: Group = &[OPTIMIZER, INDEX];
