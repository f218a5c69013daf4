//! What recording costs, and how often tensors can be measured under `every="auto"`.

use std::collections::VecDeque;

/// The fraction of the training's time that recording may take.
const BUDGET: f64 = 0.02;
/// Tensors get this much of it even if losses and batches have used it up, as they do with a tiny model.
const LEAST_BUDGET: f64 = 0.01;
const LONGEST_INTERVAL: u64 = 256;
/// Estimates are medians of this many steps, so that an evaluation or a checkpoint does not count as a cost.
const WINDOW: usize = 9;
/// The first steps describe the model, compile it and run the probe.
const WARM_UP_STEPS: u64 = 2;

/// One step's seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    pub total: f64,
    /// Spent in the recorder's code, where the front end tells that.
    pub own: f64,
}

#[derive(Debug, Default)]
struct Recent(VecDeque<f64>);

impl Recent {
    fn push(&mut self, value: f64) {
        if self.is_full() {
            self.0.pop_front();
        }
        self.0.push_back(value);
    }

    fn is_full(&self) -> bool {
        self.0.len() == WINDOW
    }

    fn median(&self) -> Option<f64> {
        let mut sorted = Vec::from(self.0.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).copied()
    }
}

/// Each cost is a fraction of the time of a step that is not recorded at all.
#[derive(Debug, Default)]
pub(crate) struct Pace {
    steps: u64,
    sum: Timing,
    /// The recorder's own time, in steps with tensors and in steps without.
    own_cost_in_full: Recent,
    own_cost_when_skipped: Recent,
    /// How much longer a step with tensors took than those just before it. Only this shows the time on a GPU, and
    /// what PyTorch charges for hooks.
    slowdown: Recent,
    skipped_seconds: Recent,
    follows_a_skipped_step: bool,
}

impl Pace {
    pub fn add(&mut self, timing: Timing, has_tensors: bool) {
        self.steps += 1;
        let bare = timing.total - timing.own;
        if self.steps <= WARM_UP_STEPS || bare <= 0.0 {
            return;
        }
        self.sum = Timing { total: self.sum.total + timing.total, own: self.sum.own + timing.own };
        if has_tensors {
            self.own_cost_in_full.push(timing.own / bare);
            if let Some(usual) = self.skipped_seconds.median().filter(|_| self.follows_a_skipped_step) {
                self.slowdown.push(timing.total / usual - 1.0);
            }
        } else {
            self.own_cost_when_skipped.push(timing.own / bare);
            self.skipped_seconds.push(timing.total);
        }
        self.follows_a_skipped_step = !has_tensors;
    }

    /// A power of two, so that ranks which choose differently still have steps in common.
    pub fn interval(&self) -> u64 {
        let [in_full, when_skipped, slowdown] = [&self.own_cost_in_full, &self.own_cost_when_skipped, &self.slowdown]
            .map(|own| own.median().unwrap_or(0.0));
        let needed = slowdown.max(in_full - when_skipped) / LEAST_BUDGET.max(BUDGET - when_skipped);
        // The slowdown cannot be known without skipping some steps.
        let shortest = if self.slowdown.is_full() { 1 } else { 2 };
        (needed.ceil() as u64).clamp(shortest, LONGEST_INTERVAL).next_power_of_two()
    }

    /// The recorder's own time over the rest, once there are enough steps to tell.
    pub fn cost(&self) -> Option<f64> {
        (self.steps > WARM_UP_STEPS + WINDOW as u64).then(|| self.sum.own / (self.sum.total - self.sum.own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The interval that a run settles on, and the cost at that interval. Its bare step takes a second.
    fn settled(in_full: Timing, skipped: Timing) -> (u64, f64) {
        let mut pace = Pace::default();
        for step in 0..10_000u64 {
            let has_tensors = step < 32 || step.is_multiple_of(pace.interval());
            let timing = if has_tensors { in_full } else { skipped };
            let checkpoint = if step % 101 == 0 { 30.0 } else { 0.0 };
            pace.add(Timing { total: 1.0 + timing.total + checkpoint, ..timing }, has_tensors);
        }
        (pace.interval(), skipped.total + (in_full.total - skipped.total) / pace.interval() as f64)
    }

    fn on_the_host(seconds: f64) -> Timing {
        Timing { total: seconds, own: seconds }
    }

    #[test]
    fn tensors_are_taken_as_often_as_two_percent_allow() {
        for (in_full, expected) in [(0.015, 1), (0.03, 2), (0.06, 4), (0.3, 32)] {
            let (interval, cost) = settled(on_the_host(in_full), on_the_host(0.003));
            assert!(interval == expected && cost <= 0.02, "{in_full}: every {interval} costs {cost}");
        }
    }

    #[test]
    fn time_on_a_device_counts_too() {
        assert_eq!(settled(Timing { total: 0.1, own: 0.005 }, on_the_host(0.001)).0, 8);
    }

    #[test]
    fn a_tiny_model_still_gets_tensors() {
        assert_eq!(settled(on_the_host(0.45), on_the_host(0.2)).0, 32);
        assert_eq!(settled(on_the_host(50.0), on_the_host(0.2)).0, LONGEST_INTERVAL);
    }

    #[test]
    fn the_cost_leaves_out_the_first_steps() {
        let mut pace = Pace::default();
        pace.add(Timing { total: 100.0, own: 99.0 }, true);
        assert_eq!(pace.cost(), None);
        (0..20).for_each(|_| pace.add(Timing { total: 1.25, own: 0.25 }, true));
        assert_eq!(pace.cost(), Some(0.25));
    }
}
