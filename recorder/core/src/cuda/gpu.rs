//! Launches the kernel on one device.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use traintape_schemas::detail::Layout;

use super::Tensor;
use super::driver::{Context, Current, Handle, Result};
use super::mapped::{Piece, Slabs};
use super::plan::{self, Task, Tasks};
use super::results::{self, Content, MARK, Parcel, Pending, Shipment, Sums};
use crate::{HashMap, Reading, Samples};

const PTX: &CStr = match CStr::from_bytes_with_nul(concat!(include_str!("kernel.ptx"), "\0").as_bytes()) {
    Ok(ptx) => ptx,
    Err(_) => panic!("kernel.ptx is no text"),
};

/// In the order of `ENTRY_NAMES`.
#[derive(Clone, Copy)]
enum Entry {
    Tensors,
    Updates,
    Samples,
    Units,
    Classes,
    Gather,
}

const ENTRY_NAMES: [&CStr; 6] =
    [c"read_tensors", c"read_updates", c"read_samples", c"read_units", c"read_classes", c"gather"];

/// Of the device memory in which a stream's results wait.
const SCRATCH_BYTES: usize = 2 << 20;
/// With their results, they fit the scratch memory.
pub(super) const MOST_TASKS: usize = 2048;
/// Bounds what a kill costs in a long step.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The results that wait on one stream. Only that stream touches their memory, so its order is all that
/// keeps one launch from the next.
struct Queue {
    scratch: u64,
    used: usize,
    pending: Vec<Pending>,
    tables: Vec<Piece>,
    since: Option<Instant>,
}

pub(super) struct Gpu {
    pub context: Context,
    name: &'static str,
    processors: usize,
    entries: [Handle; ENTRY_NAMES.len()],
    slabs: Slabs,
    queues: HashMap<Handle, Queue>,
}

impl Gpu {
    pub fn new(context: Context, current: &Current, ordinal: usize) -> Result<Self> {
        Ok(Self {
            context,
            name: format!("cuda:{ordinal}").leak(),
            processors: current.processors()?,
            entries: current.load(PTX, ENTRY_NAMES)?,
            slabs: Slabs::default(),
            queues: HashMap::default(),
        })
    }

    pub fn on<'a>(&'a mut self, current: &'a Current, stream: Handle) -> Result<Launcher<'a>> {
        let Self { name, processors, entries, slabs, queues, .. } = self;
        let queue = match queues.entry(stream) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => {
                let scratch = current.allocate(SCRATCH_BYTES)?;
                new.insert(Queue { scratch, used: 0, pending: Vec::new(), tables: Vec::new(), since: None })
            }
        };
        Ok(Launcher { current, stream, name, processors: *processors, entries, slabs, queue })
    }

    /// Gives the memory of a stream that has done all its work to the default stream.
    pub fn retire(&mut self, stream: Handle) {
        if let Some(queue) = self.queues.remove(&stream) {
            self.queues.insert(0, queue);
        }
    }

    /// Only the default stream's results ever wait.
    pub fn has_pending(&self) -> bool {
        self.queues.get(&0).is_some_and(|queue| !queue.pending.is_empty())
    }

    /// Counts the results that wait as lost.
    pub fn abandon(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.pending.clear());
    }
}

/// A device with its context entered, and a stream that can take work.
pub(super) struct Launcher<'a> {
    pub current: &'a Current,
    stream: Handle,
    name: &'static str,
    processors: usize,
    entries: &'a [Handle],
    pub slabs: &'a mut Slabs,
    queue: &'a mut Queue,
}

