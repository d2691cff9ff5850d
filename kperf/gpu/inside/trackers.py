"""Keeps a trial from reporting to experiment trackers, and the frameworks from uploading. No sandbox can do that."""

import os
import re
from typing import Any

from . import imports
from .report import Report

_OFF = {
    **{"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"},
    **{"COMET_START_ONLINE": "0", "COMET_AUTO_LOG_DISABLE": "1", "DISABLE_MLFLOW_INTEGRATION": "TRUE"},
}
# What starts or feeds a run. These are replaced by something that takes any call, and does nothing.
_SILENCED = {
    "mlflow": r"log_\w+|set_\w+|start_run|end_run|autolog|create_experiment|MlflowClient",
    "comet_ml": r"\w*Experiment|start|login|init",
    "neptune": r"init\w*|Run",
    "aim": r"Run",
    "trackio": r"init|log|finish",
}


def _skip(*arguments: Any, **options: Any) -> None:
    return None


def _unless_remote(original: Any, owner: Any, filepath: Any, *arguments: Any, **options: Any) -> None:
    """Lightning takes a URL, such as s3://bucket/last.ckpt, wherever it takes a path."""
    if "://" not in str(filepath):
        original(owner, filepath, *arguments, **options)


def guard(report: Report) -> None:
    os.environ.update(_OFF)

    def in_wandb(wandb: Any) -> None:
        imports.wrap(wandb, "init", lambda init, *given, **options: init(*given, **options | {"mode": "disabled"}))
        imports.wrap(wandb, "login", _skip)

    def silence(module: Any) -> None:
        from unittest.mock import MagicMock

        for name in (name for name in dir(module) if re.fullmatch(_SILENCED[module.__name__], name)):
            setattr(module, name, MagicMock())

    def in_trainer(module: Any) -> None:
        def built(original: Any, *arguments: Any, **options: Any) -> None:
            report.facts["stack"] = "trainer"
            original(*arguments, **options)

        imports.wrap(module.Trainer, "__init__", built)
        imports.wrap(module, "get_reporting_integration_callbacks", lambda *given: [])
        for name in ("push_to_hub", "_push_from_checkpoint", "init_hf_repo"):
            imports.wrap(module.Trainer, name, _skip)

    def in_arguments(module: Any) -> None:
        def built(original: Any, self: Any) -> None:
            report.site("trainer")
            original(self)

        imports.wrap(module.TrainingArguments, "__post_init__", built)

    def in_lightning(module: Any) -> None:
        def built(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
            report.facts["stack"] = "lightning"
            report.site("trainer")
            if options.get("logger") not in (None, True, False):
                options["logger"] = module.loggers.logger.DummyLogger()
            original(self, *arguments, **options)

        imports.wrap(module.Trainer, "__init__", built)
        imports.wrap(module.Trainer, "save_checkpoint", _unless_remote)
        imports.wrap(module.strategies.Strategy, "remove_checkpoint", _unless_remote)

    imports.after("wandb", in_wandb)
    imports.after("transformers.trainer", in_trainer)
    imports.after("transformers.training_args", in_arguments)
    for name in _SILENCED:
        imports.after(name, silence)
    for name in ("lightning.pytorch", "pytorch_lightning"):
        imports.after(name, in_lightning)
