//! What every plot marks: the steps that are not finite, and the findings.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use plotters::prelude::*;

use super::canvas::{ALARM, ALARM_WASH, Canvas, LABEL};
use super::timeline::Timeline;
use crate::diagnose::finding::Finding;
use crate::model::{Run, parent};
use crate::support::words::listed;

pub struct Marks<'a> {
    non_finite: BTreeSet<u64>,
    /// What began at which step: the warnings and errors that are causes, or a difference.
    flags: Vec<(String, u64)>,
    places: HashSet<&'a str>,
}

fn label(finding: &Finding) -> String {
    format!("{}{}", finding.rule, if finding.discarded.is_some() { " in discarded steps" } else { "" })
}

impl<'a> Marks<'a> {
    pub fn new(run: &Run, findings: impl IntoIterator<Item = &'a Finding, IntoIter: Clone>) -> Self {
        let losses = run.loss.iter().filter(|(_, loss)| !loss.is_finite()).map(|(step, _)| step);
        let gradients = run.parameters.iter().flat_map(|parameter| &parameter.grads).filter(|point| !point.is_finite());
        let leading = findings.into_iter().filter(|finding| finding.is_leading());
        let places = leading
            .clone()
            .flat_map(|finding| &finding.places)
            .flat_map(|place| [place.as_str(), place.strip_suffix(".weight").unwrap_or(place)]);
        Self {
            non_finite: losses.chain(gradients.map(|point| point.step)).collect(),
            places: places.collect(),
            flags: leading.map(|finding| (label(finding), finding.first_step)).collect(),
        }
    }

    /// Those of the second of two runs, with the step and the name at which it first differs from the other.
    pub fn of_difference(run: &Run, difference: Option<(u64, &'a str)>) -> Self {
        Self {
            flags: difference.map(|(step, _)| ("the difference".into(), step)).into_iter().collect(),
            places: difference.map(|(_, name)| name).into_iter().collect(),
            ..Self::new(run, [])
        }
    }

    /// Whether a finding names this module or parameter, or the parameter's module.
    pub fn names(&self, name: &str) -> bool {
        self.places.contains(name) || (name.ends_with("weight") && self.places.contains(parent(name)))
    }

    pub fn rules(&self) -> String {
        listed(self.flags.iter().map(|(what, _)| what))
    }

    pub fn legend(&self) -> Option<(String, RGBColor)> {
        (!self.non_finite.is_empty()).then(|| ("NaN or Inf".into(), ALARM_WASH))
    }

    /// Goes beneath the data.
    pub fn shade(&self, canvas: &Canvas, timeline: &Timeline) -> Result<()> {
        let columns: BTreeSet<_> = self.non_finite.iter().map(|&step| timeline.column(step)).collect();
        for (left, right) in columns {
            canvas.draw(&Rectangle::new(
                [(left, timeline.top), (right.max(left + 2), timeline.bottom)],
                ALARM_WASH.filled(),
            ))?;
        }
        Ok(())
    }

    /// Goes over the data: a dashed line where each finding began.
    pub fn flag(&self, canvas: &Canvas, timeline: &Timeline, with_labels: bool) -> Result<()> {
        let mut taken = 0;
        for (what, step) in &self.flags {
            let x = timeline.steps.pixel(*step as f64);
            for y in (timeline.top..timeline.bottom).step_by(10) {
                let end = (y + 6).min(timeline.bottom);
                // The white rim shows it on any colour.
                canvas.draw(&Rectangle::new([(x - 1, y), (x + 3, end)], WHITE.filled()))?;
                canvas.draw(&Rectangle::new([(x, y), (x + 2, end)], ALARM.filled()))?;
            }
            let label = format!("{what}, from step {step}");
            let width = LABEL.width(&label);
            let left = x.min(timeline.steps.to - width).max(taken);
            if with_labels && left + width <= timeline.steps.to {
                LABEL.coloured(ALARM).write(canvas, &label, (left, timeline.top - 12))?;
                taken = left + width + 24;
            }
        }
        Ok(())
    }
}
