"""The `keras-clipada` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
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
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("out"),
        metavar="DIR",
        help=f"gets {output} (default: %(default)s)",
    )
    return parser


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
    add = parser.add_argument
    add("--steps", type=_integer(1), default=10_000, help="(default: %(default)s)")
    add("--runs", type=_integer(1), default=100, help="seeds (default: %(default)s)")
    parser.set_defaults(run=lambda a: _quadratic.quadratic(a.out, a.steps, a.runs))

    summary = "Plot the paper's Theorems 4 and 5."
    parser = _command(commands, "counterexample", summary, "counterexample.png")
    parser.set_defaults(run=lambda args: _counterexample.counterexample(args.out))


def _add_plot(commands: Any) -> None:
    summary = "Compare finished runs of finetune."
    parser = _command(commands, "plot", summary, "one figure a task")
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR")
    parser.add_argument(
        "--optimizer", nargs="+", metavar="NAME", help="show only these (default: all)"
    )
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


def _add_run_flags(add: Callable[..., Any]) -> None:
    add("task", **_any_case(_settings.TASKS))
    add("--seeds", nargs="+", type=_integer(0), default=[0], help="(default: 0)")
    add(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="GLUE as TSV or Parquet (default: download nyu-mll/glue)",
    )
    add(
        "--preset",
        default="hf://albert/albert-base-v2",
        help="a keras-hub ALBERT preset or folder (default: %(default)s)",
    )
    add(
        "--batch-size",
        type=_integer(1, 2**14),
        help="(default: 16 for cola, 8 for rte)",
    )
    add("--epochs", type=_integer(1, 100), help="(default: 1)")
    add("--warmup-ratio", type=float, default=0.1, help="(default: %(default)s)")
    add(
        "--max-length",
        type=_integer(8),
        default=128,
        help="rows are cut to this many tokens (default: %(default)s)",
    )
    add(
        "--random-batches",
        action="store_true",
        help="mix rows of all lengths in a batch, as the paper does; slower",
    )


def _add_finetune(commands: Any) -> None:
    summary = "Fine-tune ALBERT on a GLUE task."
    output = "one file a run; finished runs are not redone"
    parser = _command(commands, "finetune", summary, output)
    add = parser.add_argument
    _add_run_flags(add)
    add(
        "--recipe",
        default="paper",
        help="best changes the defaults to ClipAdamW with an automatic level, 4 epochs "
        "and batches of 16 (default: %(default)s)",
        **_any_case(list(_settings.RECIPES)),
    )
    add(
        "--optimizer",
        nargs="+",
        metavar="NAME",
        help="one or more of: %(choices)s (default: ClipAdam)",
        **_any_case(_settings.OPTIMIZERS),
    )
    add(
        "--validate-every",
        type=_integer(1),
        default=150,
        metavar="STEPS",
        help="(default: %(default)s)",
    )
    add(
        "--hold-out",
        type=float,
        metavar="SHARE",
        help="score this share of the training rows, and train on the rest: for "
        "choosing settings without the validation rows",
    )
    add(
        "--save-model",
        action="store_true",
        help="also write each run's model, as a keras-hub preset that takes raw text",
    )
    group = parser.add_argument_group(
        "optimizer arguments", "The defaults are the recipe's for the task."
    )
    for name, options in _OPTIMIZER_FLAGS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, **options)
    parser.set_defaults(run=_run_finetune)


def _add_noise(commands: Any) -> None:
    summary = "Measure the gradient noise along an Adam run."
    parser = _command(commands, "noise", summary, "a folder noise/")
    _add_run_flags(parser.add_argument)
    parser.add_argument(
        "--samples",
        type=_integer(FEWEST_VALUES, 10**6),
        default=1000,
        help="batches at each point (default: %(default)s)",
    )
    parser.add_argument(
        "--points",
        type=_integer(2, 10),
        default=4,
        help="evenly spaced, from the start to the end (default: %(default)s)",
    )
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
