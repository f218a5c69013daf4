//! Wrappers that name a layer's activations and capture the gradients there.

use std::fmt;
use std::sync::Arc;

use tch::Tensor;
use tch::nn::{Module, ModuleT};
use traintape_schemas::{Text, detail};

use crate::batch::View;
use crate::checks::watch;
use crate::session::Session;

/// tch's layers that use their input in one op only, by the module that defines them, with the
/// axis of that input that runs over units.
const BUILT_IN: [(&str, i64); 6] =
    [("linear", -1), ("conv", 1), ("conv_transpose", 1), ("batch_norm", 1), ("layer_norm", -1), ("group_norm", 1)];

/// A type's name without its path and parameters.
pub(crate) fn class_name<T>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    path.rsplit("::").next().unwrap_or_default()
}

#[derive(Clone)]
struct Named {
    session: Arc<Session>,
    name: Text,
    unit_axis: Option<i64>,
    has_modes: bool,
}

impl fmt::Debug for Named {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.name.fmt(out)
    }
}

impl Named {
    fn new<M>(session: &Arc<Session>, name: &str) -> Self {
        let name = Text::from(name);
        session.core.module(&name, &detail::Module { class: class_name::<M>().into(), ..Default::default() });
        let defined_in = std::any::type_name::<M>().strip_prefix("tch::nn::").and_then(|path| path.split("::").next());
        let unit_axis = BUILT_IN.into_iter().find(|(module, _)| defined_in == Some(module)).map(|(_, axis)| axis);
        let has_modes = defined_in == Some("batch_norm") || (defined_in == Some("func") && name.contains("dropout"));
        Self { session: session.clone(), name, unit_axis, has_modes }
    }

    fn call(&self, input: &Tensor, training: bool, forward: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        if watch::is_on() {
            let (kept, output) = (watch::keep(input), forward(input));
            watch::report(&self.name, kept, &output);
            return output;
        }
        let session = &self.session;
        let Some(call) = session.observe(|state| session.begin_call(state, &self.name, Some(input), training)) else {
            return forward(input);
        };
        if self.has_modes {
            call.note_mode(training);
        }
        let tapped = session.observe(|state| session.input(state, &call, input, self.unit_axis)).flatten();
        let input = tapped.as_ref().unwrap_or(input);
        let output = forward(input);
        let is_new = || View::of(input) != View::of(&output);
        session.observe(|state| session.end_call(state, &call, &output, is_new())).flatten().unwrap_or(output)
    }
}

/// A recorded [`Module`], from [`Recorder::layer`](crate::Recorder::layer).
#[derive(Debug)]
pub struct Layer<M> {
    /// The layer itself.
    pub inner: M,
    named: Named,
}

impl<M> Layer<M> {
    pub(crate) fn new(session: &Arc<Session>, name: &str, inner: M) -> Self {
        Self { inner, named: Named { has_modes: false, ..Named::new::<M>(session, name) } }
    }
}

impl<M: Module> Module for Layer<M> {
    fn forward(&self, input: &Tensor) -> Tensor {
        self.named.call(input, true, |input| self.inner.forward(input))
    }
}

/// A recorded [`ModuleT`], from [`Recorder::layer_t`](crate::Recorder::layer_t).
#[derive(Debug)]
pub struct LayerT<M> {
    /// The layer itself.
    pub inner: M,
    named: Named,
}

impl<M> LayerT<M> {
    pub(crate) fn new(session: &Arc<Session>, name: &str, inner: M) -> Self {
        Self { inner, named: Named::new::<M>(session, name) }
    }
}

impl<M: ModuleT> ModuleT for LayerT<M> {
    fn forward_t(&self, input: &Tensor, train: bool) -> Tensor {
        self.named.call(input, train, |input| self.inner.forward_t(input, train))
    }
}

/// Records whatever passes through it as an output, from [`Recorder::tap`](crate::Recorder::tap).
#[derive(Clone, Debug)]
pub struct Tap(Named);

impl Tap {
    pub(crate) fn new(session: &Arc<Session>, name: &str) -> Self {
        Self(Named::new::<Self>(session, name))
    }
}

impl Module for Tap {
    fn forward(&self, tensor: &Tensor) -> Tensor {
        let Named { session, name, .. } = &self.0;
        if watch::is_on() {
            watch::report(name, watch::keep(tensor), tensor);
        }
        let tapped = session.observe(|state| {
            let call = session.begin_call(state, name, Some(tensor), true)?;
            session.end_call(state, &call, tensor, true)
        });
        tapped.flatten().unwrap_or_else(|| tensor.shallow_clone())
    }
}
