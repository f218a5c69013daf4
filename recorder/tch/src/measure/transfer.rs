//! Brings a device's reduced numbers to the host: one non-blocking copy a step, which a helper
//! thread waits for, since tch has no events to poll.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use tch::{Device, Kind, TchError, Tensor};
use traintape_core::Manifest;

use crate::libtorch;

/// The way from a device to the host.
pub(crate) trait Link: Send + Sync {
    /// Starts a copy. It runs on the training thread, and must not wait.
    fn start(&self, words: Tensor) -> Result<Tensor, TchError>;
    /// Waits until what `start` returned can be read. It runs on the helper thread.
    fn wait(&self, started: Tensor) -> Result<Tensor, TchError>;
    /// How long numbers wait for their step's end. It bounds what a kill costs in a long step.
    fn longest_wait(&self) -> Duration {
        Duration::from_secs(1)
    }
}

impl Link for Device {
    fn start(&self, words: Tensor) -> Result<Tensor, TchError> {
        match self {
            Self::Cuda(_) => words.f_to_device_(Self::Cpu, Kind::Int64, true, false),
            _ => Ok(words),
        }
    }

    fn wait(&self, started: Tensor) -> Result<Tensor, TchError> {
        if let Self::Cuda(index) = self {
            libtorch::synchronize(*index)?;
        }
        // tch can synchronise no other device, so there the helper thread makes the copy.
        started.f_to_device(Self::Cpu)
    }
}

/// Bounds what waits on the device during a long evaluation, which no step ends.
const MOST_PARTS: usize = 16_384;
/// A device that hangs must not hold up the exit.
const LONGEST_DRAIN: Duration = Duration::from_secs(3);

/// The readings that are pending on one device.
pub(super) struct Outbox {
    manifest: Manifest,
    parts: Vec<Tensor>,
    waiting_since: Option<Instant>,
    link: Arc<dyn Link>,
    copies: Sender<(Manifest, Tensor)>,
    /// Disconnects when the helper thread ends.
    helper: Receiver<()>,
}

impl Outbox {
    pub fn new(link: Arc<dyn Link>) -> Result<Self, TchError> {
        let (copies, started) = mpsc::channel::<(Manifest, Tensor)>();
        let far_end = link.clone();
        let (alive, helper) = mpsc::channel();
        thread::Builder::new().name("traintape-transfer".into()).spawn(move || {
            for (manifest, copy) in started {
                // After a failure the readings count as lost, and the program's own next op tells the cause.
                if let Ok(words) = far_end.wait(copy).and_then(Vec::<i64>::try_from) {
                    manifest.deliver(&words);
                }
            }
            drop(alive);
        })?;
        Ok(Self { manifest: Manifest::default(), parts: Vec::new(), waiting_since: None, link, copies, helper })
    }

    /// Adds words, and lets `note` say in the manifest what they are.
    pub fn add<T>(&mut self, parts: Vec<Tensor>, note: impl FnOnce(&mut Manifest) -> T) -> Result<T, TchError> {
        let pending = note(&mut self.manifest);
        self.parts.extend(parts);
        let waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if self.parts.len() >= MOST_PARTS || waited >= self.link.longest_wait() {
            self.send()?;
        }
        Ok(pending)
    }

    pub fn send(&mut self) -> Result<(), TchError> {
        let (manifest, parts) = (std::mem::take(&mut self.manifest), std::mem::take(&mut self.parts));
        self.waiting_since = None;
        if parts.is_empty() {
            manifest.deliver(&[]);
        } else {
            self.copies.send((manifest, self.link.start(Tensor::f_cat(&parts, 0)?)?)).ok();
        }
        Ok(())
    }

    /// Waits, for a bounded time, for everything. Only the end of a recording may do that.
    pub fn drain(mut self) -> Result<(), TchError> {
        let sent = self.send();
        drop(self.copies);
        self.helper.recv_timeout(LONGEST_DRAIN).ok();
        sent
    }
}
