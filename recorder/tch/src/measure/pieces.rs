//! Works through a tensor piece by piece, so that temporary copies stay small.

use tch::{TchError, Tensor};

type Result<T> = std::result::Result<T, TchError>;

/// The most elements that a piece may have. Smaller pieces take more launches.
#[derive(Clone, Copy)]
pub(crate) struct PieceSize(pub i64);

impl Default for PieceSize {
    fn default() -> Self {
        Self(1 << 22)
    }
}

impl PieceSize {
    const SMALLEST: i64 = 1 << 10;

    /// Calls `work` with the size, which shrinks for good once memory runs out.
    pub fn fit<T>(&mut self, work: impl Fn(i64) -> Result<T>) -> Result<T> {
        loop {
            match work(self.0) {
                Err(error) if self.0 > Self::SMALLEST && is_out_of_memory(&error) => self.0 /= 4,
                result => return result,
            }
        }
    }
}

fn is_out_of_memory(error: &TchError) -> bool {
    let message = error.to_string();
    ["out of memory", "allocate memory", "not enough memory"].iter().any(|words| message.contains(words))
}

/// Cuts the numbers from `start` to `stop` into ranges of at most `most`.
pub(crate) fn ranges(start: i64, stop: i64, most: i64) -> impl Iterator<Item = (i64, i64)> {
    (start..stop).step_by(most as usize).map(move |at| (at, stop.min(at + most)))
}

/// A range of the flattened tensor, without a copy of the whole.
pub(crate) fn stretch(tensor: &Tensor, (start, stop): (i64, i64)) -> Result<Tensor> {
    let count = tensor.numel() as i64;
    if stop - start == count || tensor.dim() == 1 || tensor.is_contiguous() {
        return tensor.f_reshape([-1])?.f_narrow(0, start, stop - start);
    }
    let row = count / tensor.size()[0];
    let (first, last) = (start / row, (stop + row - 1) / row);
    if row <= stop - start {
        return tensor.f_narrow(0, first, last - first)?.f_reshape([-1])?.f_narrow(
            0,
            start - first * row,
            stop - start,
        );
    }
    let part = |at| stretch(&tensor.f_get(at)?, ((start - at * row).max(0), (stop - at * row).min(row)));
    Tensor::f_cat(&(first..last).map(part).collect::<Result<Vec<_>>>()?, 0)
}
