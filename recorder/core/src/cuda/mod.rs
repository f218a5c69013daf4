//! Statistics of tensors on CUDA devices, by the recorder's own kernel.
//!
//! The driver is loaded at run time and compiles the kernel from PTX, so nothing links CUDA. Work goes to the
//! tensor's own device and stream, and readings are filled once their numbers have reached the host. The state
//! belongs to the process, as the driver's does.
//!
//! Where a function returns `None`, the front end uses torch ops. That is so for a dtype that has not been
//! [introduced](introduce), during the capture of a graph, and for good after anything has gone wrong.

mod driver;
mod gpu;
mod mapped;
mod plan;
mod results;
mod tensor;
mod trial;

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use driver::{Context, Driver, Result};
use gpu::{Gpu, Launcher, MOST_TASKS};
use plan::Task;
pub use tensor::{DType, Storage, Stream, Tensor};

use crate::{Moments, Reading, Samples, lock};

/// The name under which the system finds NVIDIA's driver.
pub const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

const MOST_DEVICES: usize = 64;
/// A run that hangs has no next step at which to read what has arrived.
const RECEIVE_INTERVAL: Duration = Duration::from_millis(500);
/// A device that hangs must not hold up the exit.
const LONGEST_DRAIN: Duration = Duration::from_secs(3);

struct Device {
    gpu: Mutex<Option<Gpu>>,
    /// A bit for each dtype that has been introduced.
    dtypes: AtomicU32,
}

static DEVICES: [Device; MOST_DEVICES] =
    [const { Device { gpu: Mutex::new(None), dtypes: AtomicU32::new(0) } }; MOST_DEVICES];
/// With the id of the process that loaded it. A forked child has neither its contexts nor its mapped memory.
static LOADED: OnceLock<(Result<Driver>, u32)> = OnceLock::new();
static FAILURE: OnceLock<String> = OnceLock::new();
/// The kernel's readings and torch ops' readings of the same tensors, until both have arrived.
static COMPARISONS: Mutex<Vec<(Reading, Reading)>> = Mutex::new(Vec::new());

fn or_give_up<T>(result: Result<Option<T>>) -> Option<T> {
    result.unwrap_or_else(|reason| {
        FAILURE.get_or_init(|| reason);
        None
    })
}

fn load(path: &Path) -> Result<Driver> {
    let driver = Driver::load(path)?;
    let receive_for_ever = || {
        loop {
            std::thread::sleep(RECEIVE_INTERVAL);
            results::receive();
        }
    };
    let thread = std::thread::Builder::new().name("traintape-cuda".into()).spawn(receive_for_ever);
    thread.map(|_| driver).map_err(|error| error.to_string())
}

/// Whether this process has tried to load the driver.
pub fn is_loaded() -> bool {
    LOADED.get().is_some_and(|&(_, process)| process == std::process::id())
}

/// Whether the kernel is in use for this tensor's device and dtype.
fn is_introduced(tensor: &Tensor) -> bool {
    let has_dtype = |device: &Device| device.dtypes.load(Relaxed) >> tensor.dtype as u32 & 1 == 1;
    FAILURE.get().is_none() && DEVICES.get(tensor.stream.device).is_some_and(has_dtype)
}

/// Whether the kernel waits to be [introduced](introduce) to tensors like this one.
fn is_new(tensor: &Tensor) -> bool {
    FAILURE.get().is_none() && !is_introduced(tensor) && tensor.numel() > 0 && tensor.stream.device < MOST_DEVICES
}

