//! Gradients, weights, updates and buffers of the recorded `VarStore`s.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use tch::nn::{self, VarStore};
use tch::{TchError, Tensor};
use traintape_core::{Recorder, Step};
use traintape_schemas::Text;
use traintape_schemas::detail::Holding;

use crate::measure::{Meter, Snapshot};
use crate::taps::gradient;

struct Store {
    prefix: String,
    variables: Arc<Mutex<nn::Variables>>,
    optimizer: Option<Text>,
}

pub(crate) struct Variable {
    name: Text,
    tensor: Tensor,
    /// `None` for a buffer.
    pub holding: Option<Holding>,
}

#[derive(Default)]
pub(crate) struct Variables {
    stores: Vec<Store>,
    snapshots: HashMap<Text, Snapshot>,
    introduced: HashSet<Text>,
}

impl Variables {
    fn position(&self, store: &VarStore) -> Option<usize> {
        self.stores.iter().position(|known| Arc::ptr_eq(&known.variables, &store.variables_))
    }

    /// Returns the store's number. One that is known keeps its prefix.
    pub fn add(&mut self, store: &VarStore, prefix: Option<&str>) -> usize {
        self.position(store).unwrap_or_else(|| {
            let prefix = prefix.map_or_else(|| format!("store{}", self.stores.len()), str::to_owned);
            self.stores.push(Store { prefix, variables: store.variables_.clone(), optimizer: None });
            self.stores.len() - 1
        })
    }

    /// Names a store's optimizer after its class, numbered if another store's has that name.
    pub fn name_optimizer(&mut self, store: usize, class: &str) -> Text {
        self.stores[store].optimizer = None;
        let is_taken = self.stores.iter().any(|other| other.optimizer.as_deref() == Some(class));
        let name: Text = if is_taken { format!("{class}#{}", store + 1).into() } else { class.into() };
        self.stores[store].optimizer = Some(name.clone());
        name
    }

    /// The variables of one store and of those without an optimizer, or of all stores. Parameters
    /// come in the order in which they were made.
    pub fn select(&self, core: &Recorder, only: Option<usize>) -> Vec<Variable> {
        let wanted =
            |(number, store): &(usize, &Store)| only.is_none_or(|only| only == *number || store.optimizer.is_none());
        let mut selected = Vec::new();
        for (_, store) in self.stores.iter().enumerate().filter(wanted) {
            let variables = store.variables.lock().unwrap_or_else(PoisonError::into_inner);
            let trainable = variables.trainable_variables.iter().enumerate();
            let places: HashMap<_, _> =
                trainable.map(|(at, variable)| (variable.tensor.data_ptr(), (at, variable.group))).collect();
            let mut named: Vec<_> = variables
                .named_variables
                .iter()
                .map(|(name, tensor)| (places.get(&tensor.data_ptr()), name, tensor))
                .collect();
            named.sort_by_key(|&(place, name, _)| (place.is_none(), place, name));
            for (place, name, tensor) in named {
                let name: Text = if store.prefix.is_empty() {
                    name.as_str().into()
                } else {
                    format!("{}.{name}", store.prefix).into()
                };
                let holding = place.map(|&(_, group)| Holding {
                    requires_grad: tensor.requires_grad(),
                    optimizer: store.optimizer.as_deref().map(str::to_owned),
                    group: store.optimizer.is_some().then_some(group as u32),
                    shard: None,
                });
                if core.options().selects(&name) {
                    selected.push(Variable { name, tensor: tensor.shallow_clone(), holding });
                }
            }
        }
        selected
    }

    /// Handles on the recorded stores' variables.
    pub fn stores(&self) -> Vec<VarStore> {
        let handle = |known: &Store| {
            let mut store = VarStore::new(tch::Device::Cpu);
            store.variables_ = known.variables.clone();
            store
        };
        self.stores.iter().map(handle).collect()
    }

    pub fn without_gradient(&self, core: &Recorder) -> Vec<String> {
        let variables = self.select(core, None).into_iter();
        variables
            .filter(|variable| variable.tensor.requires_grad() && gradient(&variable.tensor).is_none())
            .map(|variable| variable.name.to_string())
            .collect()
    }

    /// Each optimizer's gradients together, which shows what is carried over, thrown away or clipped.
    pub fn gradient_norms(&self, core: &Recorder, meter: &mut Meter, moment: &str) -> Result<(), TchError> {
        for store in &self.stores {
            let Some(optimizer) = &store.optimizer else { continue };
            let variables = store.variables.lock().unwrap_or_else(PoisonError::into_inner);
            let gradients = variables.trainable_variables.iter().filter_map(|variable| gradient(&variable.tensor));
            core.gradient_norm(
                moment,
                optimizer,
                gradients.map(|found| meter.tensor(&found)).collect::<Result<_, _>>()?,
            );
        }
        Ok(())
    }

    /// Records new parameters as they are, and gives each trainable one a fitting snapshot.
    pub fn introduce(&mut self, core: &Recorder, meter: &mut Meter, variables: &[Variable]) -> Result<(), TchError> {
        for Variable { name, tensor, holding } in variables {
            let Some(holding) = holding else { continue };
            if self.introduced.insert(name.clone()) {
                core.initial_weight(name, holding.clone(), meter.tensor(tensor)?);
            }
            let is_needed = self.snapshots.get(name).map_or(holding.requires_grad, |snapshot| !snapshot.fits(tensor));
            if is_needed && core.options().updates {
                self.snapshots.insert(name.clone(), Snapshot::of(tensor)?);
            }
        }
        Ok(())
    }

    pub fn gradients(step: &mut Step, meter: &mut Meter, variables: &[Variable]) -> Result<(), TchError> {
        for variable in variables.iter().filter(|variable| variable.holding.is_some()) {
            let reading = gradient(&variable.tensor).map(|found| meter.tensor(&found)).transpose()?;
            step.gradient(&variable.name, reading, None);
        }
        Ok(())
    }

    pub fn weights(&mut self, step: &mut Step, meter: &mut Meter, variables: &[Variable]) -> Result<(), TchError> {
        for Variable { name, tensor, holding } in variables {
            let snapshot = self.snapshots.get_mut(name);
            match (step.is_detailed(), holding, snapshot) {
                (false, _, Some(snapshot)) if step.prepares_next() => snapshot.refresh(tensor)?,
                (false, ..) => {}
                (true, None, _) => step.buffer(name, meter.tensor(tensor)?),
                (true, Some(holding), None) => step.weight(name, holding.clone(), meter.tensor(tensor)?, None),
                (true, Some(holding), Some(snapshot)) => {
                    let (weight, update) = meter.update(tensor, snapshot)?;
                    step.weight(name, holding.clone(), weight, Some(update));
                }
            }
        }
        Ok(())
    }
}
