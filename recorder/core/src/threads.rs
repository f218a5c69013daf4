//! Keeps apart the passes and steps of threads that train models of their own.

use std::thread::ThreadId;

use crate::pass::Passes;
use crate::schedule::Schedule;
use crate::{Entry, HashMap, HashSet, Options, Pass, Reading};

/// What is kept for a thread once it has run a pass with gradients.
pub(crate) struct Trainer {
    pub schedule: Schedule,
    /// The loss scale of the backward pass under way.
    pub scale: Option<Reading>,
    pub reached_a_pass: bool,
    /// The digests of the sites that it has given a gradient. A recomputed checkpoint taps its inputs a second time.
    pub reached_sites: HashSet<u64>,
}

impl Trainer {
    fn new(options: &Options) -> Self {
        let schedule = Schedule::new(options.every, options.start_step);
        Self { schedule, scale: None, reached_a_pass: false, reached_sites: HashSet::default() }
    }
}

#[derive(Default)]
struct Thread {
    passes: Passes,
    trainer: Option<usize>,
}

pub(crate) struct Threads {
    /// Any other thread of the process is number 0.
    numbers: HashMap<ThreadId, u32>,
    by_number: Vec<Thread>,
    trainers: Vec<Trainer>,
    /// The trainer that began the latest pass with gradients. The rows of threads that do not train go with its own.
    latest: Option<usize>,
    pass_count: u64,
}

impl Threads {
    pub fn new(options: &Options) -> Self {
        let (by_number, trainers) = (vec![Thread::default()], vec![Trainer::new(options)]);
        Self { numbers: HashMap::default(), by_number, trainers, latest: None, pass_count: 0 }
    }

    pub fn assign(&mut self, number: u32) {
        let thread = std::thread::current().id();
        match number {
            0 => self.numbers.remove(&thread),
            _ => self.numbers.insert(thread, number),
        };
        self.by_number.resize_with(self.by_number.len().max(number as usize + 1), Thread::default);
    }

    /// The number of the thread that ran a pass, or else of the calling one. A device has threads of its own.
    pub fn number(&self, pass: Option<&Pass>) -> u32 {
        match pass {
            Some(pass) => pass.thread(),
            None if self.numbers.is_empty() => 0,
            None => self.numbers.get(&std::thread::current().id()).copied().unwrap_or(0),
        }
    }

    /// Which trainer, counted in the order in which they began.
    pub fn place(&self, pass: Option<&Pass>) -> usize {
        self.by_number.get(self.number(pass) as usize).and_then(|own| own.trainer).or(self.latest).unwrap_or(0)
    }

    pub fn trainer(&mut self, pass: Option<&Pass>) -> &mut Trainer {
        let place = self.place(pass);
        &mut self.trainers[place]
    }

    pub fn schedules(&mut self) -> impl Iterator<Item = &mut Schedule> {
        self.trainers.iter_mut().map(|trainer| &mut trainer.schedule)
    }

    /// Those of the calling thread.
    pub fn passes(&mut self) -> &mut Passes {
        let number = self.number(None);
        &mut self.by_number[number as usize].passes
    }

    /// The pass that an outermost call belongs to, and whether the call begins it.
    pub fn enter(&mut self, entry: Entry, options: &Options) -> (Pass, bool) {
        let (id, number) = (self.pass_count, self.number(None));
        if entry.differentiable {
            let place = self.by_number[number as usize].trainer.get_or_insert_with(|| {
                self.trainers.extend(self.latest.map(|_| Trainer::new(options)));
                self.trainers.len() - 1
            });
            self.latest = Some(*place);
        }
        let in_next_step = entry.differentiable || self.passes().step_has_begun();
        let schedule = &self.trainer(None).schedule;
        let detailed = if in_next_step { schedule.next_is_due() } else { schedule.last_was_due() };
        let (pass, begins) = self.passes().enter(id, number, entry, detailed);
        self.pass_count += u64::from(begins);
        (pass, begins)
    }
}
