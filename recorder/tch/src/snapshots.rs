//! The copies of the weights that updates are measured against. [`room`] says when they fit.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use tch::{Device, Tensor};
use traintape_core::{Recorder, room, say};
use traintape_schemas::Text;
use traintape_schemas::detail::Unseen;

use crate::libtorch::{self, Form};
use crate::measure::Snapshot;
use crate::taps::gradient;
use crate::variables::Variable;

/// Asking for the free memory takes no more than one part in so many of the run's time.
const REVIEW_PACE: u32 = 200;

pub(crate) struct Snapshots {
    /// Each with the number of its store.
    copies: HashMap<Text, (usize, Snapshot)>,
    /// The devices on which they are only borrowed.
    tight: HashSet<Device>,
    /// The weights for which an optimizer has its state.
    with_state: HashSet<Text>,
    next_review: Instant,
    has_gone_without: bool,
    pub free_bytes: fn(Device) -> Option<u64>,
}

impl Default for Snapshots {
    fn default() -> Self {
        Self {
            copies: HashMap::new(),
            tight: HashSet::new(),
            with_state: HashSet::new(),
            next_review: Instant::now(),
            has_gone_without: false,
            free_bytes: libtorch::free_bytes,
        }
    }
}

fn size(tensor: &Tensor) -> u64 {
    tensor.f_kind().map_or(0, |kind| (tensor.numel() * kind.elt_size_in_bytes()) as u64)
}

fn by_device<'a>(variables: impl Iterator<Item = &'a Variable>) -> HashMap<Device, Vec<&'a Variable>> {
    let mut groups: HashMap<_, Vec<_>> = HashMap::new();
    for variable in variables.filter(|own| own.tensor.requires_grad() && libtorch::form(&own.tensor) == Form::Strided) {
        groups.entry(variable.tensor.device()).or_default().push(variable);
    }
    groups
}

impl Snapshots {
    pub fn by_name(&mut self) -> HashMap<&Text, &mut Snapshot> {
        self.copies.iter_mut().map(|(name, (_, snapshot))| (name, snapshot)).collect()
    }

    fn has_room(&self, device: Device, needed: u64) -> bool {
        (self.free_bytes)(device).is_none_or(|free| free >= needed)
    }

    fn size_on(&self, device: Device) -> u64 {
        let copies = self.copies.values().map(|(_, snapshot)| snapshot.tensor());
        copies.filter(|copy| copy.device() == device).map(size).sum()
    }

    /// False if the allocator refuses.
    fn take(&mut self, variables: &[&Variable], together: bool) -> bool {
        let weights: Vec<_> = variables.iter().map(|own| &own.tensor).collect();
        let taken = if together { Snapshot::of_all(&weights) } else { weights.into_iter().map(Snapshot::of).collect() };
        let Ok(taken) = taken else { return false };
        self.copies.extend(variables.iter().zip(taken).map(|(own, copy)| (own.name.clone(), (own.store, copy))));
        true
    }

    /// Gives each trainable weight a fitting snapshot, on the devices that have memory to spare.
    pub fn keep(&mut self, variables: &[Variable]) {
        for Variable { name, tensor, .. } in variables {
            if self.copies.get(name).is_some_and(|(_, snapshot)| !snapshot.fits(tensor)) {
                self.copies.remove(name);
            }
        }
        let lacking = variables.iter().filter(|own| own.holding.is_some() && !self.copies.contains_key(&own.name));
        for (device, lacking) in by_device(lacking) {
            if !self.tight.contains(&device) {
                let total = self.size_on(device) + lacking.iter().map(|own| size(&own.tensor)).sum::<u64>();
                if !(self.has_room(device, room::needed_to_keep(total)) && self.take(&lacking, false)) {
                    self.tight.insert(device);
                    self.give_back();
                }
            }
        }
    }

    /// Stops keeping them on the devices that have filled up.
    pub fn review(&mut self) {
        let start = Instant::now();
        if start < self.next_review {
            return;
        }
        let devices: HashSet<_> = self.copies.values().map(|(_, snapshot)| snapshot.tensor().device()).collect();
        for device in devices {
            if !self.has_room(device, room::needed_to_keep(self.size_on(device))) {
                self.tight.insert(device);
            }
        }
        self.give_back();
        self.next_review = start + start.elapsed() * REVIEW_PACE;
    }

    /// Before an optimizer's step: snapshots of its own weights on the tight devices, if they leave it room.
    pub fn borrow(&mut self, core: &Recorder, variables: &[Variable], is_measured: bool) {
        if self.tight.is_empty() {
            return;
        }
        let is_held = |own: &&Variable| own.holding.as_ref().is_some_and(|holding| holding.optimizer.is_some());
        for (device, held) in by_device(variables.iter().filter(is_held)) {
            let total = held.iter().map(|own| size(&own.tensor)).sum();
            let stepped = held.iter().filter(|own| gradient(&own.tensor).is_some());
            let new = stepped.filter(|own| self.with_state.insert(own.name.clone()));
            let needed = room::needed_to_borrow(total, new.map(|own| size(&own.tensor)).sum());
            if is_measured && self.tight.contains(&device) && !(self.has_room(device, needed) && self.take(&held, true))
            {
                self.go_without(core);
            }
        }
    }

    fn go_without(&mut self, core: &Recorder) {
        if !std::mem::replace(&mut self.has_gone_without, true) {
            let reason = "at some steps there was no memory to spare for a copy of the weights";
            core.unseen(&Unseen { signal: "updates".into(), reason: reason.into() });
            say(format_args!("traintape: steps with no memory to spare for a copy of the weights lack their updates"));
        }
    }

    /// Frees those on the tight devices.
    pub fn give_back(&mut self) {
        if !self.tight.is_empty() {
            self.copies.retain(|_, (_, snapshot)| !self.tight.contains(&snapshot.tensor().device()));
        }
    }

    /// A new optimizer has no state yet.
    pub fn expect_state(&mut self) {
        self.with_state.clear();
    }

    /// Frees those of the stores that are gone.
    pub fn retain_stores(&mut self, is_alive: impl Fn(usize) -> bool) {
        self.copies.retain(|_, (store, _)| is_alive(*store));
    }
}
