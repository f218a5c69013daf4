//! Which steps get tensor statistics under `every=N`. Each optimizer is counted by itself, so
//! that both networks of a GAN are seen whatever N is.

use traintape_schemas::Text;

/// The steps that are measured and written in full after the first NaN or Inf, to show how it spreads.
pub(crate) const STEPS_AFTER_HARM: u64 = 16;

#[derive(Debug)]
struct Counter {
    optimizer: Option<Text>,
    steps: u64,
    /// The optimizer that stepped after this one the last time.
    successor: usize,
    /// Whether its last step left the snapshots current.
    is_prepared: bool,
}

/// What to do with the weights at one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub measure: bool,
    /// The next step is measured, and its update must be one step's worth.
    pub prepare: bool,
    /// False where a step became due unforeseen, so that its update would span several.
    pub is_prepared: bool,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    every: u64,
    start_step: u64,
    counters: Vec<Counter>,
    last: Option<usize>,
    /// The steps that are still due because of a NaN or Inf; `None` before there was one.
    after_harm: Option<u64>,
}

impl Schedule {
    pub fn new(every: u64, start_step: u64) -> Self {
        Self { every, start_step, counters: Vec::new(), last: None, after_harm: None }
    }

    fn is_due(&self, step: u64) -> bool {
        step == self.start_step || step.is_multiple_of(self.every) || self.after_harm > Some(0)
    }

    /// True the first time.
    pub fn notice_harm(&mut self) -> bool {
        let is_news = self.after_harm.is_none();
        self.after_harm.get_or_insert(STEPS_AFTER_HARM);
        is_news
    }

    fn position(&self, optimizer: Option<&Text>) -> Option<usize> {
        self.counters.iter().position(|counter| counter.optimizer.as_ref() == optimizer)
    }

    /// Whether the coming step is measured, if the optimizers keep their order.
    pub fn next_is_due(&self) -> bool {
        self.last.is_none_or(|last| self.is_due(self.counters[self.counters[last].successor].steps))
    }

    /// Whether the step that ended last was measured.
    pub fn last_was_due(&self) -> bool {
        self.last.is_none_or(|last| self.is_due(self.counters[last].steps - 1))
    }

    pub fn plan(&self, optimizer: Option<&Text>) -> Plan {
        let counter = self.position(optimizer).map(|at| &self.counters[at]);
        let (step, is_prepared) =
            counter.map_or((self.start_step, true), |counter| (counter.steps, counter.is_prepared));
        Plan { measure: self.is_due(step), prepare: self.is_due(step + 1), is_prepared }
    }

    pub fn count(&mut self, optimizer: Option<&Text>, plan: Plan) {
        let at = self.position(optimizer).unwrap_or_else(|| {
            self.counters.push(Counter {
                optimizer: optimizer.cloned(),
                steps: self.start_step,
                successor: 0,
                is_prepared: true,
            });
            self.counters.len() - 1
        });
        self.counters[at].steps += 1;
        self.counters[at].is_prepared = plan.measure || plan.prepare;
        self.after_harm = self.after_harm.map(|left| left.saturating_sub(1));
        if let Some(last) = self.last.replace(at) {
            self.counters[last].successor = at;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn alternating_optimizers_are_each_measured_every_nth_time() {
        let mut schedule = Schedule::new(2, 0);
        let mut measured = Vec::new();
        for (step, optimizer) in ["critic", "generator"].repeat(4).into_iter().map(Text::from).enumerate() {
            let plan = schedule.plan(Some(&optimizer));
            assert!(step < 2 || schedule.next_is_due() == plan.measure);
            measured.extend(plan.measure.then_some(step));
            schedule.count(Some(&optimizer), plan);
        }
        assert_eq!(measured, [0, 1, 4, 5]);
    }
}
