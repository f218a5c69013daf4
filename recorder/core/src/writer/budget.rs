//! How a rank's files share `max_size`, so that together they never exceed it.
//!
//! The disk holds a trace up to three times: as the journal, as the final file in the making, and as a compacted
//! journal that is to replace the first. Neither copy is much larger than the journal, so that gets a third of what
//! the private file leaves.

use super::journal::FRAME_OVERHEAD;

/// Up to this size, the final file waits in memory until the end, and the journal gets half.
const SMALL: u64 = 16 << 20;
/// By how much the final file may exceed the journal: it has a seal, and other row groups.
const LARGEST_EXCESS: f64 = 1.03;
/// The frame of the row that ends a run.
const END_BYTES: u64 = 2 * FRAME_OVERHEAD;

/// How much of their room the files have used, from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Fill {
    pub trace: f64,
    pub private: f64,
    /// The bytes that are left of each.
    pub trace_left: u64,
    pub private_left: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Budget {
    max_size: u64,
}

impl Budget {
    pub fn new(max_size: u64) -> Self {
        Self { max_size }
    }

    pub fn is_small(self) -> bool {
        self.max_size <= SMALL
    }

    fn copies(self) -> f64 {
        LARGEST_EXCESS * if self.is_small() { 2.0 } else { 3.0 }
    }

    /// Taken on the disk from the start, so that a full one still has room to say how the run ended.
    pub fn reserve(self) -> u64 {
        (self.max_size / 32).min(1 << 14)
    }

    /// The frames' overhead at which the journal is compacted.
    pub fn most_waste(self) -> u64 {
        (self.journal_limit(0) / 32).max(2 * FRAME_OVERHEAD)
    }

    /// How large the journal may be before the row that ends it.
    pub fn journal_limit(self, private_size: u64) -> u64 {
        let room = self.max_size.saturating_sub(self.reserve() + private_size);
        ((room as f64 / self.copies()) as u64).saturating_sub(END_BYTES)
    }

    pub fn private_limit(self, journal_size: u64) -> u64 {
        let taken = ((journal_size + END_BYTES) as f64 * self.copies()).ceil() as u64 + self.reserve();
        self.max_size.saturating_sub(taken).min(self.max_size / 4)
    }

    /// A trace is full while there is still room for the frames' overhead, its last steps and its scalars' extremes.
    pub fn fill(self, compacted_size: u64, private_size: u64) -> Fill {
        let limit = self.journal_limit(private_size);
        let rooms = [limit.saturating_sub(self.most_waste() + limit / 16).max(1), self.private_limit(0).max(1)];
        Fill {
            trace: compacted_size as f64 / rooms[0] as f64,
            private: private_size as f64 / rooms[1] as f64,
            trace_left: rooms[0].saturating_sub(compacted_size),
            private_left: rooms[1].saturating_sub(private_size),
        }
    }
}
