//! Gradients, weights, updates and buffers of the recorded `VarStore`s.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use tch::nn::{self, VarStore};
use tch::{TchError, Tensor};
use traintape_core::{Reading, Recorder, Step, lock};
use traintape_schemas::Text;
use traintape_schemas::detail::ParameterState;
use traintape_schemas::signals::Signal;

use crate::frozen::Frozen;
use crate::libtorch::identity;
use crate::measure::Meter;
use crate::snapshots::Snapshots;
use crate::taps::gradient;

struct Store {
    prefix: String,
    variables: Weak<Mutex<nn::Variables>>,
    optimizer: Option<Text>,
}

pub(crate) struct Variable {
    pub name: Text,
    pub tensor: Tensor,
    pub store: usize,
    /// `None` for a buffer.
    pub holding: Option<ParameterState>,
}

/// How a variable gets its reading at a step.
enum Source {
    WithUpdate,
    Alone,
    Earlier(Reading),
}

#[derive(Default)]
pub(crate) struct Variables {
    stores: Vec<Store>,
    pub snapshots: Snapshots,
    frozen: Frozen,
    introduced: HashSet<Text>,
    /// The gradients as they were last measured, by each variable's identity.
    gradients: HashMap<usize, Reading>,
}

/// The readings of those variables' gradients that there are, by each variable's identity.
fn measure_gradients<'a>(
    meter: &mut Meter,
    variables: impl Iterator<Item = &'a Tensor>,
) -> Result<Vec<(usize, Reading)>, TchError> {
    let (owners, gradients): (Vec<_>, Vec<_>) =
        variables.filter_map(|variable| Some((identity(variable), gradient(variable)?))).unzip();
    Ok(owners.into_iter().zip(meter.tensors(&Vec::from_iter(&gradients))?).collect())
}

impl Variables {
    fn position(&self, store: &VarStore) -> Option<usize> {
        self.stores.iter().position(|known| known.variables.as_ptr() == Arc::as_ptr(&store.variables_))
    }

    /// Returns the store's number. One that is known keeps its prefix.
    pub fn add(&mut self, store: &VarStore, prefix: Option<&str>) -> usize {
        self.review();
        self.position(store).unwrap_or_else(|| {
            let prefix = prefix.map_or_else(|| format!("store{}", self.stores.len()), str::to_owned);
            self.stores.push(Store { prefix, variables: Arc::downgrade(&store.variables_), optimizer: None });
            self.stores.len() - 1
        })
    }

    /// Frees the snapshots of stores that are gone, and those that a device no longer has room for.
    pub fn review(&mut self) {
        let is_alive = |store: &Store| store.variables.strong_count() > 0;
        if !self.stores.iter().all(is_alive) {
            self.snapshots.retain_stores(|number| is_alive(&self.stores[number]));
        }
        self.snapshots.review();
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
        for (number, store) in self.stores.iter().enumerate().filter(wanted) {
            let Some(variables) = store.variables.upgrade() else { continue };
            let variables = lock(&variables);
            let trainable = variables.trainable_variables.iter().enumerate();
            let places: HashMap<_, _> =
                trainable.map(|(at, variable)| (identity(&variable.tensor), (at, variable.group))).collect();
            let mut named: Vec<_> = variables
                .named_variables
                .iter()
                .map(|(name, tensor)| (places.get(&identity(tensor)), name, tensor))
                .collect();
            named.sort_by_key(|&(place, name, _)| (place.is_none(), place, name));
            for (place, name, tensor) in named {
                let name: Text = if store.prefix.is_empty() {
                    name.as_str().into()
                } else {
                    format!("{}.{name}", store.prefix).into()
                };
                let holding = place.map(|&(_, group)| ParameterState {
                    requires_grad: tensor.requires_grad(),
                    optimizer: store.optimizer.as_deref().map(str::to_owned),
                    group: store.optimizer.is_some().then_some(group as u32),
                    ..ParameterState::default()
                });
                if core.options().selects(&name) {
                    selected.push(Variable { name, tensor: tensor.shallow_clone(), store: number, holding });
                }
            }
        }
        selected
    }