/// Starts to use the kernel for a tensor's device and dtype. `expected` is what torch ops find in that tensor,
/// and the kernel is given up if it turns out to find something else.
///
/// On a device's first use, this waits for the kernel to be compiled and to check itself.
pub fn introduce(driver: &Path, tensor: &Tensor, expected: Reading) {
    let Stream { device: ordinal, handle } = tensor.stream;
    let attempt = || {
        let driver = LOADED.get_or_init(|| (load(driver), std::process::id())).0.as_ref()?;
        let (device, context) = (&DEVICES[ordinal], Context::of_device(driver, ordinal)?);
        let mut gpu = lock(&device.gpu);
        let (Some(task), Some(current)) = (Task::of_tensor(tensor), context.enter(handle)?) else { return Ok(None) };
        if current.device_of(tensor.address)? != ordinal {
            return Err(format!("the driver does not know a tensor's memory as that of device {ordinal}"));
        }
        let gpu = match &mut *gpu {
            Some(gpu) => gpu,
            unused => {
                let mut new = Gpu::new(context, &current, ordinal)?;
                trial::run(&mut new, &current).inspect_err(|_| results::abandon())?;
                unused.insert(new)
            }
        };
        let mut launcher = gpu.on(&current, handle)?;
        let found = launcher.moments(&[tensor], &mut [task], false)?.remove(0);
        launcher.send()?;
        lock(&COMPARISONS).push((found, expected));
        device.dtypes.fetch_or(1 << tensor.dtype as u32, Relaxed);
        Ok(Some(()))
    };
    if is_new(tensor) {
        or_give_up(attempt());
    }
}

fn on_stream<T>(stream: Stream, work: impl FnOnce(&mut Launcher) -> Result<Option<T>>) -> Option<T> {
    let mut gpu = lock(&DEVICES.get(stream.device)?.gpu);
    let gpu = gpu.as_mut()?;
    let current = or_give_up(gpu.context.enter(stream.handle))?;
    or_give_up(gpu.on(&current, stream.handle).and_then(|mut launcher| {
        let result = work(&mut launcher)?;
        launcher.send_if_due().map(|()| result)
    }))
}

fn with_tensor<T>(tensor: &Tensor, work: impl FnOnce(&mut Launcher) -> Result<Option<T>>) -> Option<T> {
    is_introduced(tensor).then(|| on_stream(tensor.stream, work))?
}

/// As a rank's part of a sharded parameter may be. It needs no launch.
fn of_empty(tensor: &Tensor) -> Option<Reading> {
    let reading = (tensor.numel() == 0).then(|| tensor.layout(format!("cuda:{}", tensor.stream.device)));
    reading.map(Reading::pending).inspect(|reading| reading.cell().settle(Some(Moments::default())))
}

/// A tensor's statistics.
pub fn measure(tensor: &Tensor) -> Option<Reading> {
    let Some(task) = Task::of_tensor(tensor) else { return of_empty(tensor) };
    with_tensor(tensor, |launcher| Ok(launcher.moments(&[tensor], &mut [task], false)?.pop()))
}

/// One launch for each device, with `N` readings for each task.
fn measure_tasks<const N: usize>(planned: Vec<Option<(&Tensor, Option<Task>)>>) -> Vec<Option<[Reading; N]>> {
    let empty = |own: &Option<(&Tensor, _)>| of_empty(own.as_ref()?.0).map(|own| std::array::from_fn(|_| own.clone()));
    let mut found: Vec<_> = planned.iter().map(empty).collect();
    let served = planned.into_iter().enumerate().filter_map(|(at, own)| Some((at, own?.0, own?.1?)));
    let mut served: Vec<_> = served.filter(|(_, tensor, _)| is_introduced(tensor)).collect();
    served.sort_by_key(|(_, tensor, _)| tensor.stream.device);
    for group in served.chunk_by(|left, right| left.1.stream == right.1.stream).flat_map(|own| own.chunks(MOST_TASKS)) {
        let (tensors, mut tasks): (Vec<_>, Vec<_>) = group.iter().map(|&(_, tensor, task)| (tensor, task)).unzip();
        let readings = with_tensor(tensors[0], |launcher| launcher.moments(&tensors, &mut tasks, N == 2).map(Some));
        for (&(at, ..), own) in group.iter().zip(readings.unwrap_or_default().as_chunks().0) {
            found[at] = Some(own.clone());
        }
    }
    found
}

