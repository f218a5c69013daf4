//! A run's series, and the facts that follow from them.

mod ending;
pub mod endings;
pub mod facts;
mod job;
mod notes;
mod pass;
mod run;
mod series;
pub mod show;
mod signals;
mod steps;
pub mod summary;
mod tensors;

pub use ending::{Ending, is_crash, is_failure, is_interrupt};
pub use job::Job;
pub use notes::{Notebook, Notes};
pub use pass::{BatchTensor, Criterion, Pass};
pub use run::{Backward, GeneratorState, Norms, Run, Step, Thinned};
pub use series::{Series, median, quantile};
pub use signals::{Measurement, Signals};
pub use steps::{ALL_STEPS, gaps, widened, within};
pub use tensors::{Described, Parameter, Point, Site, is_unlisted, parent};
