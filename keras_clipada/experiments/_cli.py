"""The `keras-clipada` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from keras_clipada._types import AccumulatorMode, Mode
from keras_clipada.diagnostics.tails import FEWEST_VALUES
from keras_clipada.experiments._errors import InputError
from keras_clipada.experiments.glue import _finetune, _noise, _plot, _settings
from keras_clipada.experiments.toy import _counterexample, _demo, _quadratic


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="keras-clipada",
        description="Experiments with clipped AdaGrad and Adam. KERAS_BACKEND picks "
        "the backend.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_small_experiments(commands)
    _add_finetune(commands)
    _add_noise(commands)
    _add_plot(commands)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (InputError, ModuleNotFoundError, OSError) as error:
        print(f"keras-clipada: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        advice = "Give a smaller size, such as --batch-size or --max-length."
        print(f"keras-clipada: out of memory. {advice}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(
            "\nkeras-clipada: interrupted. Finished results are kept.", file=sys.stderr
        )
        return 130
    return 0


def _command(
    commands: Any, name: str, summary: str, output: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    _flag(parser, "--out", f"gets {output}", Path, Path("out"), metavar="DIR")
    return parser


def _flag(
    parser: Any, name: str, text: str, type: Any, default: Any = None, **options: Any
) -> None:
    """Add a flag that takes a value. Its help ends with any default."""
    text += "" if default is None else " (default: %(default)s)"
    parser.add_argument(name, type=type, default=default, help=text.strip(), **options)


def _integer(low: int, high: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"must be from {low} to {high}, not {text}"
            )
        return int(text)

    return integer


def _number_or(**words: Any) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        return words[text.lower()] if text.lower() in words else float(text)

    return number


def _any_case(names: Sequence[str]) -> dict[str, Any]:
    known = {name.lower(): name for name in names}
    return {"choices": names, "type": lambda text: known.get(text.lower(), text)}


def _add_small_experiments(commands: Any) -> None:
    summary = "Compare optimizers on dirty and on heavy-tailed data."
    parser = _command(commands, "demo", summary, "the pictures")
    parser.set_defaults(run=lambda args: _demo.demo(args.out))

    summary = "Redraw the paper's Figures 1, 4, 5 and 6."
    parser = _command(commands, "quadratic", summary, "the figures")
    _flag(parser, "--steps", "", _integer(1), 10_000)
    _flag(parser, "--runs", "seeds", _integer(1), 100)
    parser.set_defaults(run=lambda a: _quadratic.quadratic(a.out, a.steps, a.runs))

    summary = "Plot the paper's Theorems 4 and 5."
    parser = _command(commands, "counterexample", summary, "counterexample.png")
    parser.set_defaults(run=lambda args: _counterexample.counterexample(args.out))


def _add_plot(commands: Any) -> None:
    summary = "Compare finished runs of finetune."
    parser = _command(commands, "plot", summary, "one figure a task")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    text = "show only these (default: all)"
    _flag(parser, "--optimizer", text, str, nargs="+", metavar="NAME")
    parser.set_defaults(run=lambda a: _plot.plot(a.folders, a.out, a.optimizer))


_OPTIMIZER_FLAGS: dict[str, dict[str, Any]] = {
    "learning_rate": {"type": float, "help": "the peak of the schedule"},
    "clip_level": {
        "type": _number_or(auto="auto", none=None),
        "help": "a number, auto or none",
    },
    "clip_mode": _any_case(get_args(Mode)),
    "eta": {
        "type": _number_or(lr_squared="lr_squared"),
        "help": "a number or lr_squared",
    },
    "b0": {"type": float},
    "accumulator_mode": _any_case(get_args(AccumulatorMode)),
    "beta_1": {"type": float},
    "beta_2": {"type": float},
    "epsilon": {"type": float},
    "weight_decay": {"type": float},
}


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add, flag = parser.add_argument, partial(_flag, parser)
    add("task", **_any_case(_settings.TASKS))
    add("--seeds", nargs="+", type=_integer(0), default=[0], help="(default: 0)")
    text = "GLUE as TSV or Parquet (default: download nyu-mll/glue)"
    flag("--data-dir", text, Path, metavar="DIR")
    text = "a keras-hub ALBERT preset or folder"
    flag("--preset", text, str, "hf://albert/albert-base-v2")
    flag("--batch-size", "(default: 16 for cola, 8 for rte)", _integer(1, 2**14))
    flag("--epochs", "(default: 1)", _integer(1, 100))
    flag("--warmup-ratio", "", float, 0.1)
    flag("--max-length", "rows are cut to this many tokens", _integer(8), 128)
    text = "mix rows of all lengths in a batch, as the paper does; slower"
    add("--random-batches", action="store_true", help=text)


def _add_finetune(commands: Any) -> None:
    summary = "Fine-tune ALBERT on a GLUE task."
    output = "one file a run; finished runs are not redone"
    parser = _command(commands, "finetune", summary, output)
    flag = partial(_flag, parser)
    _add_run_flags(parser)
    text = (
        "best changes the defaults to ClipAdamW with an automatic level, 4 epochs and "
        "batches of 16"
    )
    flag("--recipe", text, default="paper", **_any_case(list(_settings.RECIPES)))
    text = "one or more of: %(choices)s (default: ClipAdam)"
    names = _any_case(_settings.OPTIMIZERS)
    flag("--optimizer", text, nargs="+", metavar="NAME", **names)
    flag("--validate-every", "", _integer(1), 150, metavar="STEPS")
    text = (
        "score this share of the training rows, and train on the rest: for choosing "
        "settings without the validation rows"
    )
    flag("--hold-out", text, float, metavar="SHARE")
    text = "also write each run's model, as a keras-hub preset that takes raw text"
    parser.add_argument("--save-model", action="store_true", help=text)
    group = parser.add_argument_group(
        "optimizer arguments", "The defaults are the recipe's for the task."
    )
    for name, options in _OPTIMIZER_FLAGS.items():
        spelled = "--" + name.replace("_", "-")
        group.add_argument(spelled, default=argparse.SUPPRESS, **options)
    parser.set_defaults(run=_run_finetune)


def _add_noise(commands: Any) -> None:
    summary = "Measure the gradient noise along an Adam run."
    parser = _command(commands, "noise", summary, "a folder noise/")
    _add_run_flags(parser)
    samples = _integer(FEWEST_VALUES, 10**6)
    _flag(parser, "--samples", "batches at each point", samples, 1000)
    text = "evenly spaced, from the start to the end"
    _flag(parser, "--points", text, _integer(2, 10), 4)
    parser.set_defaults(run=_run_noise, recipe="paper", validate_every=0)


def _run_finetune(args: argparse.Namespace) -> None:
    names = args.optimizer or [_settings.RECIPES[args.recipe].optimizer]
    studies = [_chosen(args, name) for name in dict.fromkeys(names)]
    seeds = list(dict.fromkeys(args.seeds))
    _finetune.finetune(
        studies, seeds, args.out, args.data_dir, args.hold_out, args.save_model
    )


def _run_noise(args: argparse.Namespace) -> None:
    seeds = list(dict.fromkeys(args.seeds))
    settings = _chosen(args, "Adam")
    _noise.noise(settings, seeds, args.samples, args.points, args.out, args.data_dir)


def _chosen(args: argparse.Namespace, optimizer: str) -> _settings.Settings:
    return _settings.choose(
        args.task,
        optimizer,
        {k: v for k, v in vars(args).items() if k in _OPTIMIZER_FLAGS},
        args.batch_size,
        args.epochs,
        _settings.RECIPES[args.recipe],
        preset=args.preset,
        warmup_ratio=args.warmup_ratio,
        max_length=args.max_length,
        by_length=not args.random_batches,
        validate_every=args.validate_every,
    )
