//! Which modules ran, and how far back the gradient came.

use std::collections::HashMap;

use traintape_schemas::Kind;

use crate::model::{Point, Run, Site, parent};

/// A module's sites.
#[derive(Default)]
pub struct Calls<'a> {
    sites: Vec<&'a Site>,
}

impl<'a> Calls<'a> {
    /// Its sites of one kind in training passes.
    pub fn sites(&self, kind: Kind) -> impl Iterator<Item = &'a Site> + Clone {
        self.sites.iter().copied().filter(move |site| site.kind == kind && site.is_training)
    }

    pub fn all_sites(&self, kind: Kind) -> impl Iterator<Item = &'a Site> {
        self.sites.iter().copied().filter(move |site| site.kind == kind)
    }

    pub fn points(&self, kind: Kind, step: u64) -> impl Iterator<Item = &'a Point> + Clone {
        self.sites(kind).flat_map(move |site| site.at(step))
    }

    /// Whether it ran in any pass of a step.
    pub fn ran_at(&self, step: u64) -> bool {
        self.sites.iter().any(|site| site.kind == Kind::Output && !site.at(step).is_empty())
    }
}

pub struct Flow<'a> {
    calls: HashMap<&'a str, Calls<'a>>,
    /// The modules that returned in training passes, in that order.
    pub returned: Vec<&'a str>,
    /// Those among them within which no recorded module ran.
    pub leaves: Vec<&'a str>,
    places: HashMap<&'a str, usize>,
}

impl<'a> Flow<'a> {
    pub fn of(run: &'a Run) -> Self {
        let mut calls: HashMap<&str, Calls> = HashMap::new();
        let mut returned = Vec::new();
        for site in &run.sites {
            let own = calls.entry(&site.module).or_default();
            if site.kind == Kind::Output && site.is_training && own.sites(Kind::Output).next().is_none() {
                returned.push(site.module.as_str());
            }
            own.sites.push(site);
        }
        let containers: std::collections::HashSet<&str> =
            returned.iter().flat_map(|module| Self::ancestors(module)).collect();
        let leaves: Vec<_> = returned.iter().copied().filter(|module| !containers.contains(module)).collect();
        Self { calls, returned, places: leaves.iter().copied().zip(0..).collect(), leaves }
    }

    /// Where a module stands among the leaves.
    pub fn place(&self, module: &str) -> Option<usize> {
        self.places.get(module).copied()
    }

    /// The modules around one, from the nearest to the root.
    pub fn ancestors(name: &str) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(name), |name| (!name.is_empty()).then(|| parent(name))).skip(1)
    }

    pub fn of_module(&self, module: &str) -> Option<&Calls<'a>> {
        self.calls.get(module)
    }

    pub fn points(&self, module: &str, kind: Kind, step: u64) -> impl Iterator<Item = &'a Point> + Clone {
        self.of_module(module).into_iter().flat_map(move |calls| calls.points(kind, step))
    }

    /// The last module, up to the end of the model, whose output got no gradient that `passes`
    /// at a step, starting at `from`; and the first module after it whose output did.
    pub fn blockage(
        &self,
        from: &str,
        step: u64,
        passes: impl Fn(&Point) -> bool,
    ) -> Option<(&'a str, Option<&'a str>)> {
        let ran =
            self.returned.iter().copied().filter(|module| self.points(module, Kind::Output, step).next().is_some());
        let gets_gradient = |module: &str| self.points(module, Kind::GradOutput, step).any(&passes);
        let mut onward = ran.skip_while(|module| *module != from).peekable();
        let mut last = onward.next_if(|module| !gets_gradient(module))?;
        while let Some(module) = onward.next_if(|module| !gets_gradient(module)) {
            // The root returns last whatever happened within it.
            last = if module.is_empty() { last } else { module };
        }
        Some((last, onward.next()))
    }

    /// Whether a module was given the very output of another.
    pub fn was_fed(&self, module: &str, by: &str, step: u64) -> bool {
        let outputs = self.points(by, Kind::Output, step);
        self.points(module, Kind::Input, step)
            .any(|input| outputs.clone().any(|output| (output.l2, output.numel) == (input.l2, input.numel)))
    }
}
