"""The `smoothrate` command."""

from smoothrate._runkit.command import run_subcommand

COMMANDS = {
    "rate_experiment": "measure rates: a sweep, or a preset",
    "theory": "derive what the theorem predicts for a space",
    "fit_curve": "fit a power law to a table of sizes and errors",
}


def main() -> None:
    run_subcommand("smoothrate", COMMANDS)


if __name__ == "__main__":
    main()
