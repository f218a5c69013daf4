//! Spreads work over the cores, and takes its results in order.

use std::num::NonZero;
use std::sync::mpsc;
use std::thread;

/// More would only wait for the one thread that takes their results, and each holds some in memory.
const MOST_THREADS: usize = 4;
const STACK_BYTES: usize = 8 << 20;

/// Calls `work` for each job, and `take` for each result that it emits, in the jobs' order.
/// Emitting waits while earlier results are untaken, and returns false once `take` has failed.
pub fn in_order<J: Sync, T: Send, E>(
    jobs: &[J],
    work: impl Fn(&J, &mut dyn FnMut(T) -> bool) + Sync,
    mut take: impl FnMut(T) -> Result<(), E>,
) -> Result<(), E> {
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS).min(jobs.len());
    thread::scope(|scope| {
        let start = |first: usize| {
            // Each message has a result, and says whether that was its job's last.
            let (sender, receiver) = mpsc::sync_channel::<(Option<T>, bool)>(1);
            let work = &work;
            let run = move || {
                jobs.iter().skip(first).step_by(threads).all(|job| {
                    let mut held = None;
                    work(job, &mut |result| {
                        held.replace(result).is_none_or(|held| sender.send((Some(held), false)).is_ok())
                    });
                    sender.send((held, true)).is_ok()
                })
            };
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).expect("a thread can be started");
            receiver
        };
        let receivers: Vec<_> = (0..threads).map(start).collect();
        for receiver in receivers.iter().cycle().take(jobs.len()) {
            // A thread that panicked sends no more, and the scope passes its panic on.
            for (result, is_last) in receiver {
                result.map_or(Ok(()), &mut take)?;
                if is_last {
                    break;
                }
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_up(job: &usize, emit: &mut dyn FnMut((usize, usize)) -> bool) {
        (0..job % 4).all(|part| emit((*job, part)));
    }

    #[test]
    fn results_come_in_order_until_one_is_refused() {
        let (jobs, mut taken) = (Vec::from_iter(0..100), Vec::new());
        let take = |result: (usize, usize)| (result.0 < 50).then(|| taken.push(result)).ok_or(result);
        assert_eq!(in_order(&jobs, count_up, take), Err((50, 0)));
        assert!(taken.into_iter().eq((0..50).flat_map(|job| (0..job % 4).map(move |part| (job, part)))));
    }
}
