//! Each layer in a few numbers.

use std::collections::{BTreeSet, HashMap, HashSet};

use traintape_schemas::{Kind, Role};

use crate::diagnose::finding::Finding;
use crate::model::facts::Flow;
use crate::model::{Parameter, Point, Run, Series, Site, parent};

/// Sizes are medians over this last fraction of the finite steps.
const LATE: f64 = 0.1;

pub struct Layer<'a> {
    pub name: &'a str,
    pub class: &'a str,
    pub output_shape: Option<&'a [usize]>,
    /// The elements of its own parameters.
    pub elements: Option<u64>,
    /// The root mean square of its output.
    pub output: Option<f64>,
    /// The norms of its own parameters, of their gradients, and of their updates over the parameters'.
    pub weight: Option<f64>,
    pub gradient: Option<f64>,
    pub update_ratio: Option<f64>,
    /// The first step at which any of its tensors held NaN or Inf.
    pub non_finite_at: Option<u64>,
    /// The rules that name it or one of its parameters.
    pub rules: BTreeSet<&'static str>,
}

fn late_norm<'a>(points: impl Iterator<Item = &'a Point>) -> Option<f64> {
    Series::norm_of(points.filter_map(|point| Some((point.step, point.norm()?)))).last_fraction(LATE).median()
}

fn first_non_finite(run: &Run, sites: &[&Site], parameters: &[&Parameter]) -> Option<u64> {
    let of_parameters = parameters.iter().flat_map(|own| [&own.weights, &own.grads]);
    let is_harm = |point: &&Point| !point.is_finite() && !run.is_skipped(point.step);
    let series = sites.iter().map(|site| &site.points).chain(of_parameters);
    series.filter_map(|points| points.iter().find(is_harm)).map(|point| point.step).min()
}

/// The modules that ran, in the order in which they returned, and then the others that hold parameters.
pub fn layers<'a>(run: &'a Run, findings: &[Finding]) -> Vec<Layer<'a>> {
    let flow = Flow::of(run);
    let mut owned: HashMap<&str, Vec<&Parameter>> = HashMap::new();
    run.parameters.iter().for_each(|parameter| owned.entry(parameter.module()).or_default().push(parameter));
    let parameter_names: HashSet<&str> = run.parameters.iter().map(|parameter| parameter.name.as_str()).collect();
    let mut named: HashMap<&str, BTreeSet<&'static str>> = HashMap::new();
    for finding in findings {
        for place in &finding.places {
            let module = if parameter_names.contains(place.as_str()) { parent(place) } else { place };
            named.entry(module).or_default().insert(finding.rule.as_str());
        }
    }
    let layer = |name: &'a str| {
        let (parameters, calls) = (owned.get(name).map_or(&[][..], Vec::as_slice), flow.of_module(name));
        let output = calls.and_then(|calls| calls.sites(Kind::Output).next());
        let kinds = [Kind::Output, Kind::GradOutput];
        let sites: Vec<_> = calls.iter().flat_map(|calls| kinds.map(|kind| calls.all_sites(kind))).flatten().collect();
        let weight = late_norm(parameters.iter().flat_map(|own| &own.weights));
        let update = late_norm(parameters.iter().flat_map(|own| &own.updates));
        let size = |own: &&Parameter| own.weights.last().or(own.initial.as_ref()).map(Point::count);
        Layer {
            name,
            class: run.class_of(name),
            output_shape: output
                .and_then(|site| run.layout(Role::Output, name, site.call, site.index, site.points.first()?))
                .map(|layout| &layout.shape[..]),
            elements: parameters.iter().filter_map(size).reduce(u64::saturating_add),
            output: output.and_then(|site| site.scales().last_fraction(LATE).median()),
            weight,
            gradient: late_norm(parameters.iter().flat_map(|own| &own.grads)),
            update_ratio: update.zip(weight.filter(|norm| *norm > 0.0)).map(|(update, weight)| update / weight),
            non_finite_at: first_non_finite(run, &sites, parameters),
            rules: named.get(name).cloned().unwrap_or_default(),
        }
    };
    let mut seen = HashSet::new();
    let names = flow.returned.iter().copied().chain(run.parameters.iter().map(Parameter::module));
    names.filter(|name| seen.insert(*name)).map(layer).collect()
}
