//! Follows a step's tensors in execution order to the first NaN or Inf that lasts.

use traintape_schemas::Kind;

use crate::model::facts::Facts;
use crate::model::{Parameter, Point, Site};

pub type Event<'a> = (&'a Site, &'a Point);

/// Zeros and infinities alone make an additive mask.
pub fn is_mask(point: &Point) -> bool {
    point.nans == 0 && point.zeros + point.infs == point.count()
}

/// Whether a non-finite tensor was so in the same way at the step before, when it did no harm.
fn is_habitual(site: &Site, point: &Point) -> bool {
    let before = site.points[..site.points.partition_point(|earlier| earlier.step < point.step)].last();
    before.is_some_and(|before| !before.is_finite() && (before.nans > 0 || point.nans == 0))
}

/// The first non-finite tensor that was not absorbed by a module that it went through.
pub fn first_lasting<'a>(
    facts: &Facts<'a>,
    step: u64,
    [entering, leaving]: [Kind; 2],
    in_training: bool,
) -> Option<Event<'a>> {
    let sites = facts
        .run
        .sites
        .iter()
        .filter(|site| [entering, leaving].contains(&site.kind) && site.is_training == in_training);
    let mut events: Vec<Event> = sites.flat_map(|site| site.at(step).iter().map(move |point| (site, point))).collect();
    events.sort_by_key(|(_, point)| point.order);
    let mut first: Option<Event> = None;
    let mut entered: Vec<(&str, u32, u64)> = Vec::new();
    for (at, &(site, point)) in events.iter().enumerate() {
        let call = (site.module.as_str(), site.call, point.pass);
        let is_harmless = point.is_finite() || is_habitual(site, point) || (site.kind == Kind::Input && is_mask(point));
        if !is_harmless {
            first = first.or(Some((site, point)));
            entered.extend((site.kind == entering).then_some(call));
        } else if site.kind == leaving && entered.contains(&call) {
            let same_call = |(other, point): &&Event| {
                other.kind == leaving && (other.module.as_str(), other.call, point.pass) == call
            };
            let all_finite =
                events[at.saturating_sub(8)..].iter().take(16).filter(same_call).all(|(_, point)| point.is_finite());
            let spoils = |parameter: &Parameter| {
                parameter.module() == site.module && parameter.grad_at(step).is_some_and(|grad| !grad.is_finite())
            };
            if all_finite && !facts.run.parameters.iter().any(spoils) {
                (first, entered) = (None, Vec::new());
            }
        }
    }
    first
}
