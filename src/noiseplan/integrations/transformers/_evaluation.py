"""The part of PlanTrainer that evaluates and logs. Nothing measured on private records gets through it."""

from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.transformers._logs import SafeLogs
from noiseplan.training.batches.overlap import Overlap

_TRLS_OWN = ("entropy", "mean_token_accuracy", "aux_loss", "logits/", "logps/", "rewards/")
"""What TRL measures on the evaluated records alone. Its `num_tokens` counts the private ones."""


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
        measured = [*output.metrics, *(f"{metric_key_prefix}_{x}" for x in trls if x.startswith(_TRLS_OWN))]
        self._safe_logs.allow(None if self._is_evaluating_private else measured, metric_key_prefix)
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
