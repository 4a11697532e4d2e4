"""Hugging Face's Trainer, held to a plan.

Trainer fetches batches ahead, counts them and measures them, and all of that would depend on the private
records. So its loop runs over empty stand-ins, one for each step of the plan, and `training_step` takes the
step's physical batches from the loader of `make_private`.
"""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import TrainOutput

from noiseplan.arguments import CountOrZero, Positive, checked, validated
from noiseplan.errors import NoiseplanError
from noiseplan.files import make_folder
from noiseplan.gradients.validation import has_frozen_statistics
from noiseplan.integrations.transformers import _arguments, _checkpoints
from noiseplan.integrations.transformers._compiling import compiled, unwrapped
from noiseplan.integrations.transformers._designing import PLAN_NAME, Order, budget_of
from noiseplan.integrations.transformers._logs import SafeEvaluation
from noiseplan.integrations.transformers._preparing import QuietPreparation
from noiseplan.integrations.transformers._ranks import alone, from_all, save_only_between_steps, together
from noiseplan.integrations.transformers._sharding import ShardedModel
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import statement
from noiseplan.privacy.spent.progress import TRAVELLING_MARKS, Progress
from noiseplan.training.checks.arguments import NOISE_MEMORY, check_plan
from noiseplan.training.checks.validation import dataset_length, trained_parameters
from noiseplan.training.clipping import Clipping
from noiseplan.training.make_private import make_private
from noiseplan.training.module import PlanModule
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.rates import ScaleLr
from noiseplan.training.state.saved_run import damaged

