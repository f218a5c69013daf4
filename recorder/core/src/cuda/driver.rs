//! The few functions of NVIDIA's driver that the kernel needs, found at run time.
//!
//! Each has the name that `cuda.h` gives it without per-thread default streams, so stream 0 is the legacy
//! default stream, as in libtorch. None of them waits for the program's work.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use bytemuck::Pod;
use libloading::Library;

use super::plan::THREADS;

/// A context, module, function or stream. The driver's handles are pointers, which any thread may use.
pub(super) type Handle = usize;
pub(super) type Result<T> = std::result::Result<T, String>;

const ERROR_NOT_READY: c_int = 600;
const ERROR_STREAM_CAPTURE_IMPLICIT: c_int = 906;
const ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
const STREAM_PER_THREAD: Handle = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's names")]
        pub(super) struct Driver {
            $($name: unsafe extern "system" fn($($argument),*) -> c_int,)*
            _library: Library,
        }

        impl Driver {
            fn find_functions(library: Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the types are those in `cuda.h`, and the library lives as long as the pointers.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)* _library: library })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(c_int, *mut *const c_char);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuModuleLoadData(*mut Handle, *const c_void);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuPointerGetAttribute(*mut c_void, c_int, u64);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamGetCtx(Handle, *mut Handle);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamQuery(Handle);
    cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
    );
}

/// Calls a function, and names it in its error.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        // SAFETY: each pointer is to a live value of the type that `cuda.h` asks for.
        $driver.checked(stringify!($name), unsafe { ($driver.$name)($($argument),*) })
    };
}

impl Driver {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: it is the driver that the framework has loaded already.
        let library = unsafe { Library::new(path) };
        let driver = library.and_then(Self::find_functions).map_err(|error| error.to_string())?;
        call!(driver, cuInit(0)).map(|()| driver)
    }

    fn checked(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: on success, the name is a static string.
        let name = unsafe { ((self.cuGetErrorName)(status, &mut name) == 0).then(|| CStr::from_ptr(name)) };
        Err(format!("{function} gave {}", name.map_or_else(|| format!("error {status}").into(), CStr::to_string_lossy)))
    }
}

/// A device's primary context, which is the one that libtorch uses. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context {
    driver: &'static Driver,
    device: c_int,
    handle: Handle,
}

impl Context {
    pub fn of_device(driver: &'static Driver, ordinal: usize) -> Result<Self> {
        let (mut device, mut handle) = (0, 0);
        call!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(driver, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        Ok(Self { driver, device, handle })
    }

    /// Makes it this thread's context for a while. `None` if no work may go to the stream now: a graph would
    /// capture it, the program uses a context of its own, or the handle means another stream on each thread.
    pub fn enter(self, stream: Handle) -> Result<Option<Current>> {
        if stream == STREAM_PER_THREAD {
            return Ok(None);
        }
        let (driver, mut before, mut device) = (self.driver, 0, -1);
        call!(driver, cuCtxGetCurrent(&mut before))?;
        let is_pushed = before != self.handle;
        if is_pushed {
            if before != 0 && call!(driver, cuCtxGetDevice(&mut device)).map(|()| device == self.device)? {
                return Ok(None);
            }
            call!(driver, cuCtxPushCurrent_v2(self.handle))?;
        }
        let (current, mut capture, mut owner) = (Current { context: self, is_pushed }, 0, self.handle);
        // SAFETY: the stream is the default one, or the one that the framework is using.
        match unsafe { (driver.cuStreamIsCapturing)(stream, &mut capture) } {
            ERROR_STREAM_CAPTURE_IMPLICIT => return Ok(None),
            status => driver.checked("cuStreamIsCapturing", status)?,
        }
        if capture == 0 && stream != 0 {
            call!(driver, cuStreamGetCtx(stream, &mut owner))?;
        }
        Ok((capture == 0 && owner == self.handle).then_some(current))
    }
}

/// A context while it is this thread's.
pub(super) struct Current {
    context: Context,
    is_pushed: bool,
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.is_pushed {
            call!(self.context.driver, cuCtxPopCurrent_v2(&mut 0)).ok();
        }
    }
}

