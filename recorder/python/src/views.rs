//! Finds the views whose gradient can be taken at their base.
//!
//! A change in place reroutes a view's gradient past its node, so a view must be watched, which takes torch ops.
//! But most views, such as a linear layer's output, reshape a result that nobody else has. Then the base's
//! gradient is the view's, whatever happens to the view.

use pyo3::intern;
use pyo3::prelude::*;

/// The nodes of views that show each element of their base once.
const RESHAPES: [&str; 9] = [
    "ViewBackward0",
    "ReshapeAliasBackward0",
    "TBackward0",
    "TransposeBackward0",
    "PermuteBackward0",
    "SqueezeBackward0",
    "SqueezeBackward1",
    "SqueezeBackward2",
    "UnsqueezeBackward0",
];

type Holders = (usize, usize);

/// The references to a view's base, in Python and in C++. What they come to differs between versions of both.
fn holders(view: &Bound<'_, PyAny>, count_references: &Bound<'_, PyAny>) -> PyResult<Holders> {
    let base = view.getattr(intern!(view.py(), "_base"))?;
    let in_python = count_references.call1((&base,))?.extract()?;
    Ok((in_python, base.call_method0(intern!(view.py(), "_use_count"))?.extract()?))
}

#[pyclass(frozen)]
pub struct SoleViews {
    count_references: Py<PyAny>,
    /// Gives the number that autograd's next node on this thread will have.
    next_node_number: Py<PyAny>,
    /// Of a base that nothing but one view holds.
    holders: Holders,
}

#[pymethods]
impl SoleViews {
    /// `sole` is a view whose base nothing else holds. The bases of `others` have one further holder each.
    /// It raises if the two kinds cannot be told apart.
    #[new]
    fn new(next_node_number: Py<PyAny>, sole: Bound<'_, PyAny>, others: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let count = sole.py().import("sys")?.getattr("getrefcount")?;
        let own = holders(&sole, &count)?;
        for other in &others {
            if holders(other, &count)? == own {
                return Err(pyo3::exceptions::PyAttributeError::new_err("references to a tensor cannot be counted"));
            }
        }
        Ok(Self { count_references: count.unbind(), next_node_number, holders: own })
    }
}

impl SoleViews {
    /// The view's base, if the view is the only use that has been made of it or can be.
    pub fn base_of<'py>(&self, view: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = view.py();
        if holders(view, self.count_references.bind(py))? != self.holders {
            return Ok(None);
        }
        let base = view.getattr(intern!(py, "_base"))?;
        let (mut node, goal) = (view.getattr(intern!(py, "grad_fn"))?, base.getattr(intern!(py, "grad_fn"))?);
        // If the nodes since the base's are all on the way to the view, no other has used the base.
        let mut later: u64 = self.next_node_number.bind(py).call0()?.extract()?;
        while !node.is_none() {
            let number: u64 = node.call_method0(intern!(py, "_sequence_nr"))?.extract()?;
            if number.checked_add(1) != Some(later) {
                break;
            }
            if node.is(&goal) {
                return Ok(Some(base));
            }
            if !RESHAPES.contains(&&*node.get_type().name()?.to_cow()?) {
                break;
            }
            (node, later) = (node.getattr(intern!(py, "next_functions"))?.get_item(0)?.get_item(0)?, number);
        }
        Ok(None)
    }
}
