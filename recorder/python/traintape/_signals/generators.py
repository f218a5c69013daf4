"""The state of PyTorch's random generators: in each training pass, and when the program sets it."""

from traintape._measure.backends import generator_states
from traintape._native import Pass, hash_states
from traintape._runtime.events import ForwardEnded, PassBegan, SeedSet
from traintape._runtime.observers import Subscriber, on


class Generators(Subscriber):
    @on(PassBegan)
    def _before_forward(self, event: PassBegan) -> None:
        if event.layer is not None and event.pass_.is_differentiable:
            self._record(event.pass_)

    @on(ForwardEnded)
    def _after_forward(self, event: ForwardEnded) -> None:
        self._record(event.pass_)

    @on(SeedSet)
    def _after_seeding(self, _: SeedSet) -> None:
        """Without this, a generator that is seeded at each step would look like one that is never used."""
        self._record(None)

    def _record(self, pass_: Pass | None) -> None:
        if self.context.parameters.has_other_trainer():  # All threads draw from the same generators.
            return
        states = generator_states(self.context.parameters.devices)
        self.core.generator(pass_, hash_states(list(states.values())))
