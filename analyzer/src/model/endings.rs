//! How a run ended, in words.

use traintape_schemas::detail::{End, Reason};

use crate::model::Ending;
use crate::support::words::{listed, module};

/// Its type, and the module that it came from.
fn exception(end: &End) -> Option<String> {
    let place = end.module.as_ref().map(|name| format!(" in {}", module(name))).unwrap_or_default();
    end.exception.as_ref().map(|exception| format!("{exception}{place}"))
}

/// "rank 1" or "ranks 0 and 2".
pub fn ranks(ending: &Ending) -> String {
    let plural = if ending.ranks.len() > 1 { "s" } else { "" };
    format!("rank{plural} {}", listed(ending.ranks.iter().map(u32::to_string)))
}

/// What ended the run; `None` if it finished.
pub fn cause(end: &End) -> Option<String> {
    match (end.reason, end.status) {
        (Reason::Exception, _) => exception(end),
        (Reason::Exit, Some(status)) if status != 0 => Some(format!("a call to exit with status {status}")),
        (Reason::Exit, _) => Some("a call to exit".into()),
        (Reason::Signal, _) => Some(end.signal.as_deref().unwrap_or("a signal").into()),
        _ => None,
    }
}

/// How each rank ended, as clauses to put after the number of steps.
pub fn all(endings: &[Ending]) -> String {
    let one = |ending: &Ending| match (endings.len() > 1, &ending.end) {
        (false, None) => "; the run did not finish: it was killed or is still running".into(),
        (false, Some(end)) => cause(end).map(|cause| format!("; ended by {cause}")).unwrap_or_default(),
        (true, None) => format!("; {} did not finish (killed or still running)", ranks(ending)),
        (true, Some(end)) => {
            format!("; {} {}", ranks(ending), cause(end).map_or("finished".into(), |cause| format!("ended by {cause}")))
        }
    };
    endings.iter().map(one).collect()
}
