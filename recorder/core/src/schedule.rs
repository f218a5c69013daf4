//! Which steps get tensor statistics under `every=N`. Each optimizer is counted by itself, so
//! that both networks of a GAN are seen whatever N is.

use traintape_schemas::Text;

#[derive(Debug)]
struct Counter {
    optimizer: Option<Text>,
    steps: u64,
    /// The optimizer that stepped after this one the last time.
    successor: usize,
}

/// What to do with the weights at one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub measure: bool,
    /// The next step is measured, and its update must be one step's worth.
    pub prepare: bool,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    every: u64,
    start_step: u64,
    counters: Vec<Counter>,
    last: Option<usize>,
}

impl Schedule {
    pub fn new(every: u64, start_step: u64) -> Self {
        Self { every, start_step, counters: Vec::new(), last: None }
    }

    fn is_due(&self, step: u64) -> bool {
        step == self.start_step || step.is_multiple_of(self.every)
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
        let step = self.position(optimizer).map_or(self.start_step, |at| self.counters[at].steps);
        Plan { measure: self.is_due(step), prepare: self.is_due(step + 1) }
    }

    pub fn count(&mut self, optimizer: Option<&Text>) {
        let at = self.position(optimizer).unwrap_or_else(|| {
            self.counters.push(Counter { optimizer: optimizer.cloned(), steps: self.start_step, successor: 0 });
            self.counters.len() - 1
        });
        self.counters[at].steps += 1;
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
            schedule.count(Some(&optimizer));
        }
        assert_eq!(measured, [0, 1, 4, 5]);
    }
}
