//! Collects the statistics of activations, parameters and buffers.

use polars::prelude::PlHashMap as HashMap;
use traintape_schemas::{Kind, Phase};

use super::named;
use crate::model::{Described, Parameter, Point, Run, Site};
use crate::trace::Record;

/// A site's kind, call and index, and whether it is of training passes.
type SiteKey = (Kind, u32, u32, bool);

#[derive(Clone, Default)]
pub struct Tensors {
    parameters: HashMap<String, Parameter>,
    buffers: HashMap<String, Vec<Point>>,
    sites: HashMap<String, HashMap<SiteKey, Vec<Point>>>,
}

fn sort(points: &mut [Point]) {
    points.sort_by_key(Point::when);
}

impl Tensors {
    pub fn add_activation(&mut self, record: &Record) {
        let key = (record.kind, record.call, record.index, record.phase.is_none_or(|phase| phase == Phase::Train));
        named(&mut self.sites, record.name).entry(key).or_default().push(record.point);
    }

    pub fn add_to_parameter(&mut self, record: &Record) {
        let (parameter, point) = (named(&mut self.parameters, record.name), record.point);
        match record.kind {
            Kind::InitialWeight => {
                parameter.initial = parameter.initial.filter(|earlier| earlier.step < point.step).or(Some(point));
            }
            Kind::Weight => parameter.weights.push(point),
            Kind::Grad => parameter.grads.push(point),
            _ => {
                parameter.updates.push(point);
                parameter.mean_changes.extend(record.mean_abs.map(|mean_abs| (point.step, mean_abs)));
            }
        }
    }

    pub fn add_buffer(&mut self, record: &Record) {
        named(&mut self.buffers, record.name).push(record.point);
    }

    pub fn describe_parameter(&mut self, name: &str, described: Described) {
        named(&mut self.parameters, name).descriptions.push(described);
    }

    /// The number of distinct names, in a run that describes so many modules.
    pub fn name_count(&self, modules: usize) -> usize {
        self.sites.len().max(modules) + self.parameters.len() + self.buffers.len()
    }

    /// Keeps the points at some steps, and the tensors of which anything is left.
    pub fn retain(&mut self, is_kept: impl Fn(u64) -> bool) {
        let has_any_left = |points: &mut Vec<Point>| {
            points.retain(|point| is_kept(point.step));
            !points.is_empty()
        };
        self.buffers.retain(|_, points| has_any_left(points));
        self.sites.retain(|_, sites| {
            sites.retain(|_, points| has_any_left(points));
            !sites.is_empty()
        });
        self.parameters.retain(|_, own| {
            own.mean_changes.retain(|(step, _)| is_kept(*step));
            let has_points = [&mut own.weights, &mut own.grads, &mut own.updates].map(has_any_left).contains(&true);
            has_points || own.initial.is_some() || !own.descriptions.is_empty()
        });
    }

    pub fn finish(self, run: &mut Run) {
        for (name, mut own) in self.parameters {
            [&mut own.weights, &mut own.grads, &mut own.updates].into_iter().for_each(|points| sort(points));
            own.mean_changes.sort_by_key(|(step, _)| *step);
            own.descriptions.sort_by_key(|described| (described.step, described.order));
            run.parameters.push(Parameter { name, ..own });
        }
        for (name, mut points) in self.buffers {
            sort(&mut points);
            run.buffers.insert(name, points);
        }
        for (module, sites) in self.sites {
            for ((kind, call, index, is_training), mut points) in sites {
                sort(&mut points);
                run.sites.push(Site { kind, module: module.clone(), call, index, is_training, points });
            }
        }
    }
}
