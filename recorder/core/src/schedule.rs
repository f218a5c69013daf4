//! Which steps get tensor statistics under `every`. Each optimizer is counted by itself, so that both networks of a
//! GAN are seen whatever the interval is.

use traintape_schemas::Text;

use crate::pace::{Pace, Timing};
use crate::{Every, HashMap};

/// The steps that are measured and written in full after the first NaN or Inf, to show how it spreads.
pub(crate) const STEPS_AFTER_HARM: u64 = 16;
/// Under [`Every::Auto`], this many first steps are measured, since most faults show there.
const OPENING_STEPS: u64 = 32;

#[derive(Debug)]
struct Counter {
    steps: u64,
    /// The optimizer that stepped after this one the last time.
    successor: usize,
    /// Whether its last step left the snapshots current.
    is_prepared: bool,
    /// The round that it last stepped in.
    round: u64,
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

/// The time in which no optimizer steps twice.
#[derive(Debug, Default)]
struct Round {
    number: u64,
    /// The clocks as it began, and at its latest step.
    began: Timing,
    latest: Timing,
    has_tensors: bool,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    every: Every,
    interval: u64,
    /// The interval from some round on. It is settled ahead of time, so that the step before can prepare for it.
    coming_interval: Option<(u64, u64)>,
    start_step: u64,
    counters: Vec<Counter>,
    positions: HashMap<Option<Text>, usize>,
    /// The optimizer that stepped last, and whether that step was measured.
    last: Option<(usize, bool)>,
    round: Round,
    /// All steps before this round are due.
    in_full_until: u64,
    pace: Pace,
}

impl Schedule {
    pub fn new(every: Every, start_step: u64) -> Self {
        let (interval, in_full_until) = if let Every::Steps(steps) = every { (steps, 0) } else { (1, OPENING_STEPS) };
        let (coming_interval, counters, positions, last, round, pace) = Default::default();
        Self { every, interval, coming_interval, start_step, counters, positions, last, round, in_full_until, pace }
    }

    /// Whether an optimizer's coming step is due, or the step that lies so far `ahead` of that.
    fn is_due(&self, counter: Option<&Counter>, ahead: u64) -> bool {
        let step = counter.map_or(self.start_step, |counter| counter.steps) + ahead;
        let has_stepped = counter.is_some_and(|counter| counter.round == self.round.number);
        let round = self.round.number + u64::from(has_stepped) + ahead;
        let interval = self.coming_interval.filter(|(from, _)| round >= *from).map_or(self.interval, |(_, own)| own);
        step == self.start_step || step.is_multiple_of(interval) || round < self.in_full_until
    }

    /// A NaN or an Inf has reached the loss, a gradient or a weight, for the first time.
    pub fn notice_harm(&mut self) {
        self.in_full_until = self.in_full_until.max(self.round.number + 1 + STEPS_AFTER_HARM);
    }

    /// Any further harm, or a spike.
    pub fn notice_sign_of_harm(&mut self) {
        if self.every == Every::Auto {
            self.notice_harm();
        }
    }

    /// Whether the coming step is measured, if the optimizers keep their order.
    pub fn next_is_due(&self) -> bool {
        self.is_due(self.last.map(|(last, _)| &self.counters[self.counters[last].successor]), 0)
    }

    /// Whether the step that ended last was measured.
    pub fn last_was_due(&self) -> bool {
        self.last.is_none_or(|(_, was_measured)| was_measured)
    }

    pub fn plan(&self, optimizer: Option<&Text>) -> Plan {
        let counter = self.positions.get(&optimizer.cloned()).map(|at| &self.counters[*at]);
        let is_prepared = counter.is_none_or(|counter| counter.is_prepared);
        Plan { measure: self.is_due(counter, 0), prepare: self.is_due(counter, 1), is_prepared }
    }

    /// A step has ended. The `clocks` count from the start of the recording.
    pub fn count(&mut self, optimizer: Option<&Text>, plan: Plan, clocks: Timing) {
        let at = *self.positions.entry(optimizer.cloned()).or_insert(self.counters.len());
        if at == self.counters.len() {
            self.counters.push(Counter { steps: self.start_step, successor: 0, is_prepared: true, round: 0 });
        } else if self.counters[at].round == self.round.number {
            self.end_round();
        }
        let counter = &mut self.counters[at];
        (counter.steps, counter.round) = (counter.steps + 1, self.round.number);
        counter.is_prepared = plan.measure || plan.prepare;
        self.round.latest = clocks;
        self.round.has_tensors |= plan.measure;
        if let Some((last, _)) = self.last.replace((at, plan.measure)) {
            self.counters[last].successor = at;
        }
    }

    /// The recorder's own time over the rest, unless the schedule keeps that low already.
    pub fn avoidable_cost(&self) -> Option<f64> {
        self.pace.cost().filter(|_| self.every != Every::Auto)
    }

    fn end_round(&mut self) {
        let Round { number, began, latest, has_tensors } = self.round;
        self.pace.add(Timing { total: latest.total - began.total, own: latest.own - began.own }, has_tensors);
        self.round = Round { number: number + 1, began: latest, latest, has_tensors: false };
        if let Some((_, interval)) = self.coming_interval.take_if(|(from, _)| *from <= self.round.number) {
            self.interval = interval;
        }
        if self.every == Every::Auto && has_tensors && self.coming_interval.is_none() {
            self.coming_interval = Some((self.round.number + 2, self.pace.interval()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps that are measured if each takes a second, and those with tensors 10% more.
    fn measured(every: Every, optimizers: &[&str], harm_at: Option<usize>) -> Vec<usize> {
        let (mut schedule, mut clocks, mut measured) = (Schedule::new(every, 0), Timing::default(), Vec::new());
        for (step, optimizer) in optimizers.iter().copied().map(Text::from).enumerate() {
            let plan = schedule.plan(Some(&optimizer));
            assert!(step < 2 || schedule.next_is_due() == plan.measure);
            assert!(plan.is_prepared || !plan.measure || schedule.round.number + 1 < schedule.in_full_until);
            measured.extend(plan.measure.then_some(step));
            let own = if plan.measure { 0.1 } else { 0.0 };
            clocks = Timing { total: clocks.total + 1.0 + own, own: clocks.own + own };
            schedule.count(Some(&optimizer), plan, clocks);
            assert_eq!(schedule.last_was_due(), plan.measure);
            if harm_at == Some(step) {
                schedule.notice_sign_of_harm();
            }
        }
        measured
    }

    #[test]
    fn alternating_optimizers_are_each_measured_every_nth_time() {
        assert_eq!(measured(Every::Steps(2), &["critic", "generator"].repeat(4), None), [0, 1, 4, 5]);
    }

    #[test]
    fn the_optimizers_of_one_step_are_measured_together() {
        let steps = measured(Every::Auto, &["a", "b", "c"].repeat(100), Some(176));
        assert!(steps.len() < 200 && steps.chunks(3).all(|own| own[0] % 3 == 0 && own[2] == own[0] + 2), "{steps:?}");
    }

    #[test]
    fn auto_begins_in_full_and_returns_to_it_at_a_sign_of_harm() {
        let expected: Vec<_> = (0..=32).chain([40, 48, 56]).chain(59..75).chain([80, 88]).collect();
        assert_eq!(measured(Every::Auto, &["SGD"; 90], Some(58)), expected);
        assert_eq!(measured(Every::Steps(40), &["SGD"; 90], Some(58)), [0, 40, 80]);
    }
}