impl Current {
    /// For calls that would otherwise spoil a graph that is being captured on another stream.
    fn beside_captures<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let (driver, mut mode) = (self.context.driver, STREAM_CAPTURE_MODE_RELAXED);
        call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let result = work(driver);
        call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)).and(result)
    }

    pub fn processors(&self) -> Result<usize> {
        let (Context { driver, device, .. }, mut count) = (self.context, 0);
        call!(driver, cuDeviceGetAttribute(&mut count, ATTRIBUTE_MULTIPROCESSOR_COUNT, device))?;
        Ok(count.max(1) as usize)
    }

    /// The ordinal of the device that an address belongs to.
    pub fn device_of(&self, address: u64) -> Result<usize> {
        let mut ordinal: c_int = -1;
        let found = (&raw mut ordinal).cast();
        self.beside_captures(|driver| {
            call!(driver, cuPointerGetAttribute(found, POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
        })?;
        Ok(ordinal as usize)
    }

    /// Has the driver compile PTX for this device, and finds its entries.
    pub fn load<const N: usize>(&self, ptx: &CStr, names: [&CStr; N]) -> Result<[Handle; N]> {
        self.beside_captures(|driver| {
            let (mut module, mut functions) = (0, [0; N]);
            call!(driver, cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            for (function, name) in functions.iter_mut().zip(names) {
                call!(driver, cuModuleGetFunction(function, module, name.as_ptr()))?;
            }
            Ok(functions)
        })
    }

    /// Device memory. It is never freed, since that would wait for the device.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        self.beside_captures(|driver| call!(driver, cuMemAlloc_v2(&mut address, bytes))).map(|()| address)
    }

    /// Host memory that kernels can reach, and its address for them. It is never freed either.
    pub fn allocate_mapped(&self, words: usize) -> Result<(&'static [AtomicU64], u64)> {
        let (mut start, mut address) = (null_mut(), 0);
        self.beside_captures(|driver| {
            call!(driver, cuMemHostAlloc(&mut start, words * size_of::<u64>(), MEMHOSTALLOC_DEVICEMAP))?;
            call!(driver, cuMemHostGetDevicePointer_v2(&mut address, start, 0))
        })?;
        // SAFETY: the memory is aligned, is ours for good, and is initialised before the slice exists.
        unsafe {
            start.cast::<u64>().write_bytes(0, words);
            Ok((std::slice::from_raw_parts(start.cast(), words), address))
        }
    }

    /// `words` must be mapped memory, so that the host does not wait.
    pub fn upload(&self, words: &'static [AtomicU64], to: u64, stream: Handle) -> Result<()> {
        call!(self.context.driver, cuMemcpyHtoDAsync_v2(to, words.as_ptr().cast(), size_of_val(words), stream))
    }

    pub fn clear(&self, address: u64, bytes: usize, stream: Handle) -> Result<()> {
        call!(self.context.driver, cuMemsetD8Async(address, 0, bytes, stream))
    }

    /// Each entry has one parameter, which the driver copies before it returns.
    pub fn launch(&self, function: Handle, blocks: usize, mut parameter: impl Pod, stream: Handle) -> Result<()> {
        let (blocks, threads, mut parameters) = (blocks as c_uint, THREADS as c_uint, [(&raw mut parameter).cast()]);
        let (driver, parameters) = (self.context.driver, parameters.as_mut_ptr());
        call!(driver, cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, null_mut()))
    }

    /// Lends `work` a stream that waits for no other.
    pub fn with_own_stream<T>(&self, work: impl FnOnce(Handle) -> Result<T>) -> Result<T> {
        let mut stream = 0;
        self.beside_captures(|driver| call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)))?;
        let result = work(stream);
        let destroyed = self.beside_captures(|driver| call!(driver, cuStreamDestroy_v2(stream)));
        result.and_then(|result| destroyed.map(|()| result))
    }

    /// Whether a stream has done all its work. Asking also starts work that the driver has held back.
    pub fn is_idle(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the stream is the default one, or the recorder's own.
        self.beside_captures(|driver| match unsafe { (driver.cuStreamQuery)(stream) } {
            ERROR_NOT_READY => Ok(false),
            status => driver.checked("cuStreamQuery", status).map(|()| true),
        })
    }
}