impl Launcher<'_> {
    fn launch(&self, entry: Entry, blocks: usize, parameter: impl Pod) -> Result<()> {
        self.current.launch(self.entries[entry as usize], blocks, parameter, self.stream)
    }

    /// `None` if they can never fit.
    fn reserve(&mut self, bytes: usize) -> Result<Option<u64>> {
        if bytes > SCRATCH_BYTES {
            return Ok(None);
        }
        if self.queue.used + bytes > SCRATCH_BYTES {
            self.send()?;
        }
        let address = self.queue.scratch + self.queue.used as u64;
        self.queue.used += bytes.next_multiple_of(16);
        Ok(Some(address))
    }

    fn reserve_zeros(&mut self, bytes: usize) -> Result<Option<u64>> {
        self.reserve(bytes)?
            .map(|address| self.current.clear(address, bytes, self.stream).map(|()| address))
            .transpose()
    }

    /// One launch. Each task's readings are its tensor's, and then its update's if the tasks have snapshots.
    pub fn moments(&mut self, tensors: &[&Tensor], tasks: &mut [Task], of_updates: bool) -> Result<Vec<Reading>> {
        let (entry, copies) = if of_updates { (Entry::Updates, 2) } else { (Entry::Tensors, 1) };
        let blocks = Task::share_blocks(tasks, self.processors);
        let table_bytes = if tasks.len() == 1 { 0 } else { size_of_val(tasks) };
        let table = self.reserve(table_bytes + copies * blocks * size_of::<Sums>())?.ok_or("it has too many blocks")?;
        let (mut address, mut readings, mut pending) = (table + table_bytes as u64, Vec::new(), Vec::new());
        for (task, tensor) in tasks.iter_mut().zip(tensors) {
            task.results = address;
            for _ in 0..copies {
                let reading = Reading::pending(tensor.layout(self.name));
                readings.push(reading.clone());
                let content = Content::Sums { reading, blocks: task.blocks, elements: task.view.elements };
                pending.push(Pending { address, content });
                address += u64::from(task.blocks) * size_of::<Sums>() as u64;
            }
        }
        if table_bytes > 0 {
            let piece = self.slabs.holding(self.current, bytemuck::cast_slice(tasks))?;
            let words = piece.words;
            self.queue.tables.push(piece);
            self.current.upload(words, table, self.stream)?;
        }
        self.launch(entry, blocks, Tasks { only: tasks[0], table, count: tasks.len() as u64 })?;
        self.queue.pending.append(&mut pending);
        Ok(readings)
    }

    fn expect_words(&mut self, address: u64, count: u32) -> Samples {
        let samples = Samples::pending();
        self.queue.pending.push(Pending { address, content: Content::Words { samples: samples.clone(), count } });
        samples
    }

    pub fn samples(&mut self, tensor: &Tensor) -> Result<Option<Samples>> {
        let Some((mut job, blocks)) = plan::Samples::of(tensor) else { return Ok(None) };
        let Some(address) = self.reserve_zeros(job.count as usize * size_of::<u64>())? else { return Ok(None) };
        job.results = address;
        self.launch(Entry::Samples, blocks, job)?;
        Ok(Some(self.expect_words(address, job.count)))
    }

    pub fn units(&mut self, tensor: &Tensor, axis: usize) -> Result<Option<Samples>> {
        let Some((mut job, blocks)) = plan::Units::of(tensor, axis) else { return Ok(None) };
        let words = job.count.div_ceil(8);
        let Some(address) = self.reserve_zeros(words as usize * size_of::<u64>())? else { return Ok(None) };
        job.results = address;
        self.launch(Entry::Units, blocks, job)?;
        Ok(Some(self.expect_words(address, words)))
    }

    pub fn classes(&mut self, targets: &Tensor, classes: usize, ignored: Option<i64>) -> Result<Option<[Reading; 3]>> {
        let Some((mut job, blocks)) = plan::Classes::of(targets, classes, ignored) else { return Ok(None) };
        let vectors = job.count.div_ceil(4);
        let Some(address) = self.reserve_zeros(vectors as usize * size_of::<[u32; 4]>())? else { return Ok(None) };
        job.results = address;
        self.launch(Entry::Classes, blocks, job)?;
        let readings = std::array::from_fn(|_| Reading::pending(Layout::default()));
        self.queue.pending.push(Pending { address, content: Content::Tally { readings: readings.clone(), vectors } });
        Ok(Some(readings))
    }

    /// The default stream's results wait for the step's end. Any other stream may be destroyed by then.
    pub fn send_if_due(&mut self) -> Result<()> {
        let is_due = self.stream != 0 || self.queue.since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_WAIT;
        if is_due { self.send() } else { Ok(()) }
    }

    /// One launch merges all results that wait, and writes them to the host.
    pub fn send(&mut self) -> Result<()> {
        let contents = std::mem::take(&mut self.queue.pending);
        (self.queue.used, self.queue.since) = (0, None);
        if contents.is_empty() {
            return Ok(());
        }
        let destination = self.slabs.take(self.current, contents.iter().map(Pending::words).sum())?;
        destination.write(std::iter::repeat(MARK));
        let mut next = destination.address;
        let parcel = |pending: &Pending| {
            let to = next;
            next += (pending.words() * size_of::<u64>()) as u64;
            pending.parcel(to)
        };
        let parcels: Vec<Parcel> = contents.iter().map(parcel).collect();
        let table = self.slabs.holding(self.current, bytemuck::cast_slice(&parcels))?;
        self.launch(Entry::Gather, parcels.len(), table.address)?;
        self.queue.tables.push(table);
        results::expect(Shipment { contents, destination, _tables: std::mem::take(&mut self.queue.tables) });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_of_the_ptx_takes_a_parameter_of_the_size_that_is_passed() {
        let (tasks, ptx) = (size_of::<Tasks>(), PTX.to_str().unwrap());
        let sizes = [tasks, tasks, size_of::<plan::Samples>(), size_of::<plan::Units>(), size_of::<plan::Classes>()];
        for (name, size) in ENTRY_NAMES.iter().zip(sizes) {
            assert!(
                ptx.contains(&format!(".param .align 8 .b8 {}_param_0[{size}]", name.to_str().unwrap())),
                "{name:?}"
            );
        }
    }
}
