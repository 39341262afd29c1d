"""The `grokadd` command."""

from smoothrate._runkit.command import run_subcommand

COMMANDS = {
    "run": "train a model",
    "study": "train many, and judge claims or compare settings",
    "ask": "put problems to a trained model",
    "helix": "test number embeddings for a helix",
    "explain": "look inside a trained model",
}


def main() -> None:
    run_subcommand("grokadd", COMMANDS)


if __name__ == "__main__":
    main()
