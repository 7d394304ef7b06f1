"""The training loop: epochs, checkpoints and periodic evaluation around an engine's step."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from ..errors import UserError
from ..evaluation.settings import EvaluationSettings
from ..model.network import TLTransNet
from ..model.training_record import extend_training_record
from ..torchreid_adapter.checkpoint_directory import CheckpointDirectory, Position
from ..torchreid_adapter.models import check_input_size
from ..utils.device import preserve_random_state, reuse_freed_memory
from ..utils.distributed import gather_results, get_rank, get_world_size, run_on_rank_zero
from ..utils.log import logger
from ..utils.progress import track_progress
from ..utils.serialization import is_classifier
from .batch_loader import BatchLoader
from .checkpointing import Checkpointer, save_config
from .criterion import needs_pairs, serialize_criterion, uses_logits
from .memory_format import select_memory_format
from .metric_logger import MetricLogger, TensorBoardLog
from .optimizer import Schedule, check_layers
from .options import RunOptions
from .parallel import get_data_parallel_devices, parallelize
from .signals import defer_signals

if TYPE_CHECKING:
    from .engine import TwoFoldEngine

_MIN_STEPS_TO_COMPILE = 2000


class Trainer:
    """Runs one call of `TwoFoldEngine.run`. The caller holds the lock on `run.save_dir`."""

    def __init__(self, engine: "TwoFoldEngine", run: RunOptions) -> None:
        self.engine, self.run, self.network, options = engine, run, engine.network, engine.options
        # torch's seed is a random 64-bit number until the caller sets it.
        caller_seed = torch.initial_seed() if torch.initial_seed() < 2**32 else 1
        seed = run_on_rank_zero(lambda: caller_seed if options.seed is None else options.seed)
        has_foreground_head = isinstance(self.network, TLTransNet) and self.network.pooling is not None
        trains_foreground = has_foreground_head and bool(options.masks)
        self.loader = BatchLoader(engine.data, options, seed, engine.device, yields_masks=trains_foreground)
        self.schedule = Schedule(engine.optimizer, engine.scheduler, options.warmup_epochs, engine.data.steps_per_epoch)
        self.model_name = getattr(self.network, "name", type(self.network).__name__)
        dropout = self.network.dropout.p if isinstance(self.network, TLTransNet) else None
        recipe = {
            "model": [self.model_name, dropout, options.frozen_stages],
            "starting point": options.origin,
            "loss": serialize_criterion(engine.criterion),
            "drop path": options.drop_path or None,
            "foreground loss": trains_foreground or None,
            **self.loader.get_recipe(),
            **self.schedule.get_recipe(),
        }
        checkpoints = CheckpointDirectory(run.save_dir / "model", options.keep_checkpoints, run.eval_freq)
        self.checkpointer = Checkpointer(self.network, engine.step, self.schedule, recipe, checkpoints)

    def fit(self, settings: EvaluationSettings, evaluate: Callable[[], object]) -> None:
        """Train to `max_epoch` and save the final model. `evaluate` is called every `eval_freq` epochs."""
        engine, run, checkpointer = self.engine, self.run, self.checkpointer
        self._check_run_options()
        checkpointer.restore(engine.options.resume, Position(run.start_epoch), run.max_epoch)
        engine.history = checkpointer.history
        if checkpointer.position.epoch >= run.max_epoch:
            logger.info(f"All {run.max_epoch} epochs are done already.")
        else:
            self._prepare_run(settings)
        while checkpointer.position.epoch < run.max_epoch:
            with preserve_random_state():
                self._train_epoch()
            epoch = checkpointer.position.epoch
            if run.eval_freq > 0 and epoch % run.eval_freq == 0 and run.start_eval <= epoch < run.max_epoch:
                evaluate()
        run_on_rank_zero(lambda: checkpointer.save_final_model(engine.get_trained_model()))

    def _check_run_options(self) -> None:
        run = self.run
        if run.max_epoch < 1:
            raise UserError(f"max_epoch is {run.max_epoch}, so nothing would be trained")
        if run.fixbase_epoch and run.open_layers:
            layers = [run.open_layers] if isinstance(run.open_layers, str) else run.open_layers
            check_layers(self.network, layers)
            if uses_logits(self.engine.criterion) is False and all(map(is_classifier, layers)):
                raise UserError(
                    f"train.fixbase_epoch {run.fixbase_epoch} trains only {layers}, which this loss does not use; "
                    "set it to 0, or add an earlier layer to train.open_layers"
                )

    def _prepare_run(self, settings: EvaluationSettings) -> None:
        """Check everything that could end the run later, and decode the training set."""
        engine, run, options, data = self.engine, self.run, self.engine.options, self.engine.data
        data.check_batching(needs_pairs(engine.criterion))
        check_input_size(self.network, self.model_name, data.preprocessing.size)
        if device_count := len(get_data_parallel_devices(engine.model)):
            if min(map(len, torch.empty(data.batch_size).chunk(device_count))) < 2:
                raise UserError(
                    f"train.batch_size {data.batch_size} leaves one of {device_count} GPUs a single image, on which "
                    f"batch normalization fails; use a multiple of {device_count}"
                )
            logger.info(
                f"Training on {device_count} GPUs with DataParallel. This is faster: "
                f"torchrun --nproc-per-node {device_count} -m tlreid_ext train, with the same arguments."
            )
        is_long = engine.device.type == "cuda" and run.max_epoch * data.steps_per_epoch >= _MIN_STEPS_TO_COMPILE
        engine.step.use_compiler = not device_count and (
            is_long if options.compile == "auto" else bool(options.compile)
        )
        if options.test_after_training or run.eval_freq > 0:
            data.check_targets(settings)
        with preserve_random_state():
            self.loader.memory_format = select_memory_format(self.network, data.preprocessing.size)
        self.loader.decode_images()
        extend_training_record(self.network, data.paths, options.split)
        reuse_freed_memory()
        if get_rank() == 0:
            engine.writer = engine.writer or TensorBoardLog(run.save_dir)
            if options.config_text:
                save_config(run.save_dir, options.config_text, options.config_paths)

    def _train_epoch(self) -> None:
        """Train the rest of the current epoch, or until a signal arrives, and save a checkpoint."""
        engine, run, checkpointer, step_count = (
            self.engine,
            self.run,
            self.checkpointer,
            self.engine.data.steps_per_epoch,
        )
        epoch, first_step = checkpointer.position
        engine.epoch, label = epoch, f"epoch {epoch + 1}/{run.max_epoch}"
        engine.two_stepped_transfer_learning(epoch, run.fixbase_epoch, run.open_layers, self.network.train())
        if is_tl_transnet := isinstance(self.network, TLTransNet):
            self.network.freeze_stages(engine.options.frozen_stages)
            self.network.input.record_training_size(engine.data.preprocessing.size)
        uses_all_parameters = is_tl_transnet and bool(uses_logits(engine.criterion))
        metrics = MetricLogger(checkpointer.history, engine.writer)
        with (
            defer_signals() as signals,
            parallelize(
                engine.model, engine.device, engine.step.dtype, uses_all_parameters=uses_all_parameters
            ) as engine.step.model,
            track_progress(
                self.loader.iterate_epoch(epoch, first_step), label, total=step_count, initial=first_step
            ) as bar,
        ):
            for step, batch in enumerate(bar, first_step):
                with self.schedule.apply_step_rates(epoch, step):
                    metrics.add(engine.train_step(*batch))
                    learning_rate = engine.get_current_lr()
                global_step = epoch * step_count + step + 1
                checkpointer.position = Position(*divmod(global_step, step_count))
                if (step + 1) % run.print_freq == 0 or step + 1 == step_count or (signals and get_world_size() == 1):
                    bar.set_postfix(metrics.flush(global_step / step_count, global_step, learning_rate), refresh=False)
                    signals += max(gather_results(signals.copy))  # all ranks stop at the same step
                    if signals:
                        break
            self.schedule.advance_to(checkpointer.position.epoch)
            run_on_rank_zero(lambda: checkpointer.save(engine.get_trained_model()))
            if signals:
                with suppress(OSError):  # after SIGHUP the terminal is gone
                    logger.info(f"Stopped; saved {checkpointer.checkpoints.get_path(checkpointer.position)}")
        logger.info(f"{label}  {metrics.format_summary(engine.data.batch_size)}")
