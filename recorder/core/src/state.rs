//! What a recorder keeps behind its lock.

use traintape_schemas::detail::{Layout, ParameterState};
use traintape_schemas::{Role, Row};

use crate::descriptions::Descriptions;
use crate::event::{Event, Observation, Source};
use crate::ledger::Ledger;
use crate::memory::Memory;
use crate::schedule::Schedule;
use crate::threads::Threads;
use crate::units::Rectified;
use crate::writer::Writer;
use crate::{Options, Pass};

/// At this many finished rows, they go to the writer without waiting for it to come for them.
const HANDOVER_ROWS: usize = 16_384;

/// Where finished rows go.
pub(crate) enum Sink {
    /// There is no file yet. These rows describe the run, and all others but the latest are let go.
    Waiting(Vec<Row>),
    Writing(Writer),
    Ended,
}

pub(crate) struct State {
    pub ledger: Ledger,
    pub threads: Threads,
    has_met_harm: bool,
    pub rectified: Rectified,
    pub memory: Memory,
    descriptions: Descriptions,
    pub sink: Sink,
}

impl State {
    pub fn new(options: &Options, start: Row) -> Self {
        let mut state = Self {
            ledger: Ledger::new(options.start_step),
            threads: Threads::new(options),
            has_met_harm: false,
            rectified: Rectified::default(),
            memory: Memory::default(),
            descriptions: Descriptions::default(),
            sink: Sink::Waiting(Vec::new()),
        };
        state.ledger.outcomes.are_wanted = options.outcomes;
        state.describe(start);
        state
    }

    pub fn push(&mut self, event: Event) {
        if matches!(self.sink, Sink::Ended) {
            return;
        }
        let pass = if let Event::Observed(observation) = &event { observation.pass.as_ref() } else { None };
        let trainer = self.threads.place(pass);
        self.ledger.push(event, trainer);
        if std::mem::take(&mut self.ledger.outcomes.has_sign_of_harm) {
            self.threads.schedules().for_each(Schedule::notice_sign_of_harm);
        }
        if self.ledger.outcomes.first_harm.is_some() && !std::mem::replace(&mut self.has_met_harm, true) {
            self.threads.schedules().for_each(Schedule::notice_harm);
            self.hand_over();
            if let Sink::Writing(writer) = &self.sink {
                writer.notice_harm();
            }
        }
        if self.ledger.rows_ready() >= HANDOVER_ROWS {
            self.hand_over();
        }
    }

    pub fn hand_over(&mut self) {
        match &mut self.sink {
            Sink::Waiting(kept) => kept.extend(self.ledger.take_rows().into_iter().filter(Row::is_lasting)),
            Sink::Writing(writer) => writer.send(self.ledger.take_rows()),
            Sink::Ended => {}
        }
    }

    pub fn observe(&mut self, row: Row, pass: Option<&Pass>, source: Source) {
        self.push(Event::Observed(Observation::new(row, source).within(pass)));
    }

    pub fn describe_tensor(
        &mut self,
        role: Role,
        subject: &Row,
        pass: Option<&Pass>,
        layout: &Layout,
        parameter: Option<&ParameterState>,
    ) {
        if let Some(row) = self.descriptions.of_tensor(role, subject, layout, parameter) {
            self.observe(row, pass, Source::Nothing);
        }
    }

    pub fn describe(&mut self, row: Row) {
        if self.descriptions.is_news(&row) {
            self.observe(row, None, Source::Nothing);
        }
    }
}
