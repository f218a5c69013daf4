//! The background thread that encodes and writes rows. Training never waits for it.

mod claim;
mod compact;
mod files;
mod thinning;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use traintape_schemas::Row;

use files::Files;
use thinning::Thinning;

/// How often the writer comes for rows.
const INTERVAL: Duration = Duration::from_secs(1);
/// About 120 MB. If the disk falls further behind, rows are dropped and counted.
const MOST_QUEUED_ROWS: usize = 500_000;

#[derive(Default)]
struct Backlog {
    queued: AtomicUsize,
    dropped: AtomicU64,
}

enum Message {
    Rows(Vec<Row>),
    /// The rows before it hold the first NaN or Inf.
    Harm,
    /// Is answered once all before it has been written.
    Mark(Sender<()>),
}

pub(crate) struct Writer {
    rows: Sender<Message>,
    thread: JoinHandle<io::Result<()>>,
    backlog: Arc<Backlog>,
    path: PathBuf,
    moved_aside: Option<PathBuf>,
}

fn warn(message: std::fmt::Arguments) {
    writeln!(io::stderr(), "traintape: {message}").ok();
}

impl Writer {
    /// `collect` is called on the writer's thread at each interval, to [`send`](Self::send) what
    /// there is, so that rows reach the disk even when training hangs.
    pub fn start(
        path: &Path,
        run: String,
        rank: u32,
        max_size: u64,
        collect: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let claim::Claim { file, path, moved_aside } = claim::claim(path)?;
        let mut files = Files::create(file, &path, run, rank, max_size)?;
        let (rows, received) = mpsc::channel();
        let backlog = Arc::<Backlog>::default();
        let (shared, shown) = (backlog.clone(), path.clone());
        let thread = thread::Builder::new().name("traintape-writer".into()).spawn(move || {
            let written = write_until_closed(&mut files, Thinning::new(max_size), &received, &shared, collect)
                .and_then(|()| files.close());
            if let Err(error) = &written {
                files.abandon();
                warn(format_args!(
                    "cannot write {}: {error}; training goes on, and what was written is kept",
                    shown.display()
                ));
                // Keeps the lock on the journal until the run ends.
                for message in received {
                    if let Message::Rows(rows) = message {
                        shared.queued.fetch_sub(rows.len(), Relaxed);
                    }
                }
            }
            written
        })?;
        Ok(Self { rows, thread, backlog, path, moved_aside })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn moved_aside(&self) -> Option<&Path> {
        self.moved_aside.as_deref()
    }

    pub fn dropped_rows(&self) -> u64 {
        self.backlog.dropped.load(Relaxed)
    }

    pub fn send(&self, rows: Vec<Row>) {
        if self.backlog.queued.load(Relaxed) < MOST_QUEUED_ROWS {
            self.enqueue(rows);
        } else if !rows.is_empty() && self.backlog.dropped.fetch_add(rows.len() as u64, Relaxed) == 0 {
            warn(format_args!(
                "the disk cannot keep up, so rows are being dropped; record to a faster disk, or raise `every`"
            ));
        }
    }

    fn enqueue(&self, rows: Vec<Row>) {
        if !rows.is_empty() {
            self.backlog.queued.fetch_add(rows.len(), Relaxed);
            self.rows.send(Message::Rows(rows)).ok();
        }
    }

    pub fn notice_harm(&self) {
        self.rows.send(Message::Harm).ok();
    }

    /// Hears back once all that was sent so far has been written.
    pub fn mark(&self) -> Receiver<()> {
        let (answer, written) = mpsc::channel();
        self.rows.send(Message::Mark(answer)).ok();
        written
    }

    /// Writes the last rows and waits for the final file.
    pub fn finish(self, last_rows: Vec<Row>) -> io::Result<()> {
        self.enqueue(last_rows);
        drop(self.rows);
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the writer panicked")))
    }
}

fn write_until_closed(
    files: &mut Files,
    mut thinning: Thinning,
    received: &Receiver<Message>,
    backlog: &Backlog,
    collect: impl Fn(),
) -> io::Result<()> {
    let mut due = Instant::now() + INTERVAL;
    loop {
        match received.recv_timeout(due.saturating_duration_since(Instant::now())) {
            Ok(Message::Mark(answer)) => _ = answer.send(()),
            Ok(Message::Harm) => files.append(&thinning.release())?,
            Ok(Message::Rows(rows)) => {
                let count = rows.len();
                files.append(&thinning.admit(rows, files.size()))?;
                backlog.queued.fetch_sub(count, Relaxed);
            }
            Err(RecvTimeoutError::Timeout) => {
                collect();
                due = Instant::now() + INTERVAL;
            }
            Err(RecvTimeoutError::Disconnected) => return files.append(&thinning.release()),
        }
    }
}