/// Like [`measure`] for each, in one launch for each device.
pub fn measure_all(tensors: &[Option<Tensor>]) -> Vec<Option<Reading>> {
    let planned = tensors.iter().map(|tensor| tensor.as_ref().map(|tensor| (tensor, Task::of_tensor(tensor))));
    measure_tasks(planned.collect()).into_iter().map(|found| found.map(|[reading]| reading)).collect()
}

/// Each weight and its change since its snapshot, which becomes a copy of it, in one launch for each device.
/// The two must be dense and laid out alike.
pub fn measure_updates(weights: &[Option<(Tensor, Tensor)>]) -> Vec<Option<(Reading, Reading)>> {
    let planned = weights.iter().map(|own| own.as_ref().map(|(weight, copy)| (weight, Task::of_update(weight, copy))));
    measure_tasks::<2>(planned.collect()).into_iter().map(|found| found.map(Into::into)).collect()
}

/// The [fingerprints](crate::fingerprint::of_samples) of a tensor's samples.
pub fn samples(tensor: &Tensor) -> Option<Samples> {
    with_tensor(tensor, |launcher| launcher.samples(tensor))
}

/// The [units that are on](crate::kernel::units_on).
pub fn units(tensor: &Tensor, axis: usize) -> Option<Samples> {
    with_tensor(tensor, |launcher| launcher.units(tensor, axis))
}

/// The [tally](crate::kernel::tally_classes) of targets. One that is out of range counts for the nearest class.
pub fn classes(targets: &Tensor, classes: usize, ignored: Option<i64>) -> Option<[Reading; 3]> {
    with_tensor(targets, |launcher| launcher.classes(targets, classes, ignored))
}

fn devices_in_use() -> impl Iterator<Item = (usize, &'static Device)> {
    DEVICES.iter().enumerate().filter(|(_, device)| device.dtypes.load(Relaxed) != 0)
}

/// Reads what has arrived, and has each device send what waits. A step's end calls it.
pub fn send() {
    if !is_loaded() {
        return;
    }
    results::receive();
    for (ordinal, device) in devices_in_use() {
        if lock(&device.gpu).as_ref().is_some_and(Gpu::has_pending) {
            let sent = on_stream(Stream { device: ordinal, handle: 0 }, |launcher| launcher.send().map(Some));
            if sent.is_none() && FAILURE.get().is_some() {
                lock(&device.gpu).iter_mut().for_each(Gpu::abandon);
            }
        }
    }
}

/// Waits, for a bounded time, for everything. Only a flush and the end of a recording may do that.
pub fn drain() {
    send();
    let deadline = Instant::now() + LONGEST_DRAIN;
    let is_sound = |device: &Device| {
        let context = lock(&device.gpu).as_ref().map(|gpu| gpu.context);
        let ask = |context: Context| context.enter(0)?.map(|current| current.is_idle(0)).transpose();
        context.map(ask).transpose().is_ok()
    };
    while is_loaded() && !results::receive() && Instant::now() < deadline {
        if !devices_in_use().any(|(_, device)| is_sound(device)) {
            results::receive();
            return results::abandon();
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The warning for the user if the kernel has been given up. It is returned once.
pub fn take_warning() -> Option<String> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if LOADED.get().is_none() || IS_TAKEN.load(Relaxed) {
        return None;
    }
    lock(&COMPARISONS).retain(|(found, expected)| {
        let is_due = found.cell().is_settled() && expected.cell().is_settled();
        if is_due && found.moments().zip(expected.moments()).is_some_and(|(own, other)| !trial::agree(own, other)) {
            FAILURE.get_or_init(|| format!("it disagrees with torch ops on a {} tensor", found.layout().dtype));
        }
        !is_due
    });
    let reason = FAILURE.get().filter(|_| !IS_TAKEN.swap(true, Relaxed))?;
    Some(format!("the CUDA kernel cannot be used ({reason}), so slower torch ops measure the tensors"))
}
