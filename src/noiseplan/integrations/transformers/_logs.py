"""The part of PlanTrainer that evaluates and logs. Nothing measured on private records gets through it."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.overlap import Overlap

_PUBLIC = {"step", "epoch", "learning_rate", "epsilon"}
_SPEEDS = ("runtime", "samples_per_second", "steps_per_second")
_TRAINERS_OWN = ("loss", "grad_norm", "total_flos", "train_loss", "train_mem_")
_EXPECTED = (*_TRAINERS_OWN, *(f"train_{speed}" for speed in _SPEEDS))
"""The starts of keys that are left out with no warning."""
_TRLS_OWN = ("entropy", "mean_token_accuracy", "aux_loss", "logits/", "logps/", "rewards/")
"""What TRL measures on the evaluated records alone. Its `num_tokens` counts the private ones."""


class SafeLogs:
    """Lets only safe keys reach the history and the callbacks, whatever a subclass adds on the way.

    It takes the place of the callback handler's `on_log`, which is the last stop of every entry.
    """

    def __init__(self, on_log: Callable[..., Any]) -> None:
        self._on_log, self._warned = on_log, set[str]()
        self.evaluated: set[str] = set()
        """The keys of what the latest evaluation measured, unless its records were private."""
        self._is_silenced, self._screened = False, 0
        """How many entries of the history have passed."""

    def __call__(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **options: Any) -> Any:
        if self._is_silenced:
            self._warn_of(set(logs) - _PUBLIC)
            return control
        self.screen(state)
        return self._on_log(args, state, control, self.safe_part(logs), **options)

    @contextmanager
    def silenced(self, state: Any) -> Iterator[None]:
        """While records are being read, even the number of entries would tell how many there are."""
        entries, self._is_silenced, self.evaluated = len(state.log_history), True, set()
        try:
            yield
        finally:
            del state.log_history[entries:]
            self._is_silenced = False

    def take_over(self, state: Any) -> None:
        """A resumed history may be from a release that let a subclass's keys through."""
        state.log_history[:] = [
            {key: x for key, x in entry.items() if key in _PUBLIC or _is_an_evaluations(key)}
            for entry in state.log_history
        ]
        self._screened = len(state.log_history)

    def screen(self, state: Any) -> None:
        history = state.log_history
        history[self._screened :] = map(self.safe_part, history[self._screened :])
        self._screened = len(history)

    def safe_part(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        safe = {key: value for key, value in logs.items() if key in _PUBLIC or key in self.evaluated}
        self._warn_of({key for key in logs.keys() - safe.keys() if not key.startswith(_EXPECTED)})
        return safe

    def _warn_of(self, left_out: set[str]) -> None:
        if new := sorted(left_out - self._warned):
            self._warned.update(new)
            warnings.warn(
                f"The logs leave out {', '.join(new)}, which may come from private records with no noise. To "
                "log a metric, return it from compute_metrics on public records.",
                stacklevel=2,
            )


class SafeEvaluation(Trainer):
    def _guard_logs(self) -> None:
        self._overlap, self._is_evaluating_private = Overlap(self.train_dataset), False
        self.callback_handler.on_log = self._safe_logs = SafeLogs(self.callback_handler.on_log)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        self._is_evaluating_private = self._overlap.warn_of(chosen)
        if chosen is not getattr(self, "_last_evaluated", None):
            # With persistent workers, Trainer would hand back the loader of other records.
            getattr(self, "_eval_dataloaders", {}).pop("eval", None)
        self._last_evaluated = chosen
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        self._is_evaluating_private = self._overlap.warn_of(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        trls = getattr(self, "_metrics", {}).get("eval", {})
        trls.clear()  # A prediction leaves its own behind.
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        added = (*_SPEEDS, *(name for name in trls if name.startswith(_TRLS_OWN)))
        measured = {*output.metrics, *(f"{metric_key_prefix}_{name}" for name in added)}
        self._safe_logs.evaluated = set() if self._is_evaluating_private else measured
        return output

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        given = set(logs)
        super().log(logs, *args, **kwargs)
        for key in logs.keys() - given - self._safe_logs.safe_part(logs).keys():
            del logs[key]  # `evaluate` returns this dict, with whatever another trainer has added to it.

    def save_state(self) -> None:
        self._safe_logs.screen(self.state)
        super().save_state()

    def _check_best_metric(self) -> None:
        """Trainer would find a wrong name only at its first evaluation, which may follow the last step."""
        if not (name := self.args.metric_for_best_model) or self.eval_dataset is None:
            return
        is_several = isinstance(self.eval_dataset, dict)
        sets = self.eval_dataset if is_several else {None: self.eval_dataset}
        if any(self._overlap.of(each) == "certain" for each in sets.values()):
            raise NoiseplanError(
                "eval_dataset holds the private training records, so the best model would be chosen by a "
                "metric with no noise. Evaluate on public records."
            )
        wanted, found = f"eval_{name.removeprefix('eval_')}", set[str]()
        if (wanted == "eval_loss" and not is_several) or self._may_add_metrics():
            return
        for key in sets:
            loader, prefix = self.get_eval_dataloader(key), f"eval_{key}" if is_several else "eval"
            loss_only = True if self.compute_metrics is None else None
            modes = {layer: layer.training for layer in self.model.modules()}
            self.is_in_train = True  # Otherwise bf16_full_eval would cast the weights for good.
            try:
                self.evaluation_loop(loader, "Evaluation", loss_only, metric_key_prefix=prefix)
            finally:
                self.is_in_train = False
                for layer, mode in modes.items():
                    layer.training = mode
            found |= self._safe_logs.evaluated
        if wanted not in found:
            raise NoiseplanError(
                f"metric_for_best_model is {name!r}, and an evaluation gives {', '.join(sorted(found))}. "
                "Name one of those. Nothing is spent."
            )

    def _may_add_metrics(self) -> bool:
        """Whether code of the user's could add the metric outside `compute_metrics`."""
        methods = [getattr(self, name) for name in ("evaluate", "evaluation_loop", "log")]
        methods += [
            each.on_evaluate
            for each in self.callback_handler.callbacks
            if type(each).on_evaluate is not TrainerCallback.on_evaluate
        ]
        return not all(
            each.__module__.startswith(("transformers.", "trl.", "noiseplan.")) for each in methods
        )


def _is_an_evaluations(key: str) -> bool:
    return key.startswith("eval_") and not key.endswith("num_tokens")
