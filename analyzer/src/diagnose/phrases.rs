//! Wording that several rules share.

use crate::support::words::Num;

/// What a step does to a weight, given the norm of its update over its own.
pub fn changes_by(update_ratio: f64) -> String {
    match update_ratio {
        0.0 => "does not change".into(),
        _ => format!("changes by {} of its norm per step", Num(update_ratio)),
    }
}
