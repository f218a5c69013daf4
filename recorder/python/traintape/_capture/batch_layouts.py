"""Which items of a batch are its inputs, and which its targets.

Convention gives a first answer. Where the model does not get just the conventional inputs, the first loss decides.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from traintape._capture.loaded_batches import Item, is_copy, whole
from traintape._inspect.nested import conventional_targets
from traintape._native import Reading

#: Each item's name in a dict or None, and the number of axes of its first tensor.
Structure = tuple[tuple[str | None, int], ...]


class Layout:
    """All batches of one structure share it, so that an evaluation without a loss is read as training is."""

    def __init__(self, structure: Structure) -> None:
        names = [name for name, _ in structure]
        self._axes = [axes for _, axes in structure]
        self._is_named = any(names)
        self._conventional = conventional_targets(names)
        self.targets = self._conventional
        self.inputs = [at for at in range(len(structure)) if at not in self.targets]
        self.is_settled = len(structure) < 2
        #: The items that the model was given, in that order.
        self._given: list[int] = []
        #: A loss's target on a device, and the items that it may be a copy of.
        self._question: tuple[Reading, Sequence[Item]] | None = None

    def see_inputs(self, items: Sequence[Item], tensors: list[Tensor]) -> None:
        if not self._given:
            by_convention = next((at for at in self.inputs if self._axes[at] > 1), self.inputs[0])
            self._given = _places_of(tensors, items) or [by_convention]
        rest = [at for at in range(len(items)) if at not in self._given]
        has_labels = self._is_named and bool(self._conventional)
        if has_labels or rest == self._conventional or (not rest and (self._is_named or len(items) == 2)):
            self.settle()
        else:
            # So far, only a second tensor like the first, as a siamese network gets, counts as a further input.
            size = items[self._given[0]].size
            twins = [at for at in rest if items[at].size == size and at not in self._conventional]
            self.inputs = self._given[:1] + [at for at in self._given[1:] if at not in self._conventional] + twins

    def see_target(self, items: Sequence[Item], target: Tensor, read: Callable[[Tensor], Reading | None]) -> None:
        found = [at for at, item in enumerate(items) if item.holds(whole(target))]
        if not found and (reading := self._question[0] if self._question else read(target)):
            self._question = self._question or (reading, items)
            answers = [is_copy(reading, item.measured[0][0]) if item.measured else False for item in self._question[1]]
            if None in answers:
                return
            found = [at for at, answer in enumerate(answers) if answer]
        self.settle([at for at in found if at != self._given[0]][:1])

    def settle(self, targets: Sequence[int] = ()) -> None:
        """Without `targets`, convention has the last word."""
        self.is_settled, self._question, self.targets = True, None, list(targets) or self._conventional
        others = [at for at in range(len(self._axes)) if at not in self.targets]
        first = next((at for at in self._given if at in others), others[0])
        between = range(min([first, *self.targets]), max([first, *self.targets]) + 1)

        def is_bookkeeping(at: int) -> bool:
            """Such as each sample's index or weight."""
            return at not in self._given and at not in between and self._axes[at] <= 1 < self._axes[first]

        self.inputs = [first, *(at for at in others if at != first and not is_bookkeeping(at))]


def _places_of(tensors: list[Tensor], items: Sequence[Item]) -> list[int]:
    """The items that these tensors are, or have the size of. Nothing if the first is none of them."""
    places: list[int] = []
    for tensor in tensors:
        found = [at for at, item in enumerate(items) if item.holds(whole(tensor))]
        found = found or [at for at, item in enumerate(items) if at not in places and item.size == tensor.numel()]
        if not found and not places:
            break
        places += [at for at in found[:1] if at not in places]
    return places