    /// Handles on the recorded stores' variables.
    pub fn stores(&self) -> Vec<VarStore> {
        let handle = |known: &Store| {
            let mut store = VarStore::new(tch::Device::Cpu);
            store.variables_ = known.variables.upgrade()?;
            Some(store)
        };
        self.stores.iter().filter_map(handle).collect()
    }

    pub fn without_gradient(&self, core: &Recorder) -> Vec<String> {
        let variables = self.select(core, None).into_iter();
        variables
            .filter(|variable| variable.tensor.requires_grad() && gradient(&variable.tensor).is_none())
            .map(|variable| variable.name.to_string())
            .collect()
    }

    /// Each optimizer's gradients together, which shows what is carried over, thrown away or clipped.
    pub fn gradient_norms(&mut self, core: &Recorder, meter: &mut Meter, moment: Signal) -> Result<(), TchError> {
        self.gradients.clear();
        for store in &self.stores {
            let (Some(optimizer), Some(variables)) = (&store.optimizer, store.variables.upgrade()) else { continue };
            let variables = lock(&variables);
            let found = measure_gradients(meter, variables.trainable_variables.iter().map(|own| &own.tensor))?;
            core.gradient_norm(moment, optimizer, found.iter().map(|(_, reading)| reading.clone()).collect());
            self.gradients.extend(found);
        }
        Ok(())
    }

    /// Records new parameters as they are, and takes the snapshots that can be kept.
    pub fn introduce(&mut self, core: &Recorder, meter: &mut Meter, variables: &[Variable]) -> Result<(), TchError> {
        for Variable { name, tensor, holding, .. } in variables {
            let Some(holding) = holding else { continue };
            if self.introduced.insert(name.clone()) {
                core.initial_weight(name, holding.clone(), meter.tensor(tensor)?);
            }
        }
        if core.options().updates {
            self.snapshots.keep(variables);
        }
        Ok(())
    }

    /// Gradients that `are_untouched` since the backward pass keep the readings that it ended with.
    pub fn gradients(
        &mut self,
        step: &mut Step,
        meter: &mut Meter,
        variables: &[Variable],
        are_untouched: bool,
    ) -> Result<(), TchError> {
        if !are_untouched {
            self.gradients.clear();
        }
        let parameters = || variables.iter().filter(|variable| variable.holding.is_some());
        let unknown = parameters().map(|own| &own.tensor).filter(|own| !self.gradients.contains_key(&identity(own)));
        self.gradients.extend(measure_gradients(meter, unknown)?);
        for Variable { name, tensor, .. } in parameters() {
            step.gradient(name, self.gradients.get(&identity(tensor)).cloned(), None);
        }
        Ok(())
    }

    pub fn weights(&mut self, step: &mut Step, meter: &mut Meter, variables: &[Variable]) -> Result<(), TchError> {
        let mut snapshots = self.snapshots.by_name();
        let (mut followed, mut others, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        if step.is_detailed() {
            self.frozen.begin_step();
        }
        for Variable { name, tensor, holding, .. } in variables {
            sources.push(if let Some(snapshot) = snapshots.remove(name).filter(|_| holding.is_some()) {
                followed.push((tensor, snapshot));
                Source::WithUpdate
            } else if let Some(reading) = self.frozen.reading(name, tensor) {
                Source::Earlier(reading)
            } else {
                others.push(tensor);
                Source::Alone
            });
        }
        if !step.is_detailed() {
            followed.retain(|_| step.prepares_next());
            return followed.into_iter().try_for_each(|(tensor, snapshot)| snapshot.refresh(tensor));
        }
        let mut followed = meter.updates(followed)?.into_iter().map(|(weight, update)| (weight, Some(update)));
        let mut others = meter.tensors(&others)?.into_iter();
        for (Variable { name, tensor, holding, .. }, source) in variables.iter().zip(sources) {
            let found = match source {
                Source::WithUpdate => followed.next(),
                Source::Earlier(reading) => Some((reading, None)),
                Source::Alone => others.next().map(|reading| {
                    if holding.is_some() {
                        self.frozen.note(name, tensor, reading.clone());
                    }
                    (reading, None)
                }),
            };
            match (found, holding) {
                (Some((weight, update)), Some(holding)) => step.weight(name, holding.clone().into(), weight, update),
                (Some((buffer, _)), None) => step.buffer(name, buffer),
                (None, _) => {}
            }
        }
        Ok(())
    }
}
