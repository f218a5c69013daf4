//! Keeps the freeing of a deep autograd graph from overflowing the stack.
//!
//! PyTorch frees a graph in a loop, but a node that has a Python object is freed by that object's
//! destructor, from within the destructor of the node after it. To hook a node is to give it such an
//! object for life, so a hooked recurrence of some ten thousand steps would end in SIGSEGV. Python's own
//! containers, and from 3.14 on all objects, put a destructor off when too many are under way. This does
//! the same for nodes. It is never undone, since a graph may outlive the recording.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::sync::OnceLock;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Each takes less than a kilobyte of stack.
const MOST_NESTED: usize = 16;

/// The one destructor that PyTorch gives all its types of nodes.
static DESTRUCTOR: OnceLock<ffi::destructor> = OnceLock::new();

thread_local! {
    static NESTED: Cell<usize> = const { Cell::new(0) };
    static PUT_OFF: RefCell<Vec<*mut ffi::PyObject>> = const { RefCell::new(Vec::new()) };
}

/// How every type object begins.
#[repr(C)]
struct TypeHead {
    _object: ffi::PyVarObject,
    _name_and_sizes: [usize; 3],
    destructor: *mut c_void,
}

unsafe extern "C" fn free(node: *mut ffi::PyObject) {
    let (Some(destructor), nested) = (DESTRUCTOR.get(), NESTED.get()) else { return };
    if nested >= MOST_NESTED {
        // SAFETY: nodes are tracked objects, and the collector must not meet one without references.
        unsafe { ffi::PyObject_GC_UnTrack(node.cast()) };
        PUT_OFF.with_borrow_mut(|nodes| nodes.push(node));
        return;
    }
    NESTED.set(nested + 1);
    let mut next = Some(node);
    while let Some(node) = next {
        // SAFETY: Python has handed each of these over to be destroyed, on this thread, which holds the GIL.
        unsafe { destructor(node) };
        next = if nested == 0 { PUT_OFF.with_borrow_mut(Vec::pop) } else { None };
    }
    NESTED.set(nested);
}

fn destructor_of(kind: &Bound<'_, PyType>) -> *mut c_void {
    // SAFETY: since Python 3.10 this takes any type.
    unsafe { ffi::PyType_GetSlot(kind.as_type_ptr(), ffi::Py_tp_dealloc) }
}

/// Does nothing to a type that is not a node's, or that has been seen to.
pub fn limit_nesting(kind: &Bound<'_, PyType>) {
    let own = destructor_of(kind);
    if DESTRUCTOR.get().is_some_and(|&destructor| destructor as *mut c_void == own) {
        let head = kind.as_type_ptr().cast::<TypeHead>();
        // SAFETY: the stable ABI hides a type's fields, so this one is written only if it holds what it
        // should. A type object is far longer than its head, and the GIL is held.
        unsafe {
            if (*head).destructor == own {
                (*head).destructor = free as ffi::destructor as *mut c_void;
            }
        }
    }
}

/// Sees to all the types of nodes that there are, given one of them.
#[pyfunction]
pub fn free_graphs_in_a_loop(node_type: &Bound<'_, PyType>) -> PyResult<()> {
    // SAFETY: the slot holds a destructor, and every type has one.
    DESTRUCTOR.get_or_init(|| unsafe { std::mem::transmute::<*mut c_void, ffi::destructor>(destructor_of(node_type)) });
    for kind in node_type.py().get_type::<PyAny>().call_method0("__subclasses__")?.try_iter()? {
        limit_nesting(kind?.cast()?);
    }
    Ok(())
}