_PREPARES_EACH_RECORD_ALONE = ("trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
"""Trainers that may replace the dataset: without `packing`, they only tokenise and filter it."""
_NO_LOSS = "logging: the training loss is left out, as it has no noise. Watch a public eval_dataset instead."


class _LeftOut:
    """The default of `scale_lr`. It reads as False, which is what it means beside a plan."""

    def __repr__(self) -> str:
        return "False"


_LEFT_OUT: Any = _LeftOut()


class PlanTrainer(SafeEvaluation, ShardedModel, QuietPreparation):
    """A `transformers.Trainer` that takes exactly a plan's steps, with its batches, clipping and noise.

    `per_device_train_batch_size` is the most rows that pass through the model at once. Only safe keys
    are logged, and each saved model gets a privacy statement. Outside `train()` the model is ordinary.

    Args:
        epsilon, delta: The budget. The plan is then designed from `args` and the optimizer, and `train()`
            says on stderr which settings it replaces. `len(train_dataset)` is taken as public.
        plan: From `design` or `Plan.load`, in place of a budget.
        model, args, train_dataset: As in Trainer, which also gets any other keyword. The model may be under
            `fully_shard` or `torch.compile`.
        scale_lr, clipping, noise_memory, secure, insecure_seed: As in `make_private`. But with `epsilon`,
            `scale_lr` is by default "advised" if the plan advises a rate, and otherwise True.

    Raises:
        NoiseplanError: If an argument, or in `train()` the model or its loss, is outside the certificate.

    >>> import tempfile, transformers
    >>> config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_head=1, n_layer=1)
    >>> model, records = transformers.GPT2LMHeadModel(config), [{"input_ids": [1, 2], "labels": [1, 2]}] * 50
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     args = TrainingArguments(folder, per_device_train_batch_size=25, num_train_epochs=1)
    ...     trainer = PlanTrainer(model, args, train_dataset=records, epsilon=8, delta=1e-5)
    ...     trainer.remove_callback(transformers.ProgressCallback)
    ...     trainer.train().global_step
    2
    """

    args: TrainingArguments
    optimizer: Any
    lr_scheduler: Any
    _batches: Iterator[Any]
    _record_loss: Callable[..., Any]
    _keeps_every_record: ClassVar[bool] = False
    """Whether it stops TRL from dropping records, which would change the count that `epsilon` rests on."""

    @validated("plan", "args", "model")
    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        *,
        plan: Plan | None = None,
        epsilon: Positive | None = None,
        delta: Positive | None = None,
        train_dataset: Any,
        scale_lr: ScaleLr = _LEFT_OUT,
        clipping: Clipping = "flat",
        noise_memory: CountOrZero = NOISE_MEMORY,
        secure: bool = False,
        insecure_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        args = TrainingArguments("tmp_trainer") if args is None else args
        _arguments.check_kind(args)
        budget = budget_of(plan, epsilon, delta)
        self._order = Order.of(budget, args, train_dataset) if budget else None
        if not self._order:
            check_plan(plan)
        is_known = any(kind.__module__ in _PREPARES_EACH_RECORD_ALONE for kind in type(self).__mro__)
        if is_known and self._order and not self._keeps_every_record:
            raise NoiseplanError(
                "TRL drops records by their length, and epsilon= takes their number as public. Use "
                "PlanSFTTrainer or PlanDPOTrainer, from noiseplan.integrations.trl, in place of PlanTrainer."
            )
        if not (kwargs.get("model_init") or (is_known and isinstance(model, str))):
            checked("model", model, nn.Module)
        self._settled_plan, self._steps_taken = plan, 0
        self._scale_lr = None if scale_lr is _LEFT_OUT else scale_lr
        self._private_model: PlanModule | None = None
        self._progress: Progress | None = None
        self._finished_statement: statement.Statement | None = None
        self._privacy_options: dict[str, Any] = {
            "clipping": clipping,
            "noise_memory": noise_memory,
            "secure": secure,
            "insecure_seed": insecure_seed,
        }
        # Under Poisson sampling the dataset's true length is private, and the plan's figure is not.
        outline = self._order or self.plan
        self._records: int = getattr(outline.sampling, "records", dataset_length(train_dataset))
        self._epoch_steps = max(1, self._records // outline.sampling.batch_size)
        self._stand_ins: Any = [{}] * self._epoch_steps
        given, undone = self._undone(args)
        args = _arguments.held_to(outline, given, self._epoch_steps)
        self._to_announce = [_NO_LOSS, *_arguments.ignored(given), *undone]
        if not self._order:
            _warn_of(_arguments.overruled(self.plan, given, self._epoch_steps) + undone)
        _check_output(args)
        model, self._compile = unwrapped(model)
        self._given_records = train_dataset
        super().__init__(model=model, args=args, train_dataset=train_dataset, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.accelerator.scaler:
            raise NoiseplanError(
                "PlanTrainer cannot take DeepSpeed, FSDP or fp16 in `accelerate config`. "
                f"{_arguments.USE_FULLY_SHARD}."
            )
        self._adopt_shards()
        self._private_records = self.train_dataset if is_known else train_dataset
        self._check_same_records()
        self._guard_logs()
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback):
                save_only_between_steps(self, callback)

    @property
    def plan(self) -> Plan:
        """The given plan, or the one for `epsilon`: that of the run to resume in `output_dir`, if any."""
        if self._settled_plan:
            return self._settled_plan
        assert self._order
        return self._order.started_in(str(self.args.output_dir)) or self._designed(self._order)

    def call_model_init(self, trial: Any = None) -> Any:
        model, self._compile = unwrapped(super().call_model_init(trial))
        return model

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """As in Trainer, but `training_loss` is NaN, and the metrics hold the `epsilon` spent."""
        folder, step, output_dir = None, 0, str(self.args.output_dir)
        with together(self.args):
            if resume_from_checkpoint:
                found, step = _checkpoints.located(resume_from_checkpoint, output_dir)
                if self._order and not self._steps_taken:
                    self._settled_plan = self._order.saved_in(found)
                _checkpoints.check_resumable(found, step, self.plan, self._shard)
                folder = str(found)
            elif self._order and not self._settled_plan:
                self._designed(self._order)
        if self._order and self.args.world_size > 1:  # Two machines may round a design differently.
            self._settled_plan = from_all(self.args, self.plan)[0]
        if self._steps_taken not in (0, step):
            raise NoiseplanError(
                f"This trainer has taken {self._steps_taken:,} of the plan's {self.plan.steps:,} steps, and "
                f"going on from step {step:,} would spend more than the certificate says. Resume from the "
                "checkpoint of its latest step, or design another plan and `compose` the two."
            )
        # The arguments may have been edited since.
        _warn_of(_arguments.overruled(self.plan, self.args, self._epoch_steps))
        self.args = _arguments.held_to(self.plan, self.args, self._epoch_steps)
        with together(self.args):
            _checkpoints.check_not_repeated(
                folder, step, output_dir, self.plan, is_designed=bool(self._order)
            )
            self._check_same_records()
            _check_output(self.args)
        self._check_best_metric()
        try:
            output = super().train(folder, *args, **kwargs)
            return output._replace(training_loss=math.nan, metrics=self._safe_logs.safe_part(output.metrics))
        finally:
            if self._private_model:
                self._steps_taken = max(self.optimizer.steps_taken, self._steps_taken)
                self._private_model.to_standard_module()
                self._private_model, self._batches = None, iter(())

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Passes through all of a step's physical batches. Trainer then calls the last one's `step()`."""
        if inputs or not self._private_model:
            raise NoiseplanError(
                "PlanTrainer draws the batches itself, in train(). To change how records become a batch or "
                "a loss, pass a data_collator or override compute_loss."
            )
        self._start_training()
        recorder = self._private_model.recorder
        for batch in self._batches:
            self.optimizer.zero_grad()
            ticket = recorder.ticket
            assert ticket
            if ticket.rows:
                with self._safe_logs.silenced(self.state), alone(self.accelerator):
                    recorder.apart(self._record_loss, (batch,), {}, "loss").backward()
            recorder.join()  # Trainer or a callback may go on to a collective.
            if ticket.is_last:
                break
            self.optimizer.step()
        return torch.zeros((), device=self.args.device)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """An empty stand-in for each step of an epoch."""
        return DataLoader(self._stand_ins)

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        return self._records if dataloader.dataset is self._stand_ins else super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return (self._order or self.plan).sampling.batch_size

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs and self.plan.delta and (spent := self._statement()):
            logs["epsilon"] = spent.epsilon
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not _internal_call:
            _checkpoints.warn_of_secrets(str(output_dir or self.args.output_dir))
            if self._progress:
                self._note_progress()
        super().save_model(output_dir, _internal_call)

    def hyperparameter_search(self, *_: Any, **__: Any) -> NoReturn:
        raise NoiseplanError(
            "Each trial of a search would spend the whole budget again. Tune on public records, as "
            "`noiseplan.compare` does, and run the plan once."
        )

    def _undone(self, args: TrainingArguments) -> tuple[TrainingArguments, list[str]]:
        """For a subclass that turns settings off: the arguments without them, and a sentence on each."""
        return args, []

    def _designed(self, order: Order) -> Plan:
        self._settled_plan = order.designed(self, self._scale_lr, self._privacy_options["noise_memory"])
        return self._settled_plan

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        if isinstance(self.optimizer, PlanOptimizer):  # of an earlier train()
            self.optimizer = self.optimizer.original_optimizer
        self._frozen_norms = [layer for layer in self.model.modules() if has_frozen_statistics(layer)]
        collate = self._get_collator_with_removed_columns(self.data_collator, description="training")
        self._start_training()
        model, _ = super()._prepare_for_training(max_steps, train_dataloader, None)
        model = getattr(model, "_orig_mod", model)  # Accelerate's compiled wrapper
        if self.args.world_size > 1 and not (self._shard or isinstance(model, DistributedDataParallel)):
            model = DistributedDataParallel(model)  # Accelerate skips a model that was evaluated first.
        self._record_loss = compiled(self._loss, self.args, self._compile)
        trained_parameters(self.model, self.optimizer.optimizer)  # Accelerate's wrapper hides its kind.
        scale_lr = self._scale_lr or False
        if self._scale_lr is None and self._order:
            scale_lr = True if self.plan.learning_rate is None else "advised"
        self._private_model, self.optimizer, loader = make_private(
            self.plan,
            model,
            self.optimizer,
            self.train_dataset,
            collate_fn=collate,
            scale_lr=scale_lr,
            **_arguments.loader_options(self.args),
            **self._privacy_options,
        )
        self.callback_handler.optimizer = self.optimizer
        self._safe_logs.take_over(self.state)
        self._go_on_from(resume_from_checkpoint)
        if self._order and self._to_announce and self.is_world_process_zero():
            print(self._order.notice(self.plan, scale_lr, self._to_announce), file=sys.stderr)
        self._to_announce, self._batches = [], iter(loader)
        return self.model, train_dataloader

    def _go_on_from(self, checkpoint: str | None) -> None:
        """Puts the new run where the checkpoint's was, or with None at its start."""
        self._progress = progress = self.optimizer.progress
        # A run that was never resumed removes this folder at its end, while another rank could write in it.
        if self.args.should_save or checkpoint:
            progress.travel_with(self.args.output_dir)
        if checkpoint and _checkpoints.is_finished(checkpoint):
            self._steps_taken = self.plan.steps
            progress.attempts["finished"] = Attempt(0, self.plan.steps)
            saved = Path(checkpoint, statement.NAME)
            self._finished_statement = statement.load(saved) if saved.exists() else None
            return
        if checkpoint and (Path(checkpoint).parent / TRAVELLING_MARKS).is_dir():
            progress.travel_with(Path(checkpoint).parent)
        with together(self.args):
            self._load_optimizer_and_scheduler(checkpoint)
            if self.optimizer.steps_taken != self.state.global_step:
                raise damaged("its optimizer and its trainer_state.json are at different steps")

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.plan.steps:  # Trainer checks that only after a step.
            super()._run_epoch(*args, **kwargs)

    def _get_grad_norm(self, *_: Any, **__: Any) -> None:
        """Before `step()` the parameters hold no gradient, and the norm of shards would cost an exchange."""

    def _start_training(self) -> None:
        """A BatchNorm that came in eval mode keeps its pretrained statistics."""
        self.model.train()
        for layer in self._frozen_norms:
            layer.eval()

    def _loss(self, batch: Any) -> Any:
        """Of one record. With no num_items_in_batch, a model takes the mean over that record's tokens."""
        if not isinstance(batch, Mapping):
            raise NoiseplanError(
                f"data_collator returned a {type(batch).__name__}. Return a dict of the model's arguments."
            )
        with self.compute_loss_context_manager():
            return self.compute_loss(self.model, self._prepare_inputs(batch), num_items_in_batch=None)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._safe_logs.evaluated = set()  # Its names may be those of the run's own summary.
        self._restate_the_best()
        self._note_progress()  # before Trainer deletes checkpoints
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._safe_logs.screen(self.state)
        super()._save_checkpoint(*args, **kwargs)
        with together(self.args):
            self._restate_the_best()
            self._note_progress()

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super()._save(output_dir, *args, **kwargs)
        self._save_statement(output_dir or self.args.output_dir)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        self._save_statement(self.args.output_dir)  # Trainer copies the model there, and uploads that folder.
        super()._push_from_checkpoint(checkpoint_folder)

    def _statement(self) -> statement.Statement | None:
        """None before `train()`, when nothing is known of the weights."""
        return self._finished_statement or (
            statement.statement_of(self._progress) if self._progress else None
        )

    def _save_statement(self, folder: Any) -> None:
        if self.args.should_save:
            statement.save(self._statement(), Path(folder, statement.NAME))
            if self._order and self._progress:
                self.plan.save(Path(folder, PLAN_NAME))

    def _restate_the_best(self) -> None:
        if self.args.should_save and (best := self.state.best_model_checkpoint):
            statement.restate(self._statement(), Path(best, statement.NAME))

    def _check_same_records(self) -> None:
        if self.train_dataset is not self._private_records:
            raise NoiseplanError(
                "train_dataset was replaced after PlanTrainer got it. If the new rows mix records, as "
                "packing does, the certificate does not hold. Prepare each record alone, beforehand."
            )

    def _note_progress(self) -> None:
        if self.args.should_save:
            _checkpoints.note_progress(str(self.args.output_dir), self.plan, self.state.global_step)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        _checkpoints.save_run(self, Path(output_dir), self._shard)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self._shard:
            _checkpoints.load_sharded_run(self, Path(checkpoint), self._shard)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


def _warn_of(changes: list[str]) -> None:
    for change in changes:
        warnings.warn(change, stacklevel=4)


def _check_output(args: TrainingArguments) -> None:
    if args.should_save:
        make_folder(Path(args.output_dir))
        statement.check_replaceable(Path(args.output_dir, statement.NAME))
