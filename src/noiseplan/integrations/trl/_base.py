"""What the trainers for SFT and for DPO share.

TRL's own losses run a fused head that torch.vmap cannot map, and read metrics into Python, so under a plan
they take one record at a time. For the usual settings each trainer has the same loss in plain operations,
and records of one length then share a pass.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from noiseplan.arguments import WrongCall, checked
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.losses import widened
from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.integrations.trl._configs import undone
from noiseplan.integrations.trl._records import check_records
from noiseplan.privacy.plan import Plan

_OPTIONS = inspect.signature(PlanTrainer).parameters.keys() - {"model", "args", "train_dataset", "kwargs"}
UNSCORED = -100


class TRLTrainer(PlanTrainer):
    _trl: ClassVar[Any]
    """The class of TRL's that the trainer stands in for."""
    _config: ClassVar[Any]
    _fields: ClassVar[set[str]]
    """Of a batch from TRL's own collator."""
    _keeps_every_record = True

    def __init__(
        self,
        *arguments: Any,
        plan: Plan | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        **keywords: Any,
    ) -> None:
        options = {name: keywords.pop(name) for name in _OPTIONS & keywords.keys()}
        try:
            given = dict(inspect.signature(self._trl).bind(*arguments, **keywords).arguments)
        except TypeError as error:
            raise WrongCall(f"{type(self).__name__}() {error}.") from None
        model = checked("model", given["model"], nn.Module | str)
        check_records(given.get("train_dataset"))
        for each in model, given.get("ref_model"):
            untie(each)
        if given.get("args") is None:
            name = model if isinstance(model, str) else getattr(model, "name_or_path", "model")
            given["args"] = self._config(f"{name.split('/')[-1]}-{self._name}")
        super().__init__(**self._completed(given), plan=plan, epsilon=epsilon, delta=delta, **options)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._metrics["eval"].pop("num_tokens", None)  # TRL means the training records' tokens.
        super().log(logs, *args, **kwargs)

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        """TRL's arguments by name, as it is to get them."""
        return given

    def _undone(self, args: Any) -> tuple[Any, list[str]]:
        return undone(args)

    def _object_to(self, fault: str) -> None:
        raise NoiseplanError(fault)

    def _prepared_privately(self, prepare: Callable[[Any], Any], args: Any) -> Any:
        """TRL drops a record that `max_length` leaves nothing to learn from, so the cut comes later."""
        args.max_length = None
        return prepare(args)

    def _send_telemetry(self) -> None:
        """It would tell the Hub of the run, and where its records were loaded from."""

    def _loss(self, batch: Any) -> Any:
        try:
            return super()._loss(batch)
        finally:
            self._metrics["train"].clear()
            self._total_train_tokens = 0

    def _is_usual(self, inputs: Mapping[str, Any]) -> bool:
        """Whether this is a private pass, with no collator, parent class or model that changes the loss."""
        inherited = super(PlanTrainer, self).compute_loss.__func__
        adapters = getattr(self.model, "peft_config", {}).values()
        return (
            self.model.training
            and inherited is self._trl.compute_loss
            and inputs.keys() == self._fields
            and not self.aux_loss_enabled
            and all(adapter.peft_type == "LORA" for adapter in adapters)
        )


def untie(model: object) -> None:
    """TRL's patch of `forward` outlives its trainer, and in a deep copy it still calls the original model."""
    for layer in model.modules() if isinstance(model, nn.Module) else ():
        if _calls_another(vars(layer).get("forward"), layer):
            del layer.forward
            vars(layer).pop("_original_forward", None)  # Accelerate would put it back.


def _calls_another(forward: Any, layer: nn.Module) -> bool:
    """Follows the wrappers inwards. Outside TRL's patch, another object's method is the user's own choice."""
    is_patched = False
    while forward is not None:
        if inspect.ismethod(forward):
            if forward.__self__ is not layer:
                return is_patched
            forward = forward.__func__
        cells = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
        is_patched |= "original_forward" in cells
        forward = cells.get("original_forward", getattr(forward, "__wrapped__", None))
    return False


def log_probs(model: nn.Module, inputs: Mapping[str, Tensor], labels: Tensor) -> Tensor:
    """Of the label that follows each position, and 0 where that is not scored."""
    outputs = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], use_cache=False)
    following = functional.pad(labels[:, 1:], (0, 1), value=UNSCORED)  # Cutting the logits would copy them.
    losses = functional.cross_entropy(
        widened(outputs.logits).flatten(0, 1), following.flatten(), reduction="none"
    )
    return -losses.view_as(following)
